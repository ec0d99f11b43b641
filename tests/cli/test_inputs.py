"""`--inputs` and `--shape` in the forms that users have, and outputs that would overwrite them."""

import base64
import io
import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from onnxopt import OnnxoptError
from onnxopt.cli.options import parse_shapes
from onnxopt.inputs.samples import read_feeds
from tests.support.builder import Builder

X, Y = np.arange(16, dtype=np.float32).reshape(2, 8), np.arange(2)


def make_model(input_count):
    b = Builder(17, sizes=[{"n": 2}])
    outputs = [b.linear(b.input("n", 8), 8, 8)]
    if input_count == 2:
        outputs.append(b.op("Neg", b.input_with_values(["n"], Y)))
    model = b.build_case(*outputs).model
    for value, name in zip(model.graph.input, ("pixels", "ids"), strict=False):
        for node in model.graph.node:
            node.input[:] = [name if each == value.name else each for each in node.input]
        value.name = name
    return model


def encode_as_polygraphy(array):
    np.save(buffer := io.BytesIO(), array)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), "polygraphy_class": "ndarray"}


WRITERS = {
    "extra.npz": lambda path: np.savez(path, pixels=X, ids=Y, labels=Y),
    "case.npz": lambda path: np.savez(path, Pixels=X, IDS=Y),
    "plain.json": lambda path: path.write_text(json.dumps({"pixels": X.tolist(), "ids": [0, 1]})),
    "polygraphy.json": lambda path: path.write_text(
        json.dumps([{"pixels": X, "ids": Y}], default=encode_as_polygraphy)
    ),
    "in.safetensors": lambda path: save_file({"pixels": X, "ids": Y}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_feeds_reads_format(name, tmp_path):
    WRITERS[name](tmp_path / name)
    (feed,) = read_feeds(make_model(2), tmp_path / name)
    assert feed.keys() == {"pixels", "ids"}
    np.testing.assert_array_equal(feed["pixels"], X, strict=True)
    np.testing.assert_array_equal(feed["ids"], Y, strict=True)


def test_read_feeds_prefers_exact_key_and_rejects_ambiguous_one():
    assert read_feeds(make_model(1), {"pixels": X, "PIXELS": -X})[0]["pixels"][0, 1] == 1
    with pytest.raises(OnnxoptError, match="is missing"):
        read_feeds(make_model(1), {"Pixels": X, "PIXELS": -X})


def test_read_feeds_makes_one_run_per_sample_in_directory(tmp_path):
    for name, write in WRITERS.items():
        write(tmp_path / name)
    for name in "set_0", "set_1":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "pixels.npy", X)
        np.save(tmp_path / name / "ids.npy", Y)
    assert len(read_feeds(make_model(2), tmp_path)) == len(WRITERS) + 2


@pytest.mark.parametrize("pattern", ["cat_{}.npy", "input_{}.npy"])
def test_read_feeds_makes_one_run_per_array_for_single_input(pattern, tmp_path):
    for index in range(3):
        np.save(tmp_path / pattern.format(index), X + index)
    assert [feed["pixels"][0, 0] for feed in read_feeds(make_model(1), tmp_path)] == [0, 1, 2]


def test_read_feeds_rejects_directory_without_samples(tmp_path):
    with pytest.raises(OnnxoptError, match="has no sample file"):
        read_feeds(make_model(1), tmp_path)


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    for name, write in WRITERS.items():
        write(directory / name)
    np.savez_compressed(directory / "compressed.npz", pixels=X, ids=Y)
    return sorted(directory.iterdir())


@given(data=st.data())
def test_read_feeds_reports_any_corruption_as_bad_input(sample_files, data):
    source = data.draw(st.sampled_from(sample_files))
    content = bytearray(source.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    (path := source.with_stem("corrupt")).write_bytes(content)
    try:
        assert read_feeds(make_model(2), path)[0]["pixels"].shape[1] == 8
    except OnnxoptError as error:
        assert "corrupt" in str(error)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["a=8x128", "b=2,3"], [{"a": (8, 128), "b": (2, 3)}]),
        (["a:8x128,b:5"], [{"a": (8, 128), "b": (5,)}]),
        (["'input:0':1x3,'b:1':2"], [{"input:0": (1, 3), "b:1": (2,)}]),
        (["input:0:1x3"], [{"input:0": (1, 3)}]),
        (["input:0=1x3"], [{"input:0": (1, 3)}]),
        (["a:[1,3, 8] b:[]"], [{"a": (1, 3, 8), "b": ()}]),
        (["a=1x2", "b=4", "a=3x5"], [{"a": (1, 2), "b": (4,)}, {"a": (3, 5), "b": (4,)}]),
    ],
)
def test_parse_shapes_accepts_common_forms(options, expected):
    assert parse_shapes(options) == expected


@pytest.mark.parametrize("option", ["8x128", "a=", "a=-1x3", "a:[1,3", "a=1x", "a=1.5"])
def test_parse_shapes_rejects_malformed_option(option):
    with pytest.raises(OnnxoptError, match="NAME=8x128"):
        parse_shapes([option])


def test_repeated_shape_is_checked_and_timed_at_each_size(run_cli):
    onnx.save(make_model(1), "in.onnx")
    options = "--shape", "pixels=3x8", "--shape", "pixels:[5,8]", "--json", "report.json"
    assert run_cli("optimize", "in.onnx", "out.onnx", *options)[0] == 0
    report = json.loads(Path("report.json").read_text())
    assert report["check"]["samples"] == report["check"]["generated_samples"] == 8
    timed = [row["inputs"] for row in report["latency"]["comparisons"]]
    assert timed == ["pixels=3x8", "pixels=5x8"]


@pytest.mark.parametrize("source", ["samples", "samples/plain.json"])
@pytest.mark.parametrize("target", ["samples/plain.json", "hard_link.json"])
@pytest.mark.parametrize(
    "arguments",
    [
        ("optimize", "in.onnx"),
        ("unfuse", "in.onnx"),
        ("optimize", "in.onnx", "out.onnx", "--json"),
        ("check", "in.onnx", "in.onnx", "--json"),
        ("bench", "in.onnx", "--json"),
    ],
)
def test_commands_never_overwrite_sample(run_cli, source, target, arguments):
    onnx.save(make_model(2), "in.onnx")
    Path("samples").mkdir()
    WRITERS["plain.json"](sample := Path("samples/plain.json"))
    os.link(sample, "hard_link.json")
    content = sample.read_bytes()
    status, _, stderr = run_cli(*arguments, target, "--inputs", source)
    assert status == 2 and "is one of the --inputs" in stderr and sample.read_bytes() == content


def test_optimize_rejects_ort_format_output(run_cli):
    onnx.save(make_model(1), "in.onnx")
    status, _, stderr = run_cli("optimize", "in.onnx", "out.ORT")
    assert status == 2 and "ORT format" in stderr and not Path("out.ORT").exists()


def test_read_feeds_skips_labels_beside_samples(tmp_path):
    np.savez(tmp_path / "sample.npz", pixels=X, label=np.array([{}], object))
    for name in "pixels", "pixels2", "labels":
        np.save(tmp_path / name, X)
    (tmp_path / "labels.json").write_text('{"cat": 0}')
    assert len(read_feeds(make_model(1), tmp_path)) == 3


def test_precision_never_replaces_input_model(run_cli):
    onnx.save(make_model(1), "in.onnx")
    content = Path("in.onnx").read_bytes()
    status, _, stderr = run_cli("optimize", "in.onnx", "in.onnx", "--precision", "fp16")
    assert status == 2 and "full-precision" in stderr and Path("in.onnx").read_bytes() == content
