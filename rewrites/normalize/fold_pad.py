"""Zeros that a Pad puts around a Conv's input become the Conv's own padding."""

from ..ir.constants import get_integer_list, is_constant, load_values
from ..ir.graph import Graph, NewNode, Node, get_producer
from ..ir.rule import Replacement, Rule


def fold_pad(graph: Graph, conv: Node) -> Replacement | None:
    pad = get_producer(conv.inputs[0], "Pad") if conv.is_op("Conv") else None
    if pad is None or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    sizes, fill = get_integer_list(pad, "pads", 1), pad.get_optional_input(2)
    is_zero_fill = fill is None or (is_constant(fill) and not load_values(fill).any())
    is_constant_mode = pad.attrs.get("mode", "constant") == "constant" and not pad.attrs.get(
        "value"
    )
    if (
        not sizes
        or min(sizes) < 0
        or not is_zero_fill
        or not is_constant_mode
        or pad.get_optional_input(3)
    ):
        return None
    before, after = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    added = before[2:] + after[2:]
    conv_pads = (conv.attrs.get("auto_pad") != "VALID" and conv.attrs.get("pads")) or [0] * len(
        added
    )
    if any(before[:2] + after[:2]) or len(conv_pads) != len(added):
        return None
    pads = [a + b for a, b in zip(conv_pads, added, strict=True)]
    padded = Node("Conv", conv.name, **conv.attrs | {"auto_pad": "NOTSET", "pads": pads})
    inputs = [pad.inputs[0], *conv.inputs[1:]]
    return Replacement([conv], [NewNode(padded, inputs, [conv.outputs[0]])])


RULE = Rule("fold-pad", ("Conv",), fold_pad)
