"""Reading and writing models: external data, failures while writing, and memory."""

import errno
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from onnxopt import OnnxoptError
from onnxopt.io import models
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.weight_store import WeightStore, get_store, is_external
from tests.support.builder import Builder
from tests.support.models import (
    assert_matches_mlp,
    load_two_layer_model,
    make_all_ops_model,
    make_mlp_case,
    make_two_branch_case,
)
from tests.support.running import list_specs


def save_external(path, model=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"location": "m.data", "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(model or make_mlp_case().model, path, save_as_external_data=True, **options)
    return path


def optimize(source, output=None):
    return onnxopt.optimize(source, output, device="cpu", measure=False, threads=1)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "case",
    [make_mlp_case(), make_mlp_case(constant_nodes=True), make_two_branch_case(width=64)],
    ids=lambda _: "",
)
def test_save_model_matches_protobuf_serialization(case, tmp_path):
    onnx.save(case.model, tmp_path / "in.onnx")
    store = WeightStore()
    for source in tmp_path / "in.onnx", case.model:
        opened = models.open_model(source, store)
        assert get_store(opened) is store and opened.ByteSize() < case.model.ByteSize() / 4
        models.save_model(opened, tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == case.model.SerializeToString()
    assert models.load_model(tmp_path / "in.onnx") == case.model


@pytest.mark.parametrize(
    "type_name", ["INT4", "UINT2", "BFLOAT16", "FLOAT8E4M3FN", "BOOL", "DOUBLE"]
)
def test_weight_store_round_trips_every_bit_width(type_name):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(type_name))
    values = np.random.default_rng(0).integers(2, size=(3, 9001)).astype(dtype)
    model, store = make_mlp_case().model, WeightStore()
    model.graph.initializer.append(numpy_helper.from_array(values, "extra"))
    tensor = models.open_model(model, store).graph.initializer[-1]
    assert is_external(tensor)
    np.testing.assert_array_equal(to_array(tensor), values, strict=True)


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("constant_nodes", [False, True])
def test_optimize_in_place_keeps_external_data(tmp_path, one_file, constant_nodes):
    model = make_mlp_case(constant_nodes=constant_nodes).model
    path = save_external(tmp_path / "模型 é" / "ü.onnx", model, all_tensors_to_one_file=one_file)
    before = read_files(tmp_path)
    optimize(path, path)
    after = read_files(tmp_path)
    assert len(after) == len(before) + 1
    assert all(after[file] == before[file] for file in before.keys() - {path})
    assert len(list_specs(onnx.load(path))) == 2
    assert_matches_mlp(path)
    optimize(path, path)
    assert read_files(tmp_path) == after


def make_download_cache(root):
    """Hugging Face's layout: a snapshot of symlinks into a directory of blobs."""
    blobs = save_external(root / "blobs" / "0a1b").parent
    (blobs / "m.data").rename(blobs / "2c3d")
    (snapshot := root / "snapshots" / "main" / "onnx").mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/0a1b")
    (snapshot / "m.data").symlink_to("../../../blobs/2c3d")
    return snapshot / "model.onnx"


def test_optimize_follows_download_cache_symlinks_and_keeps_blobs(tmp_path):
    path = make_download_cache(tmp_path)
    blobs = read_files(tmp_path / "blobs")
    assert models.load_model(path) == make_mlp_case().model
    optimize(path, path)
    assert_matches_mlp(path)
    assert read_files(tmp_path / "blobs") == blobs


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "../other.data"}, "leads outside"),
        ({"location": "inner/../../other.data"}, "leads outside"),
        ({"location": "{root}/other.data"}, "leads outside"),
        ({"location": "link.data"}, "leads outside"),
        ({"location": "up/other.data"}, "leads outside"),
        ({"location": "other.data", "basepath": "{root}"}, "No such file"),
        ({"location": "pipe"}, "is not a file"),
        ({"location": ""}, "is not a file"),
        ({"location": "a\0b"}, "not a valid file name"),
        ({"offset": "-1"}, "does not hold all"),
        ({"offset": "many"}, "does not hold all"),
        ({"length": str(2**50)}, "does not hold all"),
        ({"length": "5000"}, "in.onnx does not load"),
    ],
)
def test_optimize_rejects_bad_external_data_location(tmp_path, fields, message):
    path = save_external(tmp_path / "model" / "in.onnx")
    (tmp_path / "other.data").write_bytes((path.parent / "m.data").read_bytes())
    (path.parent / "link.data").symlink_to(tmp_path / "other.data")
    (path.parent / "up").symlink_to(tmp_path)
    os.mkfifo(path.parent / "pipe")
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[0]
    fields = {entry.key: entry.value for entry in tensor.external_data} | fields
    del tensor.external_data[:]
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=value.format(root=tmp_path))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(OnnxoptError, match=message):
        optimize(path, tmp_path / "out.onnx")
    with pytest.raises(OnnxoptError, match="Pass the model's path"):
        optimize(model)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space")])
@pytest.mark.parametrize("call_index", range(6))
def test_save_model_is_atomic_at_every_call(tmp_path, monkeypatch, call_index, failure):
    path, calls = save_external(tmp_path / "in.onnx"), iter(range(99))
    before = read_files(tmp_path)

    def inject_failure(call):
        def wrapper(*arguments):
            if next(calls) == call_index:
                raise failure
            return call(*arguments)

        return wrapper

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", inject_failure(os.fsync))
        patch.setattr(Path, "replace", inject_failure(Path.replace))
        with pytest.raises((KeyboardInterrupt, OnnxoptError)):
            optimize(path, path)
    assert_matches_mlp(path)
    assert (path.read_bytes() == before[path]) == (call_index < 5)
    assert (tmp_path / "m.data").read_bytes() == before[tmp_path / "m.data"]
    assert not list(tmp_path.glob(".onnxopt-*"))


@pytest.mark.parametrize("external_data", [False, True])
def test_save_model_loses_nothing_on_full_disk(tmp_path, external_data):
    path, store = save_external(tmp_path / "in.onnx"), WeightStore()
    opened, before = models.open_model(path, store), read_files(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(OnnxoptError, match="has free space"):
            models.save_model(opened, path, external_data=external_data)
        with pytest.raises(OnnxoptError, match="Set TMPDIR"):
            optimize(path, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert read_files(tmp_path) == before


def test_temporary_weights_live_as_long_as_result(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    result = optimize(make_mlp_case().model)
    assert len(read_files(tmp_path)) == 1
    copy = pickle.loads(pickle.dumps(result))
    model = result.model
    del result
    gc.collect()
    assert not list(tmp_path.iterdir())
    assert copy.model == model and not any(map(is_external, protos.iter_tensors(model)))


def test_rewrite_is_deterministic_across_hash_seeds(tmp_path):
    script = "import sys, onnxopt.io.models as m, onnxopt.rewrites.pipeline as p\n" + (
        "for name in sys.argv[2:]:\n"
        "    store = m.WeightStore()\n"
        "    model = p.rewrite_model(m.open_model(name, store)).model\n"
        "    m.save_model(model, f'{sys.argv[1]}/{name}', external_data=name == 'b')"
    )
    sources = {"a": load_two_layer_model("gpt2_ts"), "b": make_two_branch_case(width=64).model}
    sources["c"] = make_all_ops_model(np.float32)
    for name, model in sources.items():
        onnx.save(model, tmp_path / name)
    outputs = []
    for seed in "1", "2":
        (tmp_path / seed).mkdir()
        environment = os.environ | {"PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", script, seed, *sources]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        outputs.append(
            {path.name: hash(data) for path, data in read_files(tmp_path / seed).items()}
        )
    assert outputs[0] == outputs[1] and len(outputs[0]) == 4


PEAK_MEMORY_SCRIPT = """
import sys, onnxopt.api.optimize
from pathlib import Path
def get_peak_bytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
before = get_peak_bytes()
store = onnxopt.io.models.WeightStore()
model = onnxopt.io.models.open_model(sys.argv[1], store)
model = onnxopt.rewrites.pipeline.rewrite_model(model).model
onnxopt.io.models.save_model(model, sys.argv[1])
print(get_peak_bytes() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rewrite_holds_few_weights_at_a_time(tmp_path):
    b = Builder(17)
    h, weight = b.input(1, 1024), b.random(1024, 1024)
    for _ in range(32):  # through a Transpose, which is folded
        h = b.op("Relu", b.op("MatMul", h, b.op("Transpose", b.const(weight))))
    path = tmp_path / "in.onnx"
    onnx.save(b.build_case(h).model, path)
    size = path.stat().st_size
    growth = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path])
    assert int(growth) < size / 2
    assert len(list_specs(models.load_model(path, external_data=False))) == 32


@pytest.mark.parametrize("type_name", ["FLOAT", "BFLOAT16", "INT4", "UINT2", "FLOAT4E2M1", "INT64"])
def test_load_model_reads_external_data_without_length(tmp_path, type_name):
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(type_name))
    expected = make_mlp_case().model
    expected.graph.initializer.insert(0, numpy_helper.from_array(np.ones(2001, dtype), "extra"))
    path = save_external(tmp_path / "in.onnx", protos.copy(expected))
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data.remove(next(e for e in tensor.external_data if e.key == "length"))
    path.write_bytes(model.SerializeToString())
    assert models.load_model(path) == expected
    optimize(path, tmp_path / "out.onnx")
    assert_matches_mlp(tmp_path / "out.onnx")


def test_optimize_accepts_unused_import_that_onnxruntime_saved(tmp_path):
    model = make_mlp_case().model
    model.opset_import.add(domain="ai.onnxopt", version=1000)
    assert optimize(model, tmp_path / "out.onnx").explanation.fused
    assert_matches_mlp(tmp_path / "out.onnx")
