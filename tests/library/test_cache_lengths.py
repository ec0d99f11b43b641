"""One plan of a region serves every length of its key-value caches."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxopt
from onnxopt.custom_ops.schema import DOMAIN, ElementType, Pointwise, get_attributes
from onnxopt.rewrites.definitions import attach_definitions
from onnxopt.rewrites.regions.conversion import form_regions
from tests.support.cached_attention import CACHED_SPECS, CachedAttentionCase
from tests.support.decoder_feeds import make_left_padded_mask, make_step_feed
from tests.support.models import load_two_layer_model
from tests.support.regions import fuse_with_regions, list_ops
from tests.support.running import open_session

# batch, new tokens, past tokens: a plan grows, shrinks, and returns after another one
SIZES = [(1, 1, 3), (1, 1, 4), (1, 1, 300), (1, 1, 0), (2, 3, 4), (1, 1, 4), (1, 1, 4), (2, 3, 9)]


def open_sessions(case, copied_names):
    """As separate nodes and as one region. Further nodes copy the values in `copied_names`."""
    model = case.make_model()
    for name in copied_names:
        width = case.spec.head_size * (case.spec.heads if name == "y" else 1)
        attributes = get_attributes(Pointwise(width, ElementType.F32, ElementType.F32))
        inputs, copy = ["output_type", name], f"{name}_copy"
        model.graph.node.append(
            helper.make_node("Pointwise", inputs, [copy], copy, domain=DOMAIN, **attributes)
        )
        model.graph.output.append(helper.make_tensor_value_info(copy, TensorProto.FLOAT, None))
    attach_definitions(model)
    deployed = form_regions(model)
    assert list_ops(deployed.graph) == ["Region"]
    return open_session(model, library=True), open_session(deployed, library=True)


@pytest.mark.parametrize("copied_names", [["y"], ["y", "present_key"]])
@pytest.mark.parametrize("name", ["llama", "lengths", "concat"])
def test_region_equals_its_nodes_at_every_length(name, copied_names):
    case = CachedAttentionCase(CACHED_SPECS[name])
    nodes, region = open_sessions(case, copied_names)
    feeds = [case.make_feed(*size) for size in SIZES]
    expected = [nodes.run(None, feed) for feed in feeds]
    np.testing.assert_equal([region.run(None, feed) for feed in feeds], expected)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda feed: region.run(None, feed), feeds * 4))
    np.testing.assert_equal(outputs, expected * 4)


def test_cached_plan_still_validates_the_lengths():
    case = CachedAttentionCase(CACHED_SPECS["llama"])
    nodes, region = open_sessions(case, ["y"])
    feed = case.make_feed(1, 1, 5)
    region.run(None, feed)
    with pytest.raises(Exception, match="do not match"):
        region.run(None, feed | {"past_value": feed["past_value"][:, :, :4].copy()})
    np.testing.assert_equal(region.run(None, feed), nodes.run(None, feed))


@pytest.mark.parametrize("thread_count", [2, 7])
def test_decode_step_does_not_depend_on_the_thread_count(thread_count):
    model = fuse_with_regions(load_two_layer_model("llama_cache_optimum"))[1]
    masks = make_left_padded_mask(900, 0), make_left_padded_mask(300, 0, 200, 7)
    feeds = [make_step_feed(model, mask, 1, np.random.default_rng(0)) for mask in masks] * 10
    serial, parallel = (onnxopt.session(model, device="cpu", threads=n) for n in (1, thread_count))
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda feed: parallel.run(None, feed), feeds))
    np.testing.assert_equal(outputs, [serial.run(None, feed) for feed in feeds])
    with pytest.raises(Exception, match="out of range"):
        parallel.run(None, feeds[0] | {"input_ids": np.array([[10**6]])})
    np.testing.assert_equal(parallel.run(None, feeds[0]), outputs[0])
