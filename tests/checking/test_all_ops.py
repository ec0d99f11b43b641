"""The check's upcasting and diagnosis work on every op, in every dtype and format."""

from functools import cache

import numpy as np
import pytest
from onnx import helper

import onnxopt
from onnxopt.checking.diagnosis import find_first_failing_node
from onnxopt.inputs.generation import generate_feeds
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.regions.conversion import inline_regions
from tests.support.checking import BFLOAT16
from tests.support.models import make_all_ops_model
from tests.support.op_cases import PUBLIC_OPS
from tests.support.running import list_specs


@cache
def get_optimized_model(dtype, precision):
    model = make_all_ops_model(dtype)
    options = (
        {"precision": precision, "tolerance": 0.2, "inputs": generate_feeds(model)}
        if precision
        else {}
    )
    return onnxopt.optimize(model, device="cpu", measure=False, threads=1, **options).model


DTYPES_AND_PRECISIONS = [(np.float32, name) for name in (None, "int16", "int8", "fp8", "bf16")]
DTYPES_AND_PRECISIONS += [(np.float16, None), (np.float16, "int8"), (BFLOAT16, None)]


@pytest.mark.parametrize(("dtype", "precision"), DTYPES_AND_PRECISIONS)
def test_optimize_is_idempotent(dtype, precision):
    model = get_optimized_model(dtype, precision)
    assert {type(spec).__name__ for spec in list_specs(model)} == set(PUBLIC_OPS)
    tolerance = 0.2 if precision == "fp8" else None  # it was made with more than fp8's default
    assert (
        onnxopt.optimize(model, device="cpu", measure=False, tolerance=tolerance, threads=1).model
        == model
    )


@pytest.mark.parametrize(("dtype", "precision"), DTYPES_AND_PRECISIONS)
def test_diagnosis_names_node_that_differs_from_definition(dtype, precision):
    model = inline_regions(get_optimized_model(dtype, precision))
    feeds = generate_feeds(model)[:1]
    assert find_first_failing_node(model, feeds, "cpu", 1, 1e-4) is None
    for op in PUBLIC_OPS:
        corrupted = protos.copy(model)
        node = next(node for node in protos.iter_fused_nodes(corrupted) if node.op_type == op)
        function = next(f for f in corrupted.functions if f.overload == node.overload)
        function.node.append(helper.make_node("Neg", function.output[:1], ["negated"]))
        function.output[0] = "negated"
        assert find_first_failing_node(corrupted, feeds, "cpu", 1, 1e-4).name == (
            node.name or node.output[0]
        )
