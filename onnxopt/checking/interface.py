"""Compares two models' inputs and outputs."""

import onnx
from onnx import TensorProto

from onnxopt.checking.comparison import Difference
from onnxopt.checking.result import OutputResult
from onnxopt.rewrites.conversion import MIN_IR_WITH_OVERRIDABLE_INITIALIZERS
from onnxopt.rewrites.padded_outputs import read_zeroed_outputs


def compare_interfaces(
    reference: onnx.ModelProto, candidate: onnx.ModelProto
) -> list[OutputResult]:
    """The differences. Output order counts, since `session.run(None, ...)` is positional."""
    expected, actual = _describe_interface(reference), _describe_interface(candidate)
    mismatches = [
        (name, f"the {side} is {here} here and {there} in the reference")
        for side, name in expected | actual
        if (here := actual.get((side, name), "absent"))
        != (there := expected.get((side, name), "absent"))
        # A further default changes nothing for the reference's callers.
        and (side, there) != ("overridable input", "absent")
    ]
    # Samples with no padding would not show this difference.
    mismatches += (
        (name, f"the positions that {mask!r} pads are zeros here and kept in the reference")
        for name, mask in read_zeroed_outputs(candidate).items()
        if name not in read_zeroed_outputs(reference)
    )
    expected_order, actual_order = (
        [o.name for o in m.graph.output] for m in (reference, candidate)
    )
    if not mismatches and expected_order != actual_order:
        mismatch = f"the outputs are {actual_order} here and {expected_order} in the reference"
        mismatches.append((expected_order[0], mismatch))
    return [OutputResult(name, Difference(mismatch=text), "", False) for name, text in mismatches]


def _describe_interface(model: onnx.ModelProto) -> dict[tuple[str, str], str]:
    defaults = {tensor.name for tensor in model.graph.initializer}
    values = [("input", value) for value in model.graph.input if value.name not in defaults]
    if model.ir_version >= MIN_IR_WITH_OVERRIDABLE_INITIALIZERS:
        values += [("overridable input", v) for v in model.graph.input if v.name in defaults]
    values += [("output", value) for value in model.graph.output]
    return {(side, value.name): _format_type(value.type) for side, value in values}


def _format_type(value_type: onnx.TypeProto) -> str:
    if value_type.HasField("tensor_type"):
        return str(TensorProto.DataType.Name(value_type.tensor_type.elem_type)).lower()
    field = str(value_type.WhichOneof("value"))
    if field in ("sequence_type", "optional_type"):
        return (
            f"{field.removesuffix('_type')}({_format_type(getattr(value_type, field).elem_type)})"
        )
    if field == "map_type":
        key = TensorProto.DataType.Name(value_type.map_type.key_type).lower()
        return f"map({key}, {_format_type(value_type.map_type.value_type)})"
    return field
