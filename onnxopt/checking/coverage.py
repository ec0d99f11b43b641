"""Rejects samples on which an output says nothing about how it is computed."""

import math
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxopt.checking.criteria import Criteria
from onnxopt.checking.graph_diff import (
    GraphDiff,
    find_data_dependent_values,
    get_producers,
    list_consumed_names,
)
from onnxopt.checking.reference import Reference
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.samples import Feed, is_float


def require_informative_outputs(reference: Reference, diff: GraphDiff, criteria: Criteria) -> None:
    """An uninformative output is accepted if unchanged nodes compute it from informative ones."""
    graph, is_generated = reference.model.graph, not reference.user_sample_count
    dependent = find_data_dependent_values(graph)
    varying = find_data_dependent_values(graph, _find_varying_inputs(reference.feeds))
    defects = {
        output.name: _find_defect(
            [x[output.name] for _, x in reference.samples], output.name in varying
        )
        for output in graph.output
        if output.name in dependent
        and not _is_always_empty(output)
        and criteria.get_tolerance(output.name) < math.inf
    }
    informative = {name for name, defect in defects.items() if not defect}
    for name, defect in defects.items():
        if defect and ((is_generated and not informative) or _is_changed(diff, name, informative)):
            raise OnnxoptError(
                f"Output {name!r} is {defect} on every {'generated' if is_generated else 'given'} "
                "input, so comparing it proves nothing.\n"
                f"Give real --inputs on which it varies, or exempt it with --tolerance {name}=inf."
            )


def _find_varying_inputs(feeds: Sequence[Feed]) -> set[str]:
    return {
        name
        for name, first in feeds[0].items()
        if any(pickle.dumps(feed.get(name)) != pickle.dumps(first) for feed in feeds[1:])
    }


def _is_always_empty(output: onnx.ValueInfoProto) -> bool:
    dims = output.type.tensor_type.shape.dim
    return any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in dims)


def _find_defect(values: Sequence[Any], are_inputs_distinct: bool) -> str | None:
    if not (arrays := [array for array in _iter_arrays(values) if array.size]):
        return "empty"
    first, has_floats = arrays[0], is_float(arrays[0].dtype)
    finite = (array[np.isfinite(array)] if has_floats else array.ravel() for array in arrays)
    value: Any = None
    count = 0
    for elements in filter(len, finite):
        value, count = (value if count else elements[0]), count + len(elements)
        if (elements != value).any():
            break
    else:
        if not count:
            return "all NaN or infinite"
        # On a single input, only saturation is suspect: the same integer throughout.
        is_saturated = float(value).is_integer() if has_floats else count > 1
        return "constant" if (are_inputs_distinct and len(arrays) > 1) or is_saturated else None
    if not are_inputs_distinct or len(arrays) < 2 or len(arrays) != len(values):
        return None
    # A dead layer leaves only the next one's bias.
    row = first.reshape(-1, *first.shape[-1:])[0]
    has_one_row = all(a.shape[-1:] == row.shape and (a == row).all() for a in arrays)
    return "constant" if has_one_row or all(np.array_equal(a, first) for a in arrays) else None


def _iter_arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _iter_arrays(item)
    elif value is not None:  # an optional without a value
        yield np.atleast_1d(list(value.values()) if isinstance(value, Mapping) else value)


def _is_changed(diff: GraphDiff, output: str, verified: set[str]) -> bool:
    """Whether a changed node lies between the output and the inputs or verified values."""
    producers = get_producers(diff.candidate.graph)
    if output not in producers:
        return output in diff.reference_producers
    pending, visited = [output], set(verified)
    while pending:
        if (name := pending.pop()) not in visited and name in producers:
            visited.add(name)
            if diff.is_changed(producers[name]):
                return True
            pending += list_consumed_names(producers[name])
    return False
