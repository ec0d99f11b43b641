"""Finds the first fused node that differs from its own definition."""

from collections.abc import Iterable

import onnx

from onnxopt.checking.comparison import Difference, compare_values, get_op_tolerance
from onnxopt.checking.result import OutputResult
from onnxopt.custom_ops.nodes import is_fused, read_spec, to_numpy_dtype
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.runtime.devices import DeviceName
from onnxopt.runtime.node_models import expose_node_values, extract_node_model
from onnxopt.runtime.runner import Runner


def find_first_failing_node(
    model: onnx.ModelProto,
    feeds: Iterable[Feed],
    device: DeviceName,
    threads: int | None,
    tolerance: float,
) -> OutputResult | None:
    """Each definition gets the inputs that its kernel had, so earlier errors do not count.

    The result has the node's name. A subgraph's values cannot be read, so its nodes are skipped.
    """
    if not (fused := [node for node in model.graph.node if is_fused(node)]):
        return None
    exposed = expose_node_values(model, fused)
    run = Runner(exposed, device, threads, library=True, quantizes_inputs=False)
    for feed in feeds:
        values = run(feed)
        for node in fused:
            node_model = extract_node_model(model, node)
            inputs = {value.name: values[value.name] for value in node_model.graph.input}
            expected = Runner.for_reference(node_model, threads)(inputs)
            spec = read_spec(node)
            dtype, limit = to_numpy_dtype(spec.output_type), max(tolerance, get_op_tolerance(spec))
            differences = (
                compare_values(values[name], expected[name], dtype) for name in node.output
            )
            if (worst := max(differences, key=Difference.severity)).severity() > limit:
                return OutputResult(node.name or node.output[0], worst, describe_feed(feed), False)
    return None
