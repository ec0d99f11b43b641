"""Pattern variants that must fuse, and traps from bug reports against other optimizers."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.checking.comparison import FLOAT32_TOLERANCE
from onnxopt.custom_ops.schema import Operation
from onnxopt.rewrites.pipeline import rewrite_model
from tests.support.cases import CASES
from tests.support.linear import REFERENCE_OPS
from tests.support.running import list_standard_ops, open_session, rewrite_and_verify

FUSED_PREFIXES = (
    "linear_",
    "gemm_trans_b",
    "mlp_",
    "layer_norm_decomposed",
    "transformer_",
    "self_attention",
)
FUSED_PREFIXES += ("conv_uneven", "conv_hard", "basic_block", "bottleneck", "residual_is_conv")
FUSED_CASES = [name for name in CASES if name.startswith(FUSED_PREFIXES)]


@pytest.mark.parametrize("name", CASES)
def test_rewrite_keeps_case_outputs(name):
    case = CASES[name]()
    # In the tail, the unfused graph's own 1 + erf cancels. The next test has an exact reference.
    tolerance = FLOAT32_TOLERANCE if name == "gelu_forms_differ_in_the_tail" else None
    result = rewrite_and_verify(case, tolerance=tolerance)
    if name in FUSED_CASES:
        assert set(list_standard_ops(result)).isdisjoint(case.absent)


def test_gelu_epilogues_are_exact_in_the_tail():
    case = CASES["gelu_forms_differ_in_the_tail"]()
    (x,) = case.feeds[0].values()
    stored = [numpy_helper.to_array(t).astype(float) for t in case.model.graph.initializer]
    outputs = open_session(rewrite_model(case.model).model, library=True).run(None, case.feeds[0])
    forms = Operation.GELU, Operation.GELU_TANH
    for actual, form, (weight, bias, scale) in zip(
        outputs, forms, (stored[:3], stored[3:]), strict=True
    ):
        np.testing.assert_allclose(
            actual, REFERENCE_OPS[form](x @ weight + bias) * scale, rtol=1e-5
        )


@pytest.mark.parametrize("name", CASES)
def test_optimize_passes_its_own_check_on_generated_inputs(name):
    assert onnxopt.optimize(
        CASES[name]().model, device="cpu", measure=False, threads=1
    ).check.passed


def test_case_registry_is_complete():
    assert len(CASES) == 48
    assert sum(bool(CASES[name]().absent) for name in FUSED_CASES) == 18
