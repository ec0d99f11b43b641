"""Compares two models on the same intermediate values, so that rounding errors cannot grow.

The candidate runs as deployed. The reference then reads some of its values in place of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxopt.checking.aliases import Alias
from onnxopt.checking.flips import TieBreaker, expose_roundings, get_tie_offsets, select_variant
from onnxopt.inputs.samples import Feed
from onnxopt.rewrites.ir import protos
from onnxopt.runtime.runner import Runner

# A value's name in the reference, and the candidate's and the reference's values on one feed.
ValuePair = tuple[str, Any, Any, Feed]
OpenRunner = Callable[[onnx.ModelProto], Runner]


@dataclass(frozen=True)
class Replay:
    description: str  # of what is compared, for the report
    replayed: Sequence[str]  # the values that the reference takes from the candidate
    compared: Sequence[tuple[str, str]]  # each value's name in the reference and in the candidate
    verifies_replayed: bool  # whether to compare what the reference computes for a replayed value
    # By the candidate's names: the values that it has in another layout or type.
    aliases: Mapping[str, Alias] = field(default_factory=dict)
    exempts_flips: bool = False

    def iter_value_pairs(
        self,
        reference: onnx.ModelProto,
        candidate: onnx.ModelProto,
        feeds: Iterable[Feed],
        open_reference: OpenRunner,
        open_candidate: OpenRunner,
        tolerance: float,
    ) -> Iterator[ValuePair]:
        if not self.compared:
            return
        exposed = _expose_values(candidate, [*self.replayed, *(name for _, name in self.compared)])
        run_candidate, run_reference, tie_breaker = open_candidate(exposed), None, None
        offsets = get_tie_offsets(tolerance)
        for feed in feeds:
            actual = run_candidate(feed)
            actual = {name: self._get_alias(name).convert(x) for name, x in actual.items()}
            # Sequences and maps are not replayed.
            names = (name for name in self.replayed if isinstance(actual[name], np.ndarray))
            values = {self._get_alias(name).name: actual[name] for name in names}
            if run_reference is None:
                model, outputs = self._cut_reference(reference, values)
                run_reference = open_reference(model)
            expected = run_reference(feed | values)
            variants: list[Feed] = []
            if self.exempts_flips:
                if tie_breaker is None:
                    model, variant_outputs = self._cut_reference(
                        expose_roundings(reference), values
                    )
                    tie_breaker = TieBreaker(model, offsets, open_reference)
                variants = tie_breaker.compute_variants(feed | values)
            for name, candidate_name in self.compared:
                alias, value = self._get_alias(candidate_name), actual[candidate_name]
                expected_value = expected[outputs[name]]
                options = [variant[variant_outputs[name]] for variant in variants]
                if rounding := alias.rounding:
                    options = [
                        rounding.apply(x, y) for x in options or [expected_value] for y in offsets
                    ]
                    expected_value = rounding.apply(expected_value)
                pair = value, select_variant(value, expected_value, options)
                value, expected_value = map(alias.dequantize, pair)
                yield name, value, expected_value, feed

    def _cut_reference(
        self, reference: onnx.ModelProto, values: Mapping[str, Any]
    ) -> tuple[onnx.ModelProto, dict[str, str]]:
        """Also returns the output that holds each compared value."""
        model, computed = _cut_model(reference, values)
        computed = computed if self.verifies_replayed else {}
        outputs = {name: computed.get(name, name) for name, _ in self.compared}
        return _expose_values(model, outputs.values()), outputs

    def _get_alias(self, name: str) -> Alias:
        return self.aliases.get(name) or Alias(name)


def _expose_values(source: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    model, present = protos.copy(source), {output.name for output in source.graph.output}
    added = (name for name in dict.fromkeys(names) if name not in present)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, added))
    return model


def _cut_model(
    source: onnx.ModelProto, values: Mapping[str, Any]
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A copy with no outputs, whose consumers of `values` read inputs of those names instead.

    Also returns the new name of what each producer computes.
    """
    model = protos.copy(source)
    used_names = protos.get_model_value_names(model)
    computed = {name: protos.make_unique_name(f"{name}_computed", used_names) for name in values}
    for node in model.graph.node:
        node.output[:] = [computed.get(name, name) for name in node.output]
    for name, value in values.items():
        element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, element_type, None))
    del model.graph.output[:], model.graph.value_info[:]
    return model, computed
