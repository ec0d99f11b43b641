"""Plans CachedAttention: Attention's routes for a prefill, an append kernel and a decode kernel."""

from dataclasses import replace

from ....schema import CachedAttention, ElementType, HeadLayout, Shapes
from ...gpu_spec import GpuSpec
from ..launch_plan import UNTUNED, Kernel, LaunchPlan, TunedChoices, make_kernel
from . import attention, rotary

MAX_DECODE_TOKENS = 4  # new tokens per sequence, whose keys and values wait in shared memory
_APPEND_THREADS = 256

_PROBLEM = """
struct CacheProblem : Problem {{
  using Rotation = {rotation};
}};
"""

list_candidates = attention.list_candidates


def get_route_size(spec: CachedAttention, inputs: Shapes, outputs: Shapes) -> int:
    """Only a prefill takes a route."""
    length = inputs[spec.KEY_INPUT][2 if spec.key_layout is HeadLayout.SPLIT else 1]
    return attention.get_route_size(spec, inputs, outputs) if length > MAX_DECODE_TOKENS else 0


def make_plan(spec: CachedAttention, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    plan = attention.make_plan(spec, gpu, tuned)
    append = make_kernel(
        "cache_append",
        "CachedAttentionArguments",
        "append_to_cache<CacheProblem>(arguments)",
        _APPEND_THREADS,
    )
    modes = (False, True) if spec.output_type is ElementType.F32 else (False,)
    return replace(
        plan,
        headers=(*plan.headers, "attention/decode_attention.cuh"),
        preamble=plan.preamble
        + _PROBLEM.format(rotation=rotary.format_rotation(spec, spec.output_type)),
        settings={
            **plan.settings,
            "vector_length": rotary.select_vector_length(spec.rotary_size),
            "max_decode_tokens": MAX_DECODE_TOKENS,
        },
        helper_kernels=(append, *(_make_decode_kernel(spec, gpu, mode) for mode in modes)),
        notes=(f"decode: 1-{MAX_DECODE_TOKENS} new tokens",),
    )


def _make_decode_kernel(spec: CachedAttention, gpu: GpuSpec, is_3xtf32: bool) -> Kernel:
    config = attention.select_configs(spec, gpu, is_3xtf32)[1]
    name = "decode" + "_exact" * is_3xtf32
    new_row_bytes = 2 * MAX_DECODE_TOKENS * spec.head_size * spec.output_type.size
    return attention.make_config_kernel(
        name,
        config,
        "CachedAttentionArguments",
        f"DecodeAttention<CacheProblem, {name}, {MAX_DECODE_TOKENS}>::run(arguments)",
        attention.count_shared_bytes(spec, config) + new_row_bytes,
    )
