"""The helper kernels that quantize a GEMM's input to bytes."""

from ....schema import INT8_BLOCK, Conv, ElementType, Format, Linear, ZeroPointType
from ..constants import VECTOR_BYTES
from ..gemm_variants import ceil_div, round_up
from ..launch_plan import WARP_SIZE, Kernel, make_kernel
from .nhwc import THREADS, generate_window, make_row_kernel

HEADERS = {
    Format.FP8: "common/quantize.cuh",
    Format.INT8: "common/quantize_blocks.cuh",
    Format.AFFINE8: "common/quantize_affine.cuh",
}

_THREAD_FEATURES = 16  # two loads in flight, and still enough threads for a few rows
_AFFINE_THREAD_FEATURES = 8  # kQuantizeVectorSize


def make_kernels(spec: Linear | Conv, source: ElementType) -> tuple[Kernel, ...]:
    """They read dense rows, or channels-last pixels, of type `source`."""
    features = spec.in_channels if isinstance(spec, Conv) else spec.in_features
    if spec.format is Format.AFFINE8:
        return _make_affine_kernels(spec, features, source)
    if spec.format is Format.INT8:
        statement = f"quantize_blocks<{source.name}, {features:d}>(arguments)"
        padded = round_up(features, INT8_BLOCK)
        return (make_row_kernel("quantize", "QuantizeArguments", statement, padded, VECTOR_BYTES),)

    def make_fp8_kernel(name: str, method: str, threads: int = 1) -> Kernel:
        statement = f"Quantizer<{source.name}, {features:d}, {THREADS}>(arguments).{method}()"
        return make_row_kernel(name, "QuantizeArguments", statement, threads, 1)

    if isinstance(spec, Conv):
        return (
            make_fp8_kernel("measure", "compute_image_absmax"),
            make_fp8_kernel("quantize", "quantize_image"),
        )
    threads = min(THREADS, _round_up_to_power_of_2(ceil_div(features, _THREAD_FEATURES)))
    return (make_fp8_kernel("quantize", f"quantize_rows<{threads}>", threads),)


def _make_affine_kernels(
    spec: Linear | Conv, features: int, source: ElementType
) -> tuple[Kernel, ...]:
    quantizer = f"AffineQuantizer<{source.name}, {features:d}, {THREADS}>(arguments)"
    is_dynamic, sums_rows = spec.has_dynamic_input_scale, spec.zero_point_type is ZeroPointType.U8
    threads = round_up(features, VECTOR_BYTES) // _AFFINE_THREAD_FEATURES
    if sums_rows:
        threads = min(WARP_SIZE, _round_up_to_power_of_2(threads))
    options = f"{threads:d}, {is_dynamic:d}, {sums_rows:d}, {isinstance(spec, Conv):d}"
    statement = f"{quantizer}.quantize<{options}>()"
    kernels = [make_row_kernel("quantize", "AffineArguments", statement, threads, 1)]
    if is_dynamic:
        statement = f"{quantizer}.measure_range()"
        kernels.append(make_kernel("measure", "AffineArguments", statement, THREADS))
    if sums_rows and isinstance(spec, Conv):
        statement = f"sum_windows<{generate_window(spec.window)}>(arguments)"
        kernels.append(make_row_kernel("sum_windows", "SpatialArguments", statement, 1, 1))
    return tuple(kernels)


def _round_up_to_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
