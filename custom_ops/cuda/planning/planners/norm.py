"""Plans Norm, whose launch configuration follows from the row length."""

import math

from ....schema import ElementType, IndexType, InputNorm, Linear, Norm, NormKind, Term, TermKind
from ...gpu_spec import GpuSpec
from ..constants import VECTOR_BYTES
from ..gemm_variants import ceil_div
from ..launch_plan import (
    WARP_SIZE,
    Kernel,
    LaunchPlan,
    Route,
    generate_entry_point,
)

HEADER = "norm/norm.cuh"

_SHORT_ROW_BLOCK_WARPS = 4
_MAX_WARPS = 16  # leaves each thread 128 registers
_SCHEDULERS_PER_SM = 4
_INDEX_TYPES = {None: "void", IndexType.I32: "int32_t", IndexType.I64: "int64_t"}

_PROBLEM = """
struct {name} {{
  using Output = {output};
  using Parameter = {parameter};
  static constexpr int {constants};
}};
"""


def make_plan(spec: Norm, gpu: GpuSpec) -> LaunchPlan:
    vector_size, warps = _select_row_layout(spec)
    strategy = "warp" if warps == 1 else "block" if warps <= _MAX_WARPS else "block_rereading"
    default = _make_kernel(spec, f"norm_{strategy}", vector_size, warps)
    routes = [Route(1, default)]
    # While schedulers are idle, the latency is that of one warp, so more warps should share a row.
    spread_warps = min(ceil_div(spec.features, WARP_SIZE * vector_size), _MAX_WARPS // 2)
    if spread_warps > 2 * warps:
        max_spread_rows = _SCHEDULERS_PER_SM * gpu.sm_count // warps
        spread = _make_kernel(spec, "norm_spread", vector_size, spread_warps)
        routes = [Route(1, spread), Route(max_spread_rows + 1, default)]
    return LaunchPlan(spec.signature, gpu, (HEADER,), "", tuple(routes))


def make_input_norm_kernel(linear: Linear) -> Kernel:
    """The helper kernel that normalizes a Linear's input, to the type of its weight."""
    spec = Norm(
        NormKind(linear.input_norm),
        linear.in_features,
        linear.epsilon,
        (Term(TermKind.TENSOR, linear.input_type),),
        linear.weight_type,
        ElementType.F32,
        has_bias=linear.input_norm is InputNorm.LAYER,
    )
    return _make_kernel(spec, "input_norm", *_select_row_layout(spec))


def _select_row_layout(spec: Norm) -> tuple[int, int]:
    """The elements of a vector, and the warps that would hold a row in registers."""
    vector_size = max(2, math.gcd(spec.features, VECTOR_BYTES // spec.output_type.size))
    elements_per_thread = min(32, 8 * vector_size)  # short vectors take more registers per element
    return vector_size, ceil_div(spec.features, WARP_SIZE * elements_per_thread)


def _make_kernel(spec: Norm, name: str, vector_size: int, warps: int) -> Kernel:
    row_threads = WARP_SIZE * min(warps, _MAX_WARPS)
    threads = WARP_SIZE * _SHORT_ROW_BLOCK_WARPS if warps == 1 else row_threads
    constants = {
        "kFeatures": spec.features,
        "kVectorSize": vector_size,
        "kThreads": threads,
        "kRowThreads": row_threads,
        "kIsRowCached": warps <= _MAX_WARPS,
        "kSubtractsMean": spec.kind is NormKind.LAYER,
        "kIsL2": spec.kind is NormKind.L2,
        "kIsSoftmax": spec.kind is NormKind.SOFTMAX,
        "kHasScale": spec.has_scale,
        "kHasBias": spec.has_bias,
        "kOutputsSum": spec.outputs_sum,
    }
    problem = _PROBLEM.format(
        name=name,
        output=spec.output_type.name,
        parameter=spec.parameter_type.name,
        constants=", ".join(f"{key} = {value:d}" for key, value in constants.items()),
    )
    terms = ", ".join(
        f"Term<{index}, {term.element_type.name}, {_INDEX_TYPES[term.index_type]}>"
        for index, term in enumerate(spec.terms)
    )
    symbol, statement = f"onnxopt_{name}", f"Norm<{name}, {terms}>(arguments).run()"
    return Kernel(
        name,
        symbol,
        problem + generate_entry_point(symbol, "NormArguments", statement, threads),
        threads,
        shared_bytes=2 * _MAX_WARPS * 8,  # a pair of floats from each warp, in each pass
        settings={"block_rows": threads // row_threads},
    )
