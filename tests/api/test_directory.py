import json

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt import OnnxoptError
from tests.support.models import assert_matches_mlp, make_encoder_case, make_mlp_case
from tests.support.running import list_executed_ops

OTHER_FILES = {"genai_config.json": "{}", "1_Pooling/config.json": "[]", ".gitattributes": "*"}
OPTIONS = {"device": "cpu", "threads": 1, "measure": False}


@pytest.fixture
def source(tmp_path):
    """Its configuration files are links, as in a download cache."""
    directory = tmp_path / "source"
    for name in "onnx", "1_Pooling", ".git":
        (directory / name).mkdir(parents=True)
    (directory / ".git/HEAD").touch()
    for index, (name, text) in enumerate(OTHER_FILES.items()):
        (tmp_path / f"blob{index}").write_text(text)
        (directory / name).symlink_to(tmp_path / f"blob{index}")
    external = {"save_as_external_data": True, "location": "model.onnx_data"}
    onnx.save(make_mlp_case().model, directory / "onnx/model.onnx", **external)
    onnx.save(make_encoder_case().model, directory / "encoder.onnx")
    return directory


def read_tree(directory):
    files = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_private_files_and_directories_stay_private(source, tmp_path):
    for name, mode in (".", 0o750), ("onnx", 0o700), ("onnx/model.onnx", 0o600):
        (source / name).chmod(mode)
    onnxopt.optimize_directory(source, target := tmp_path / "target", **OPTIONS)
    paths = target, target / "onnx", *(target / "onnx").iterdir()
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o750, 0o700, 0o600, 0o600]


def test_directory_comes_out_with_its_other_files(source, run_cli, tmp_path):
    before, feed = read_tree(source), make_mlp_case().feeds[0]
    np.savez(tmp_path / "mlp.npz", **feed)
    options = "--device=cpu", "--no-measure", "--inputs=mlp.npz", "--json=report.json"
    status, stdout, _ = run_cli("optimize", source, "target", *options)
    assert status == 0 and stdout.count("Check passed") == 2 and read_tree(source) == before

    files = read_tree(tmp_path / "target")
    (data_name,) = files.keys() - {*OTHER_FILES, "encoder.onnx", "onnx/model.onnx"}
    assert data_name.startswith("onnx/model.onnx.") and data_name.endswith(".data")
    assert {name: files[name].decode() for name in OTHER_FILES} == OTHER_FILES
    assert not any(path.is_symlink() for path in (tmp_path / "target").rglob("*"))
    assert_matches_mlp(tmp_path / "target/onnx/model.onnx")
    checks = {k: v["check"] for k, v in json.loads((tmp_path / "report.json").read_text()).items()}
    given_counts = {name: c["samples"] - c["generated_samples"] for name, c in checks.items()}
    assert given_counts == {"encoder.onnx": 0, "onnx/model.onnx": 1}

    session_options = onnxopt.session_options(tmp_path / "target")
    session_options.enable_profiling = True
    session = onnxruntime.InferenceSession(
        tmp_path / "target/onnx/model.onnx", session_options, ["CPUExecutionProvider"]
    )
    session.run(None, feed)
    assert list_executed_ops(session) == ["Region"]
    onnxopt.session(tmp_path / "target/encoder.onnx", device="cpu", options=session_options)


def test_shape_applies_to_the_models_that_have_the_input(source, tmp_path):
    (name,) = make_mlp_case().feeds[0]
    (tmp_path / "target").mkdir()
    with pytest.raises(OnnxoptError, match=f"^onnx/model.onnx: Input '{name}'"):
        onnxopt.optimize_directory(source, tmp_path / "target", shapes={name: (2, 5)}, **OPTIONS)
    onnxopt.optimize_directory(source, tmp_path / "target", shapes={name: (2, 64)}, **OPTIONS)
    assert (tmp_path / "target/encoder.onnx").is_file()


def test_failed_check_of_the_last_model_writes_nothing(source, tmp_path):
    before = sorted(tmp_path.iterdir())
    with pytest.raises(onnxopt.CheckFailed, match=r"onnx/model\.onnx failed the check"):
        onnxopt.optimize_directory(
            source, tmp_path / "target", metric=lambda name, value, _: value.ndim == 3, **OPTIONS
        )
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("source_name", "target_name", "options", "message"),
    [
        ("source", "source", {}, "exists and is not an empty directory"),
        ("source", "blob0", {}, "exists and is not an empty directory"),
        ("source", "source/optimized", {}, "is inside"),
        ("source", "missing/target", {}, "Cannot write in"),
        ("source/1_Pooling", "target", {}, r"has no \.onnx file"),
        ("blob0", "target", {}, "is not a directory"),
        ("source", "target", {"shapes": {"x": (1,)}}, "no model has that input"),
        ("source", "target", {"inputs": {"x": [1]}}, "No model accepts these inputs"),
    ],
)
def test_invalid_request_changes_no_file(source, source_name, target_name, options, message):
    root = source.parent
    before = read_tree(root)
    with pytest.raises(OnnxoptError, match=message):
        onnxopt.optimize_directory(root / source_name, root / target_name, **options, **OPTIONS)
    assert read_tree(root) == before


@pytest.mark.parametrize(("target", "message"), [("..", "links to a dir"), ("x", "broken link")])
def test_link_that_cannot_be_copied_is_rejected(source, target, message):
    (source / "onnx/link").symlink_to(target)
    with pytest.raises(OnnxoptError, match=message):
        onnxopt.optimize_directory(source, source.with_name("target"), **OPTIONS)
