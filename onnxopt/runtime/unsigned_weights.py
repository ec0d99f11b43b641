"""Makes onnxruntime's integer GEMMs exact, so that their saturation never counts as an error.

On x86 without VNNI it multiplies uint8 inputs by int8 weights with an instruction that saturates.
Its uint8 weights are exact. `session.x64quantprecision` converts them too, but only as a graph
optimization, which the reference runs without.
"""

import numpy as np
import onnx

from onnxopt.custom_ops.schema import INT8_OFFSET
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.constants import to_array
from onnxopt.rewrites.ir.weight_store import get_store, make_tensor

# By op type: the indices of the weight, of its zero point and of the input's zero point.
INTEGER_GEMMS = {
    "MatMulInteger": (1, 3, 2),
    "ConvInteger": (1, 3, 2),
    "DynamicQuantizeMatMul": (1, 3, None),
    "MatMulIntegerToFloat": (1, 5, 4),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5, 2)),
}


def make_weights_unsigned(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which those nodes' constant weights are uint8, or else the model itself."""
    if not any(node.op_type in INTEGER_GEMMS for node in protos.iter_nodes(source)):
        return source
    model, store = protos.copy(source), get_store(source)
    used_names = protos.get_model_value_names(model)
    outer = protos.get_constant_tensors(model.graph)
    for graph in list(protos.iter_graphs(model)):
        inputs = {value.name for value in (*model.graph.input, *graph.input)}
        visible = outer | protos.get_constant_tensors(graph)
        signed = {n: t for n, t in visible.items() if t.data_type == t.INT8 and n not in inputs}
        unsigned_inputs = {n for n, t in visible.items() if t.data_type == t.UINT8}
        unsigned_inputs.update(
            *(node.output for node in graph.node if node.op_type == "DynamicQuantizeLinear")
        )
        unsigned_inputs.update(
            value.name
            for value in (*model.graph.input, *graph.input, *graph.value_info)
            if value.type.tensor_type.elem_type == onnx.TensorProto.UINT8
        )
        unsigned_names: dict[str, str] = {}
        for node in (node for node in graph.node if node.op_type in INTEGER_GEMMS):
            *indices, input_index = INTEGER_GEMMS[node.op_type]
            names = [*node.input, *[""] * (indices[1] + 1 - len(node.input))]
            if input_index and unsigned_inputs.isdisjoint((names[0], names[input_index])):
                continue  # the input may be int8, which needs an int8 weight
            if names[indices[0]] not in signed or names[indices[1]] not in (*signed, ""):
                continue
            for index in indices:
                if (name := names[index]) not in unsigned_names:
                    values = to_array(signed[name]) if name else np.int8(0)
                    unsigned = np.asarray(values.view(np.uint8) ^ INT8_OFFSET)
                    unsigned_names[name] = protos.make_unique_name(f"{name}_uint8", used_names)
                    graph.initializer.append(make_tensor(unsigned_names[name], unsigned, store))
                names[index] = unsigned_names[name]
            node.input[:] = names
    return model
