import pytest

from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_cpu_kernel_name


@pytest.fixture(scope="module", params=["avx512", "avx2", "neon-dot", "portable", "portable-wide"])
def isa(request):
    """Forces each ISA in turn. `portable-wide` has AVX-512's vector width on any CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXOPT_CPU_ISA", request.param)
        try:
            get_cpu_kernel_name()
        except OnnxoptError:
            if request.param.startswith("portable"):
                raise
            pytest.skip(f"this CPU lacks {request.param}")
        yield request.param
