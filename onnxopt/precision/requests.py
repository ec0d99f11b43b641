"""Parses the `--precision` option."""

from dataclasses import dataclass

from onnxopt.checking.comparison import FORMAT_TOLERANCES, TOLERANCES
from onnxopt.custom_ops.cuda.gpu_spec import get_default_gpu_spec
from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import Format, Precision
from onnxopt.custom_ops.support.errors import OnnxoptError

AUTO = "auto"

# What a node gets where the named format is not safe.
FALLBACKS = {
    Precision.FP8: (Precision.FP16,),
    Precision.INT8: (Precision.INT16,),
    Precision.INT4: (Precision.INT8,),
}
INTEGER_PRECISIONS = (Precision.INT16, Precision.INT8, Precision.INT4)
INT4_TOLERANCE = 0.2  # one GEMM's error is about 0.08


@dataclass(frozen=True)
class PrecisionRequest:
    name: str
    precisions: tuple[Precision, ...]  # from the highest to the lowest
    default_tolerance: float  # where the model's own is smaller
    on_cuda: bool

    @property
    def is_auto(self) -> bool:
        return self.name == AUTO


def parse_precision_request(name: str, arch: str | None, has_inputs: bool) -> PrecisionRequest:
    """`arch` is the CUDA architecture that the model is for, if any."""
    if name in (AUTO, *INTEGER_PRECISIONS) and not has_inputs:
        raise OnnxoptError(
            f"--precision {name} needs --inputs: a format's error depends on the values that the "
            "model sees, and generated ones are not like real ones.\n"
            "Save a few real inputs with numpy.savez, by input name, and give that file."
        )
    if name in list(Precision):
        precision = Precision(name)
        precisions, half = (*FALLBACKS.get(precision, ()), precision), precision.half_type
        tolerance = (
            TOLERANCES[to_numpy_dtype(half).name]
            if half
            else {**FORMAT_TOLERANCES, Format.BLOCK4: INT4_TOLERANCE}[precision.gemm_format]
        )
        return PrecisionRequest(
            name, precisions, tolerance, on_cuda=precision not in INTEGER_PRECISIONS
        )
    if name != AUTO:
        raise OnnxoptError(
            f"There is no precision {name!r}. Choose {AUTO}, {', '.join(Precision)}."
        )
    if not arch:
        return PrecisionRequest(name, (Precision.INT16, Precision.INT8), 0, on_cuda=False)
    gpu = get_default_gpu_spec(arch)
    others = *[Precision.BF16] * (not gpu.is_turing), *[Precision.FP8] * gpu.has_fp8
    return PrecisionRequest(name, (Precision.FP16, *others), 0, True)
