"""What the GEMM planners share: the source of a problem and of its variants."""

import math
from collections.abc import Mapping

from ....schema import (
    MAX_FEATURES,
    BatchedMatMul,
    Col2Im,
    Conv,
    EpilogueOp,
    Format,
    GroupNorm,
    Linear,
    OperandKind,
    Pointwise,
    ZeroPointType,
)
from ....support.errors import OnnxoptError
from ...gpu_spec import GpuSpec
from ..gemm_variants import (
    GemmVariant,
    WgmmaVariant,
    get_min_blocks_per_sm,
    get_operand_type_name,
    get_promotion_interval,
    get_shared_bytes,
    get_stage_count,
)
from ..launch_plan import Kernel, generate_entry_point
from .nhwc import get_vector_size

# With more rows, a GEMM's arithmetic hides the loads of its weight.
DEFAULT_PREFETCH_SIZES = (range(1, 1024 + 1),)

SCALED_LOADER_HEADER = "gemm/scaled_loader.cuh"

_PROBLEM = """
struct {name} : {extents} {{
  using Input = {input};
  using Output = {output};
  using Operands = OperandList<{operands}>;
  static constexpr int kVectorSize = {run};

  template <class Ops>
  DEVICE static float apply(const float* accumulators, const float* operands,
                            const float (*parameters)[2]) {{
    float x = accumulators[0];
{steps}    return x;
  }}
}};
"""


def require_supported_size(spec: Linear | Conv, features: int) -> None:
    if features > MAX_FEATURES:
        raise OnnxoptError(
            f"The weight of {spec.signature} has {features} features, over {MAX_FEATURES}.\n"
            "Run this model with --device cpu."
        )


def get_gemm_vector_size(spec: Linear) -> int:
    """How many adjacent columns of the GEMM a thread holds."""
    if spec.is_gated:
        return 2 * max(2, math.gcd(spec.out_features, 4))
    return get_vector_size(spec.out_features, spec.output_type)


def make_gemm_kernel(
    op_name: str,
    spec: Linear,
    variant: GemmVariant,
    gpu: GpuSpec,
    arguments: str,
    loader: str | None = None,
) -> Kernel:
    """A GEMM with a constant weight. Without a `loader`, it reads its input as a matrix."""
    symbol = f"onnxopt_{op_name}_{variant.name}"
    if spec.format is Format.INT8:
        loader = f"BlockScaled<{loader or 'LinearLoader'}>::Loader"
    types = ", ".join(filter(None, ["Problem", variant.name, loader]))
    argument = "arguments" if loader or arguments == "GemmArguments" else "arguments.gemm"
    statement = f"{variant.template}<{types}>({argument}).run()"
    entry = generate_entry_point(
        symbol, arguments, statement, variant.threads, get_min_blocks_per_sm(variant, gpu, spec)
    )
    uses_tma = isinstance(variant, WgmmaVariant)
    return Kernel(
        variant.name,
        symbol,
        generate_config(variant, gpu, spec) + entry,
        variant.threads,
        get_shared_bytes(variant, gpu, spec),
        variant.cluster_size,
        variant.is_persistent,
        {
            "cluster_rows": variant.cluster_m,
            "cluster_columns": variant.block_n,
            "input_box": variant.block_m if uses_tma else 0,
            "weight_box": variant.block_n * variant.block_m // variant.cluster_m if uses_tma else 0,
        },
    )


def generate_problem(
    spec: Linear | BatchedMatMul | Conv | Pointwise | GroupNorm | Col2Im,
    extents: str,
    vector_size: int,
    name: str = "Problem",
) -> str:
    operands = [
        f"{'Tensor' if op.kind is OperandKind.TENSOR else 'Column'}"
        f"<{index}, {op.operand_type.name}>"
        for index, op in enumerate(spec.epilogue)
        if op.operand_type
    ]
    if isinstance(spec, Linear):
        operands += [
            f"Column<kColumn{array}Index + {gemm_index}, F32>"
            for array in _list_column_arrays(spec)
            for gemm_index in range(1 + spec.is_gated)
        ]
    return _PROBLEM.format(
        name=name,
        extents=extents,
        input=get_operand_type_name(spec) if isinstance(spec, Linear) else spec.input_type.name,
        output=spec.output_type.name,
        operands=", ".join(operands),
        run=vector_size,
        steps="".join(
            _generate_epilogue_statement(index, op) for index, op in enumerate(spec.epilogue)
        ),
    )


def _list_column_arrays(spec: Linear) -> list[str]:
    """What the epilogue reads to dequantize the accumulators."""
    if spec.format is Format.AFFINE8:
        return ["Scale", "Sum", *["ZeroPoint"] * (spec.zero_point_type is ZeroPointType.U8)]
    return ["Scale"] * (spec.format is Format.FP8)


def generate_config(variant: GemmVariant, gpu: GpuSpec, spec: Linear | None = None) -> str:
    """A struct, named after the variant, with the compile-time configuration of a GEMM template."""
    fields = {
        "kBlockM": variant.block_m,
        "kBlockN": variant.block_n,
        "kSplits": variant.split_k,
        "kPromotionInterval": get_promotion_interval(variant, spec) if spec else 0,
        "kStages": get_stage_count(variant, gpu, spec),
        "kThreads": variant.threads,
        "kSharedBytes": get_shared_bytes(variant, gpu, spec),
        **variant.get_constants(),
    }
    return generate_struct(variant.name, fields)


def generate_struct(name: str, fields: Mapping[str, int]) -> str:
    constants = ", ".join(f"{key} = {value:d}" for key, value in fields.items())
    return f"\nstruct {name} {{\n  static constexpr int {constants};\n}};\n"


def _generate_epilogue_statement(index: int, op: EpilogueOp) -> str:
    arguments = ["x", *(f"parameters[{index}][{i}]" for i in range(len(op.parameters)))]
    if op.reads_input:
        gate_accumulator = "accumulators[1] + " if op.kind is OperandKind.GEMM else ""
        arguments.append(f"{gate_accumulator}operands[{index}]")
    return f"    x = Ops::{op.operation.value}({', '.join(arguments)});\n"
