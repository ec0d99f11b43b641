"""Reorders a projection that alternates Q, K and V head by head, as GPT-NeoX's does.

With all query heads first, Rotary and Attention can read its result in place.
"""

from contextlib import suppress

import sympy

from onnxopt.custom_ops.schema import HEAD_ALIGNMENT

from ...analysis.sizes import ONE, Undecidable
from ...analysis.views import View, apply_view_op, iter_downstream_views
from ...ir.constants import Array, is_column, is_constant, load_values
from ...ir.graph import (
    Graph,
    LazyArray,
    NewNode,
    Node,
    Tensor,
    TensorInfo,
    get_consumers,
    get_sole_consumer,
)
from ...ir.rule import Replacement, Rule
from .rotary import SWAP_HEADS_AND_LENGTH

ROLE_COUNT = 3


def group_heads_by_role(graph: Graph, matmul: Node) -> Replacement | None:
    weight, shape = matmul.inputs[1], graph.get_shape(matmul.outputs[0]) or ()
    if matmul.domain or not is_constant(weight) or (len(weight.shape), len(shape)) != (2, 3):
        return None
    projection, constants = [matmul], [weight]
    if add := get_sole_consumer(graph, matmul.outputs[0], "Add"):
        projection.append(add)
        constants.append(add.inputs[add.inputs[0] is matmul.outputs[0]])
    if not all(is_column(x, weight.shape[1]) and len(x.shape) <= 3 for x in constants[1:]):
        return None
    views = list(iter_downstream_views(graph, projection[-1].outputs[0]))
    if len(views) < 2 or not graph.is_used_only_by(weight, [matmul]):
        return None
    tensor, view, rearranging = views[-1]
    selectors = get_consumers(tensor)
    parts = [part for node in selectors for part in node.outputs]
    if len(parts) != ROLE_COUNT or any(node.inputs[0] is not tensor for node in selectors):
        return None
    head_size = (graph.get_shape(parts[0]) or (ONE,))[-1]
    heads = shape[2] / (ROLE_COUNT * head_size)
    if not (heads.is_Integer and heads > 1 and head_size % HEAD_ALIGNMENT == 0):
        return None
    whole = View.make_contiguous((*shape[:2], heads, sympy.Integer(ROLE_COUNT), head_size))
    roles = [_match_role(graph, whole, view, part) for part in parts]
    if None in roles:
        return None

    new, result = list[NewNode](), matmul.inputs[0]
    for node, constant in zip(projection, constants, strict=True):
        inputs = [result, _reorder_columns(graph, constant, int(heads))]
        result = graph.add_variable(f"{node.label}_by_role", graph.get_type_info(node.outputs[0]))
        new.append(NewNode(Node(node.op, node.name), inputs, [result]))
    for part, role in zip(parts, filter(None, roles), strict=True):
        new += _select_heads(graph, result, part, int(heads), *role)
    return Replacement([*projection, *rearranging, *selectors], new)


def _match_role(graph: Graph, whole: View, view: View, part: Tensor) -> tuple[int, bool] | None:
    """The index of the role whose heads `part` holds, and whether they precede its length axis."""
    with suppress(Undecidable):
        actual = apply_view_op(graph, view, part)
        for role in range(ROLE_COUNT):
            selected = whole.slice_axis(3, sympy.Integer(role), ONE)
            heads = View((*whole.shape[:3], whole.shape[4]), selected.loops, selected.offset)
            if actual in (heads, heads.transpose(SWAP_HEADS_AND_LENGTH)):
                return role, actual != heads
    return None


def _reorder_columns(graph: Graph, constant: Tensor, heads: int) -> Tensor:
    shape = constant.shape

    def load() -> Array:
        by_head = load_values(constant).reshape(*shape[:-1], heads, ROLE_COUNT, -1)
        return by_head.swapaxes(-3, -2).reshape(shape)

    values = LazyArray(load, shape, constant.dtype)
    return graph.add_constant(f"{constant.name}_by_role", ("by role", constant.name, heads), values)


def _select_heads(
    graph: Graph, source: Tensor, result: Tensor, heads: int, role: int, is_transposed: bool
) -> list[NewNode]:
    *rows, total_width = graph.get_shape(source) or ()
    width, dtype = total_width / ROLE_COUNT, graph.get_dtype(source)
    columns = graph.add_variable(f"{result.name}_merged", TensorInfo(dtype, (*rows, width)))
    info = TensorInfo(dtype, (*rows, sympy.Integer(heads), width / heads))
    split = graph.add_variable(f"{result.name}_heads", info) if is_transposed else result
    bounds = (graph.add_literal("sizes", [int(x)]) for x in (role * width, (role + 1) * width, 2))
    target = graph.add_literal("sizes", [0, 0, heads, int(width / heads)])
    transpose = NewNode(Node("Transpose", perm=SWAP_HEADS_AND_LENGTH), [split], [result])
    return [
        NewNode(Node("Slice"), [source, *bounds], [columns]),
        NewNode(Node("Reshape"), [columns, target], [split]),
        *[transpose] * is_transposed,
    ]


RULE = Rule("attention", ("MatMul",), group_heads_by_role)
