"""The planner of each op, and the protocols that planners implement."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from ...schema import (
    LSTM,
    Attention,
    BatchedMatMul,
    CachedAttention,
    Col2Im,
    Concat,
    Conv,
    DynamicView,
    Embedding,
    GatherRows,
    GroupNorm,
    Linear,
    MaskRows,
    Norm,
    Op,
    PackRows,
    Pointwise,
    Pool,
    PrependTokens,
    Resize,
    Rotary,
    RotaryTables,
    RowMap,
    Shapes,
    Slice,
    TokenPool,
    View,
)
from ..gpu_spec import GpuSpec
from .launch_plan import (
    UNTUNED,
    Candidate,
    LaunchPlan,
    TunedChoices,
)
from .planners import (
    attention,
    batched_matmul,
    cached_attention,
    col2im,
    conv,
    copy,
    embedding,
    gather_rows,
    group_norm,
    linear,
    lstm,
    mask_rows,
    norm,
    packing,
    pointwise,
    pool,
    resize,
    rotary,
    rotary_tables,
    token_pool,
)

Spec = TypeVar("Spec", bound=Op, contravariant=True)


class Planner(Protocol[Spec]):
    """A module that plans an op whose kernels follow from its signature."""

    def make_plan(self, spec: Spec, gpu: GpuSpec) -> LaunchPlan: ...


class TunablePlanner(Protocol[Spec]):
    """A module that plans an op with a choice of kernels, which tuning can time."""

    def make_plan(self, spec: Spec, gpu: GpuSpec, tuned: TunedChoices) -> LaunchPlan: ...

    def list_candidates(self, spec: Spec, gpu: GpuSpec) -> Sequence[Candidate]:
        """The variants to time, each correct at every size. 3xTF32 variants are not tuned."""

    def get_route_size(self, spec: Spec, inputs: Shapes, outputs: Shapes) -> int:
        """The size by which the launcher selects a route, or 0 if it takes none."""


_PLANNERS: dict[type[Op], Planner[Any]] = {}
_TUNABLE_PLANNERS: dict[type[Op], TunablePlanner[Any]] = {}


def _register(op: type[Spec], planner: Planner[Spec]) -> None:
    _PLANNERS[op] = planner


def _register_tunable(op: type[Spec], planner: TunablePlanner[Spec]) -> None:
    _TUNABLE_PLANNERS[op] = planner


_register(Col2Im, col2im)
_register(DynamicView, copy)
_register(Concat, copy)
_register(Embedding, embedding)
_register(GroupNorm, group_norm)
_register(GatherRows, gather_rows)
_register(MaskRows, mask_rows)
_register(Norm, norm)
_register(PackRows, packing)
_register(Pointwise, pointwise)
_register(Pool, pool)
_register(PrependTokens, copy)
_register(Resize, resize)
_register(Rotary, rotary)
_register(RotaryTables, rotary_tables)
_register(RowMap, packing)
_register(Slice, copy)
_register(TokenPool, token_pool)
_register(View, copy)
_register_tunable(Attention, attention)
_register_tunable(BatchedMatMul, batched_matmul)
_register_tunable(CachedAttention, cached_attention)
_register_tunable(Conv, conv)
_register_tunable(Linear, linear)
_register_tunable(LSTM, lstm)


def make_tuned_plan(spec: Op, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    if planner := _TUNABLE_PLANNERS.get(type(spec)):
        plan = planner.make_plan(spec, gpu, tuned)
        # Without TF32, the default kernels have float32's full accuracy.
        is_exact = gpu.is_turing and plan.routes_3xtf32
        return replace(plan, routes_3xtf32=plan.routes) if is_exact else plan
    return _PLANNERS[type(spec)].make_plan(spec, gpu)


def list_candidate_names(spec: Op, gpu: GpuSpec) -> list[str]:
    if type(spec) in _PLANNERS:
        return []
    candidates = _TUNABLE_PLANNERS[type(spec)].list_candidates(spec, gpu)
    return list(dict.fromkeys(candidate.name for candidate in candidates))


def get_node_route_size(spec: Op, inputs: Shapes, outputs: Shapes) -> int:
    return _TUNABLE_PLANNERS[type(spec)].get_route_size(spec, inputs, outputs)
