"""What a rewrite must carry over, and what it must add."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxopt.rewrites.pipeline import rewrite_model
from onnxopt.rewrites.regions.conversion import inline_regions
from tests.support.builder import Builder
from tests.support.running import assert_close, list_specs, open_session, rewrite_and_verify

DATA = Path(__file__).parents[1] / "data"


def make_two_layer_case(opset=17):
    b = Builder(opset, sizes=[{"rows": 3}])
    h = b.op("Softsign", b.op("Relu", b.linear(b.input("rows", 9), 9, 20)))
    return b.build_case(b.op("Tanh", b.linear(h, 20, 5)))


def test_rewrite_preserves_untouched_fields():
    model = make_two_layer_case(21).model
    graph = model.graph
    helper.set_model_props(model, {"labels": "ünï"})
    model.doc_string, model.domain, model.model_version, graph.doc_string = "m", "org", 7, "g"
    softsign = next(node for node in graph.node if node.op_type == "Softsign")
    softsign.doc_string = "n"
    for item in graph, softsign, graph.input[0], graph.output[0]:
        item.metadata_props.add(key="k", value="v")
    graph.input[0].type.denotation = "TENSOR"
    graph.input.append(helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, [2]))
    graph.initializer.append(helper.make_tensor("unused", TensorProto.INT4, [3], [1, -2, 3]))
    graph.quantization_annotation.add(tensor_name="unused")
    foreign = helper.make_node("Thing", ["list"], ["dead"], domain="x", overload="second")
    foreign.attribute.append(helper.make_attribute("empty", [], attr_type=onnx.AttributeProto.INTS))
    graph.node.append(foreign)
    model.opset_import.append(helper.make_opsetid("x", 1))

    result = rewrite_model(model).model
    assert len(list_specs(result)) == 2
    assert softsign in result.graph.node
    assert foreign in result.graph.node
    assert graph.initializer[-1] in result.graph.initializer
    for changed in result, model:
        for field in "node", "initializer", "value_info":
            changed.graph.ClearField(field)
    del result.functions[:], result.opset_import[-1]
    assert result == model


def test_rewrite_is_reproducible_and_idempotent():
    rewritten = rewrite_model(make_two_layer_case().model).model
    assert (
        rewrite_model(make_two_layer_case().model).model.SerializeToString()
        == rewritten.SerializeToString()
    )
    assert rewrite_model(rewritten).model == rewritten


def test_rewrite_leaves_partly_fused_model_unchanged():
    model = rewrite_model(make_two_layer_case().model, ["epilogue", "pack-weights"]).model
    assert rewrite_model(model).model is model


def test_rewrite_declares_fused_output_shapes():
    model = rewrite_model(make_two_layer_case().model).model
    (info,) = model.graph.value_info
    assert [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] == [
        "rows",
        20,
    ]


def test_rewrite_does_not_turn_ir_3_constants_into_inputs():
    case = make_two_layer_case(11)
    case.model.ir_version = 3
    for tensor in case.model.graph.initializer:
        case.model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    result = rewrite_and_verify(case)
    assert len(list_specs(result.model)) == 2
    assert len(result.model.graph.input) == 1


@pytest.mark.parametrize("index", [0, -1])
def test_runtime_that_ignores_overloads_rejects_model(index):
    model = rewrite_model(make_two_layer_case().model).model
    for node in model.graph.node:
        node.overload = model.functions[index].overload if node.overload else ""
    with pytest.raises(Exception, match=r"NeedsFunctionOverloads|parameters"):
        open_session(model)


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        "opset_1",
        "opset_1_blocks",
        "opset_1_images_lstm",
        "opset_1_formats",
        "opset_1_mask_indexing",
        "opset_2",
        "opset_2_packed",
        "opset_3_blocks",
        "opset_3_cache",
        "opset_3_embedding",
        "opset_3_lengths",
        "opset_3_window",
        "opset_4_diffusion",
        "opset_4_concat",
        "opset_4_disentangled",
        "opset_4_gru",
        "opset_4_int8",
    ],
)
def test_stored_model_still_runs(name, library):
    """The samples stand for users' stored models. Never regenerate them."""
    model = onnx.load(DATA / f"{name}.onnx")
    recorded = dict(np.load(DATA / f"{name}.npz"))
    session = open_session(model, library=library)
    feed = {value.name: recorded[value.name] for value in session.get_inputs()}
    for output, value in zip(session.get_outputs(), session.run(None, feed), strict=True):
        # Kernels quantize a GEMM's input too. The definitions, which were recorded, do not.
        rounding = 5e-2 if library and name == "opset_1_formats" else None
        assert_close(value, recorded[output.name], rounding)
    opened = inline_regions(model)
    assert rewrite_model(opened).model == opened


def test_pack_weights_pads_panels_with_zeros():
    model = rewrite_model(make_two_layer_case().model).model
    panels = next(t for t in model.graph.initializer if list(t.dims) == [2, 9, 16])
    assert not numpy_helper.to_array(panels)[1, :, 4:].any()
