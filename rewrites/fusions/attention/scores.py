"""What happens to attention scores before the Softmax, reduced to the Attention op's own form."""

from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from onnxopt.custom_ops.nodes import to_numpy_dtype
from onnxopt.custom_ops.schema import Attention, IndexType, MaskIndexing, MaskKind

from ...analysis.masks import Mask, ScoreGeometry, recover_mask
from ...analysis.sizes import can_broadcast_to
from ...ir.constants import get_scalar, is_constant, load_values
from ...ir.graph import Graph, MatchFailure, Tensor, TensorInfo, get_producer
from ..fused_op import FusedOp

# Adding this to an unmasked score gives the same float32 as replacing the score with it.
ABSORBING_FILL = -1e30


@dataclass(frozen=True)
class ScoreAddition:
    tensor: Tensor


@dataclass(frozen=True)
class ScoreSelection:
    """Scores stay where the condition is `keep_value`; elsewhere `fill` is assigned or added."""

    condition: Tensor
    keep_value: bool
    fill: float
    replaces: bool = True


ScoreOp = ScoreAddition | ScoreSelection


@dataclass
class ScoreFusion:
    """Folds score ops into a spec's fields and the node's last inputs."""

    graph: Graph
    geometry: ScoreGeometry
    spec: Attention
    _biases: list[Tensor] = field(default_factory=list)
    _mask: Tensor | None = None

    def add_op(self, score_op: ScoreOp) -> None:
        tensor = score_op.tensor if isinstance(score_op, ScoreAddition) else score_op.condition
        if len(self.graph.get_shape(tensor) or ()) > len(self.geometry.shape):
            raise MatchFailure(f"'{tensor.name}' has more axes than the scores")
        if isinstance(score_op, ScoreAddition):
            self._add_tensor(score_op.tensor)
        elif not self._add_selection(score_op):
            if (
                score_op.replaces and score_op.fill != -np.inf
            ):  # added, it would pile onto the earlier fill
                raise MatchFailure("the scores are masked more than once, in different ways")
            self._add_bias(self._to_addend(score_op))

    def build_inputs(self) -> list[Tensor]:
        if self._biases and self.spec.is_disentangled:
            raise MatchFailure(f"'{self._biases[0].name}' is a bias beside disentangled positions")
        self.spec = replace(self.spec, has_bias=bool(self._biases))
        bias = (
            [reduce(lambda a, b: self.graph.add_shared_op("Add", [a, b]), self._biases)]
            if self._biases
            else []
        )
        return bias if self._mask is None else [*bias, self._mask]

    @property
    def _is_masked(self) -> bool:
        return self.spec.is_banded or self.spec.mask in (MaskKind.KEYS, MaskKind.FULL)

    def _add_tensor(self, tensor: Tensor, may_split: bool = True) -> None:
        if self._add_as_mask(tensor):
            return
        # A position bias and a padding mask often come summed.
        if may_split and (add_node := get_producer(tensor, "Add")):
            for mask, other in add_node.inputs, add_node.inputs[::-1]:
                if self._add_as_mask(mask):
                    return self._add_tensor(other, may_split=False)
        self._add_bias(tensor)

    def _add_as_mask(self, tensor: Tensor) -> bool:
        mask = recover_mask(self.graph, tensor, self.geometry)
        if mask and mask.is_weighted and mask.keys is not None and mask.masked_value is not None:
            if self._mask is not None:
                return False
            self._set_mask(MaskKind.KEY_WEIGHTS, mask.keys, mask.indexing)
            self.spec = replace(self.spec, weight_fill=mask.masked_value)
            return True
        if mask and (mask := _orient_mask(mask, 0)):
            return self._apply_mask(mask, mask.masked_value or 0.0, replaces=False)
        if (where := get_producer(tensor, "Where")) and self.graph.get_shape(
            where.inputs[0]
        ) is not None:
            condition, *choices = where.inputs
            numbers = [get_scalar(self.graph, choice, condition) for choice in choices]
            for keep_value in True, False:
                zero, fill = numbers if keep_value else numbers[::-1]
                if zero == 0 and fill is not None:
                    return self._add_selection(
                        ScoreSelection(condition, keep_value, fill, replaces=False)
                    )
        return False

    def _add_selection(self, score_op: ScoreSelection) -> bool:
        mask = recover_mask(self.graph, score_op.condition, self.geometry)
        if mask and (mask := _orient_mask(mask, score_op.keep_value)):
            return self._apply_mask(mask, score_op.fill, score_op.replaces)
        if self._mask is not None or not self._can_fill(score_op.fill, score_op.replaces):
            return False
        visible = (
            score_op.condition
            if score_op.keep_value
            else self.graph.add_shared_op(
                "Not", [score_op.condition], self.graph.get_type_info(score_op.condition)
            )
        )
        self._set_mask(MaskKind.FULL, visible)
        self.spec = replace(self.spec, fill=score_op.fill, fill_replaces=score_op.replaces)
        return True

    def _apply_mask(self, mask: Mask, fill: float, replaces: bool) -> bool:
        if mask.masked_value is None:
            return True
        if not self._can_fill(fill, replaces) or (mask.keys is not None and self._mask is not None):
            return False
        causality = mask.causal, mask.causal_uses_mask_columns
        current = self.spec.causal, self.spec.causal_uses_mask_columns
        if mask.is_banded and self.spec.is_banded and causality != current:
            return False
        if mask.keys is not None:
            visible = self._get_visible_keys(mask.keys, mask.visible_key)
            self._set_mask(MaskKind.KEYS, visible, mask.indexing)
        causal, uses_columns = causality if mask.is_banded else current
        windows = filter(None, (mask.sliding_window, self.spec.sliding_window))
        self.spec = replace(
            self.spec,
            causal=causal,
            causal_uses_mask_columns=uses_columns,
            sliding_window=min(windows, default=0),
            fill=fill,
            fill_replaces=replaces,
        )
        return True

    def _can_fill(self, fill: float, replaces: bool) -> bool:
        """The op fills once, and before it adds key weights."""
        if replaces and self.spec.mask is MaskKind.KEY_WEIGHTS:
            return False
        same = (self.spec.fill, self.spec.fill_replaces) == (fill, replaces)
        return not self._is_masked or (same and (replaces or fill == -np.inf))

    def _add_bias(self, tensor: Tensor) -> None:
        is_zero = is_constant(tensor) and not load_values(tensor).any()
        shape = self.graph.get_shape(tensor) or ()
        if is_zero and can_broadcast_to(self.graph, shape, self.geometry.shape):
            return
        if self._is_masked and self.spec.fill_replaces:  # the op adds its bias first
            if self.spec.fill > ABSORBING_FILL or self._biases:
                raise MatchFailure(f"'{tensor.name}' is added after scores have been replaced")
            self.spec = replace(self.spec, fill_replaces=False)
        if self.graph.get_dtype(tensor) != to_numpy_dtype(self.spec.output_type):
            raise MatchFailure(f"'{tensor.name}' is not of the query's type")
        self._biases.append(tensor)

    def _to_addend(self, score_op: ScoreSelection) -> Tensor:
        dtype = to_numpy_dtype(self.spec.output_type)
        choices = [self.graph.add_literal("fill", number, dtype) for number in (0, score_op.fill)]
        where_inputs = [score_op.condition, *choices[:: 1 if score_op.keep_value else -1]]
        return self.graph.add_shared_op("Where", where_inputs, TensorInfo(dtype))

    def _get_visible_keys(self, keys: Tensor, visible_key: int | None) -> Tensor:
        if visible_key is None:
            return keys
        number = self.graph.add_literal(
            "shown", visible_key, self.graph.get_dtype(keys) or np.int64
        )
        return self.graph.add_shared_op("Equal", [keys, number], TensorInfo(np.dtype(np.bool_)))

    def _set_mask(
        self, mask_kind: MaskKind, tensor: Tensor, indexing: MaskIndexing = MaskIndexing.BROADCAST
    ) -> None:
        dtype = np.dtype(np.bool_) if mask_kind is MaskKind.FULL else self.graph.get_dtype(tensor)
        mask_type = next((member for member in IndexType if to_numpy_dtype(member) == dtype), None)
        if mask_type is None:
            mask_type = IndexType.F32
            tensor = self.graph.add_shared_op("Cast", [tensor], to=mask_type.onnx_type)
        self._mask = tensor
        self.spec = replace(self.spec, mask=mask_kind, mask_type=mask_type, mask_indexing=indexing)


def recover_dense_masks(
    graph: Graph, attention: FusedOp[Attention], geometry: ScoreGeometry
) -> FusedOp[Attention] | None:
    """The node with flags and a key mask for its bias or FULL mask, if `graph` proves more."""
    spec, operands = attention.spec, attention.inputs[3:]
    if not operands or spec.has_key_mask or (spec.is_banded and spec.fill_replaces):
        return None
    unmasked = replace(spec, has_bias=False, mask=MaskKind.NONE)
    fusion = ScoreFusion(
        graph,
        geometry,
        unmasked if spec.is_banded else replace(unmasked, fill=0.0, fill_replaces=False),
    )
    try:
        if spec.has_bias:
            fusion.add_op(ScoreAddition(operands[0]))
        if spec.mask is MaskKind.FULL:
            fusion.add_op(ScoreSelection(operands[-1], True, spec.fill, spec.fill_replaces))
    except MatchFailure:
        return None
    inputs = *attention.inputs[:3], *fusion.build_inputs()
    dense_counts = [s.has_bias + (s.mask is MaskKind.FULL) for s in (fusion.spec, spec)]
    is_simpler = dense_counts[0] < dense_counts[1] or fusion.spec.has_key_mask
    return replace(attention, spec=fusion.spec, inputs=inputs) if is_simpler else None


def _orient_mask(mask: Mask, value: float) -> Mask | None:
    """The mask, arranged so that `value` is what a visible score gets."""
    if mask.visible_value == value:
        return mask
    if mask.masked_value == value and not mask.is_banded and mask.visible_key is None:
        # Non-zero marks padding.
        return replace(mask, visible_value=value, masked_value=mask.visible_value, visible_key=0)
    return None
