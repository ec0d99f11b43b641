"""Inlines a model's own functions, so that patterns can be found in them and across them."""

from itertools import chain

import onnx
import onnx.inliner

from onnxopt.custom_ops.schema import DOMAIN

from .analysis.contrib_shapes import CONTRIB_DOMAIN
from .ir import protos

# In these domains, a function may only stand in for a kernel that the runtime has.
RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", CONTRIB_DOMAIN, DOMAIN)


def inline_functions(source: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, if it has no functions or inlining could change what they do."""
    functions = [f for f in source.functions if f.domain not in RUNTIME_DOMAINS]
    imports = chain(source.opset_import, *(function.opset_import for function in functions))
    opsets = {(entry.domain, entry.version) for entry in imports}
    if not functions or len(dict(opsets)) < len(opsets):
        return source
    nodes = [node for function in functions for node in function.node]
    nodes += [node for graph in protos.iter_subgraphs(nodes[:]) for node in graph.node]
    # The check tells random nodes apart by their names, which inlining changes.
    if any(node.op_type in protos.RANDOM_OPS for node in nodes):
        return source

    # ONNX's inliner ignores default attributes, so each call gets them explicitly.
    model = protos.copy(source)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in functions}
    for node in protos.iter_nodes(model):
        attributes = {item.name: item for item in node.attribute}
        for default in defaults.get((node.domain, node.op_type, node.overload), ()):
            if default.name not in attributes:
                node.attribute.append(default)
            elif attributes[
                default.name
            ].ref_attr_name:  # absent or not, depending on the outer call
                return source
    return onnx.inliner.inline_selected_functions(model, [(f.domain, f.name) for f in functions])
