"""Plans Embedding."""

from ....schema import Embedding, ZeroPointType
from ...gpu_spec import GpuSpec
from ..launch_plan import INDEX_TYPE_NAMES, LaunchPlan, Route, make_kernel

_THREADS = 128
_ZERO_POINT_TYPE_NAMES = {
    ZeroPointType.NONE: "void",
    ZeroPointType.U8: "uint8_t",
    ZeroPointType.F32: "float",
}


def make_plan(spec: Embedding, gpu: GpuSpec) -> LaunchPlan:
    table = f"FloatTable<{spec.weight_type.name}>"
    if spec.format.is_block_format:
        zero_point = _ZERO_POINT_TYPE_NAMES[spec.zero_point_type]
        bits = spec.tied_linear.block_layout.bits
        table = f"BlockTable<{bits}, {spec.scale_type.name}, {zero_point}>"
    index = INDEX_TYPE_NAMES[spec.index_type]
    statement = f"look_up_embedding<{table}, {index}, {spec.output_type.name}>(arguments)"
    kernel = make_kernel("embedding", "EmbeddingArguments", statement, _THREADS)
    return LaunchPlan(spec.signature, gpu, ("tokens/embedding.cuh",), "", (Route(1, kernel),))
