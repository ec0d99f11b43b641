import pytest

from onnxopt.custom_ops.cuda.device import get_gpu
from tests.cuda.harness import ON_HARDWARE, GpuProcess


@pytest.fixture(scope="package")
def gpu_for(tmp_path_factory):
    """On hardware, the GPU replaces every architecture whose kernels can be compiled for it."""
    gpus = {}

    def get_gpu_process(arch, allow_other_arch=False):
        if ON_HARDWARE:
            device = get_gpu()
            assert device, "ONNXOPT_TEST_DEVICE=gpu, but there is no GPU"
            if arch == "sm_90" != device.arch and not allow_other_arch:
                pytest.skip("needs an sm_90 GPU")
            arch = device.arch
        if arch not in gpus:
            gpus[arch] = GpuProcess(arch, tmp_path_factory.mktemp(arch))
        return gpus[arch]

    yield get_gpu_process
    for gpu in gpus.values():
        gpu.close()


@pytest.fixture(params=["sm_90", "sm_80"])
def gpu(request, gpu_for):
    return gpu_for(request.param)
