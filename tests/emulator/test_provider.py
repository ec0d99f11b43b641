"""onnxruntime's CUDA provider, on the stubs of the libraries that it links."""

import ctypes

import numpy as np
import onnx.parser
import pytest

from onnxopt.custom_ops.cuda.jit.toolkit import find_cxx, run_tool
from onnxopt.custom_ops.emulator import provider
from onnxopt.custom_ops.support.errors import OnnxoptError


def run_on_cuda(op_type):
    import onnxruntime

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        main (float[4] x) => (float[4] y) {{ y = {op_type}(x) }}""")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CUDAExecutionProvider"], enable_fallback=False
    )
    try:
        return session.get_providers()[0], session.run(None, {"x": np.arange(4, dtype="f4")})[0]
    except Exception as error:  # onnxruntime's errors cannot be pickled
        raise RuntimeError(str(error)) from None


def test_provider_starts_and_copies_tensors(run_emulated):
    name, y = run_emulated(run_on_cuda, "Identity")
    assert (name, y.tolist()) == ("CUDAExecutionProvider", [0, 1, 2, 3])


def test_provider_ignores_installed_cudnn(get_gpu_worker, tmp_path, monkeypatch):
    source = "int cudnnCreate(void) { return 1; }"
    library = tmp_path / "libcudnn.so.9"
    run_tool([find_cxx(), "-shared", "-fPIC", "-xc", "-", "-o", library], source)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    name, _ = get_gpu_worker("sm_90", FOR_TEST="cudnn")(run_on_cuda, "Identity")
    assert name == "CUDAExecutionProvider"


def test_provider_builtin_kernels_fail(run_emulated):
    with pytest.raises(RuntimeError, match="own CUDA kernels cannot be emulated"):
        run_emulated(run_on_cuda, "Sin")


def call_stub(prefix, name):
    [library] = (name for name in provider.read_provider_imports() if name.startswith(prefix))
    return getattr(ctypes.CDLL(library), name)()


@pytest.mark.parametrize(
    ("library", "name"), [("libcublas.", "cublasSgemm_v2"), ("libcudart.", "cudaMemcpyFromSymbol")]
)
def test_stub_reports_unimplemented_function_by_name(get_gpu_worker, capfd, library, name):
    new_worker = get_gpu_worker("sm_90", FOR_TEST=name)  # it must inherit this test's stderr
    assert new_worker(call_stub, library, name) != 0
    assert f"does not implement {name}" in capfd.readouterr().err


def test_read_provider_imports_rejects_other_cuda_version(monkeypatch):
    monkeypatch.setattr(provider, "read_imports", lambda binary: {"libcudart.so.11": {}})
    with pytest.raises(OnnxoptError, match="built for CUDA 11"):
        provider.read_provider_imports()
