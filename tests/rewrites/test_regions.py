"""Which nodes form a region, and that a region gives exactly the results of its nodes."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import onnxopt
from onnxopt.custom_ops.region_nodes import is_region, list_inner_nodes
from onnxopt.custom_ops.schema import REGION_HOST_INPUT_COUNT
from onnxopt.inputs.generation import generate_feeds
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.regions.conversion import form_regions, inline_regions
from tests.support.builder import Builder
from tests.support.models import make_all_ops_model, make_two_branch_case
from tests.support.regions import (
    fuse_with_regions,
    list_ops,
    make_encoder,
    make_encoder_feed,
    make_mlp,
    make_mlp_feed,
)
from tests.support.running import assert_close, list_executed_ops, open_session


def verify_regions(model, feeds, skip=()):
    """Returns the model with regions, once it has matched its nodes and the original."""
    fused, deployed = fuse_with_regions(model, skip)
    onnx.checker.check_model(deployed, full_check=True)
    reference = open_session(model, optimizations=False)
    by_node, by_region = (open_session(m, library=True) for m in (fused, deployed))
    without_library = open_session(deployed)
    for feed in [*feeds, *feeds]:
        np.testing.assert_equal(by_region.run(None, feed), by_node.run(None, feed))
        for session in by_region, without_library:
            for pair in zip(session.run(None, feed), reference.run(None, feed), strict=True):
                assert_close(*pair)
    assert sorted(map(str, protos.iter_fused_nodes(inline_regions(deployed)))) == sorted(
        map(str, protos.iter_fused_nodes(fused))
    )
    assert list(deployed.graph.initializer) == list(fused.graph.initializer)
    return deployed


def verify_case(b, *outputs):
    case = b.build_case(*outputs)
    return verify_regions(case.model, case.feeds)


def start_model(dtype=np.float32):
    b = Builder(17, dtype, sizes=[{"rows": 3}, {"rows": 0}, {"rows": 20}])
    return b, b.input("rows", 16)


def add_layers(b, x, count=4):
    for _ in range(count):
        x = b.op("Tanh", b.linear(x, 16, 16))
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_encoder_runs_as_one_region(dtype, tmp_path):
    model = make_encoder(dtype)
    feeds = [make_encoder_feed(model, *sizes) for sizes in [(2, 5), (1, 1), (3, 17), (0, 4)]]
    session = open_session(verify_regions(model, feeds), library=True, profile=tmp_path / "p")
    session.run(None, feeds[0])
    assert list_executed_ops(session) == ["Region"]


def test_every_op_runs_in_a_region():
    model = make_all_ops_model(np.float32)
    regions = filter(is_region, verify_regions(model, generate_feeds(model)[:1]).graph.node)
    inner_ops = {node.op_type for region in regions for node in list_inner_nodes(region)}
    assert {"Conv", "Pool", "Resize", "Norm", "Linear", "Attention", "BatchedMatMul"} <= inner_ops


def test_single_fused_node_stays_as_it_is():
    b, x = start_model()
    assert list_ops(verify_case(b, add_layers(b, x, 1)).graph) == ["Linear"]


def test_small_group_is_a_region_only_if_it_is_the_only_one():
    b, x = start_model()
    first = add_layers(b, x, 2)
    assert list_ops(verify_case(b, first).graph) == ["Region"]
    deployed = verify_case(b, add_layers(b, b.op("Sin", first)))
    assert list_ops(deployed.graph) == ["Linear", "Linear", "Sin", "Region"]


def test_path_through_standard_node_splits_region():
    b, x = start_model()
    first = add_layers(b, x)
    second = b.op("Add", b.linear(b.op("Sin", first), 16, 16), first)
    assert list_ops(verify_case(b, add_layers(b, second)).graph) == ["Region", "Sin", "Region"]


def test_standard_consumer_does_not_split_region():
    b, x = start_model()
    first = add_layers(b, x)
    deployed = verify_case(b, b.op("Sin", first), add_layers(b, first))
    assert list_ops(deployed.graph) == ["Region", "Sin"]
    assert len(deployed.graph.node[0].output) == 2


def test_side_branch_joins_its_consumer():
    b, x = start_model()
    main = add_layers(b, b.op("Sin", add_layers(b, x)))
    output = b.op("Add", b.linear(main, 16, 16), add_layers(b, b.op("Cos", x)))
    assert list_ops(verify_case(b, output).graph) == ["Region", "Sin", "Cos", "Region"]


def test_capture_by_subgraph_splits_region():
    b, x = start_model()
    first = add_layers(b, x)
    flag = b.input_with_values([], *[np.array(True)] * 3)
    branch = b.subgraph(lambda: [b.value_info(b.op("Sin", first), None)])
    other = b.subgraph(lambda: [b.value_info(b.op("Cos", first), None)])
    selected = b.op("If", flag, then_branch=branch, else_branch=other)
    output = add_layers(b, b.op("Add", b.linear(first, 16, 16), selected))
    assert list_ops(verify_case(b, output).graph) == ["Region", "If", "Region"]


def test_subgraphs_have_regions():
    case = make_two_branch_case()
    branches = protos.iter_subgraphs(verify_regions(case.model, case.feeds).graph.node)
    assert [list_ops(branch) for branch in branches] == [["Region"]] * 2


def test_weight_is_never_both_host_and_device_input():
    b = Builder(17, sizes=[{}])
    table = b.param(40, 16)
    rows = b.op("Gather", table, b.input_with_values([2, 3], np.arange(6).reshape(2, 3)))
    hidden = add_layers(b, b.op("LayerNormalization", rows, *b.norm_params(16)))
    case = b.build_case(b.op("MatMul", hidden, b.op("Transpose", table)))
    deployed = verify_regions(case.model, case.feeds, skip=["embedding"])  # so the Norm reads it
    assert list_ops(deployed.graph) == ["Region", "Linear"]


def test_region_splits_when_host_inputs_are_full():
    model = make_mlp(REGION_HOST_INPUT_COUNT + 10)
    regions = verify_regions(model, [make_mlp_feed(model, 1, 2)]).graph.node
    assert [len(list_inner_nodes(node)) for node in regions] == [REGION_HOST_INPUT_COUNT - 2, 12]


def test_float16_region_between_standard_nodes_keeps_its_weights():
    """With casts around it, the weights would be constants only if those were folded."""
    b, x = start_model(np.float16)
    case = b.build_case(b.op("Sin", add_layers(b, b.op("Sin", x))))
    session = open_session(fuse_with_regions(case.model)[1], library=True, optimizations=False)
    expected = open_session(case.model).run(None, case.feeds[0])[0]
    assert_close(session.run(None, case.feeds[0])[0], expected)


def test_resize_sizes_select_the_plan():
    b = Builder(17, sizes=[{}] * 3)
    sizes = np.array([(4, 6), (9, 2), (4, 6)])
    image = b.conv(b.input(1, 16, 3, 3), 16, 16)
    size = b.op("Shape", b.op("ConstantOfShape", b.input_with_values([2], *sizes)))
    target = b.op("Concat", b.ints(1, 16), size, axis=0)
    resized = b.op("Resize", image, "", "", target, mode="linear")
    (region,) = filter(is_region, verify_case(b, b.conv(resized, 16, 16)).graph.node)
    assert "Resize" in [node.op_type for node in list_inner_nodes(region)]


@pytest.mark.parametrize("seed", range(25))
def test_random_graph_matches_its_nodes(seed):
    rng, (b, x) = random.Random(seed), start_model()
    values = [x]
    for _ in range(rng.randrange(6, 30)):
        first, second = rng.choice(values[-3:]), rng.choice(values)
        add_node = rng.choice(
            [
                lambda x, y: add_layers(b, x, 1),
                lambda x, y: b.op("Add", b.linear(x, 16, 16), y),
                lambda x, y: b.op("LayerNormalization", b.op("Add", x, y), *b.norm_params(16)),
                lambda x, y: b.op("Sin", b.op("Max", x, y)),
            ]
        )
        values.append(add_node(first, second))
    verify_case(b, *dict.fromkeys([values[-1], *rng.sample(values[1:], 3)]))


def test_names_stay_text():
    model = make_mlp()
    for index, node in enumerate(model.graph.node):
        node.name = f"a b,c=d:e%{index}\nLinear é"
        if node is not model.graph.node[-1] and node.output[0] != model.graph.output[0].name:
            old, node.output[0] = node.output[0], f"x y,%\n{index}"
            for consumer in model.graph.node:
                consumer.input[:] = [node.output[0] if n == old else n for n in consumer.input]
    session = open_session(verify_regions(model, [make_mlp_feed(model, 2, 3)]), library=True)
    assert session.get_outputs()[0].name == model.graph.output[0].name


def test_merged_copies_open_with_distinct_names():
    deployed = fuse_with_regions(make_mlp())[1]
    second = protos.copy(deployed.graph.node[0])
    second.name, second.output[0] = "second", "second_output"
    second.input[REGION_HOST_INPUT_COUNT] = deployed.graph.output[0].name
    deployed.graph.node.append(second)
    deployed.graph.output[0].name = "second_output"
    onnx.checker.check_model(inline_regions(deployed), full_check=True)


def test_model_that_onnxruntime_saved_opens(tmp_path):
    model = make_mlp()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxopt.session(fuse_with_regions(model)[1], device="cpu", options=options)
    assert onnxopt.unfuse(tmp_path / "saved.onnx", tmp_path / "plain.onnx").unfused == 4
    assert onnxopt.check(model, tmp_path / "plain.onnx", device="cpu").passed


def test_node_with_metadata_stays_outside_regions():
    fused, _ = fuse_with_regions(make_mlp())
    helper.set_metadata_props(fused.graph.node[-1], {"note": "kept"})
    assert list_ops(form_regions(fused).graph) == ["Region", "Linear"]
