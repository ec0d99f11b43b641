"""The few-row kernel of Linear."""

from ....schema import InputNorm, Linear
from ...gpu_spec import GpuSpec
from ..gemm_variants import (
    GemvVariant,
    count_staged_rows,
    get_gemv_blocks_per_sm,
    get_gemv_shared_bytes,
    get_staged_row_bytes,
)
from ..launch_plan import Kernel, generate_entry_point
from .gemm import generate_struct

_NORM_PARAMETER_COUNTS = {InputNorm.NONE: 0, InputNorm.RMS: 1, InputNorm.LAYER: 2}


def make_gemv_kernel(spec: Linear, variant: GemvVariant, gpu: GpuSpec) -> Kernel:
    rows, row_bytes = count_staged_rows(spec, gpu), get_staged_row_bytes(spec)
    shared_bytes = get_gemv_shared_bytes(spec, rows)
    config = {
        "kBlockM": rows,
        "kBlockN": variant.block_n,
        "kSplits": variant.split_k,
        "kStages": variant.get_stage_count(spec),
        "kThreads": variant.threads,
        "kSharedBytes": shared_bytes,
        "kStagedRowBytes": row_bytes,
    }
    is_quantized = spec.format.is_block_format
    weights = "QuantizedWeights<Problem, WeightFormat>" if is_quantized else "FloatWeights<Problem>"
    prologue = f"{spec.input_type.name}, {_NORM_PARAMETER_COUNTS[spec.input_norm]}"
    types = f"Problem, {variant.name}, {prologue}, {weights}"
    statement = f"{variant.template}<{types}>(arguments).run()"
    symbol = f"onnxopt_linear_{variant.name}"
    entry = generate_entry_point(
        symbol, "GemmArguments", statement, variant.threads, get_gemv_blocks_per_sm(spec)
    )
    settings = {
        "cluster_rows": rows,
        "cluster_columns": variant.block_n,
        "input_box": 0,
        "staged_row_bytes": row_bytes,
    }
    source = generate_struct(variant.name, config) + entry
    return Kernel(variant.name, symbol, source, variant.threads, shared_bytes, settings=settings)
