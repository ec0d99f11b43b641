"""The onnx package's backend test models, through `optimize`.

Set ONNXOPT_ALL_BACKEND_CASES=1 to run all of them instead of a seeded sample.
"""

import os
import pkgutil
import random
import warnings
from importlib import import_module

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnxopt
from onnxopt.checking.comparison import RUN_FAILED
from onnxopt.rewrites.ir import protos
from tests.support.running import open_session

RUN_ALL_CASES = bool(os.environ.get("ONNXOPT_ALL_BACKEND_CASES"))
MODULES = sorted(module.name for module in pkgutil.iter_modules(node_cases.__path__))
FUSIBLE_MODULES = ["conv", "gemm", "if_", "layernormalization", "loop", "lstm", "matmul", "scan"]
SAMPLED_MODULES = sorted({*FUSIBLE_MODULES, *random.Random(0).sample(MODULES, 8)} - {"attention"})
CASES_PER_MODULE = 8
MAX_IR_VERSION, MAX_OPSET = 13, 26  # of onnxruntime 1.30
# The rules reject the other modules' cases, for example for too few channels.
MIN_COMPARISON_COUNTS = {"gemm": 5, "lstm": 4, "matmul": 1}
ONNXRUNTIME_ERRORS = (
    RuntimeError,  # for a type that it cannot exchange with NumPy
    *(
        getattr(ort_errors, name)
        for name in (
            "Fail",
            "InvalidArgument",
            "InvalidGraph",
            "NotImplemented",
            "RuntimeException",
        )
    ),
)


def load_cases(module):
    """Importing a module appends its cases to a global list."""
    first_index = len(node_cases._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        import_module(f"{node_cases.__name__}.{module}")
    # `inputs` cannot express an optional input without a value.
    cases = [
        case
        for case in node_cases._NodeTestCases[first_index:]
        if all(value is not None for value in case.data_sets[0][0])
    ]
    return (
        cases
        if RUN_ALL_CASES
        else random.Random(0).sample(cases, min(len(cases), CASES_PER_MODULE))
    )


def freeze_weights(case, runtime_input_count):
    """Returns the model with its trailing inputs as initializers, and the feed for the others."""
    model, feed = protos.copy(case.model), {}
    del model.graph.input[:]
    for index, (info, value) in enumerate(
        zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    ):
        value = numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        if index >= runtime_input_count and info.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), info.name))
        else:
            model.graph.input.append(info)
            feed[info.name] = np.asarray(value) if isinstance(value, np.generic) else value
    # The onnx package writes some cases in versions that onnxruntime does not load yet.
    model.ir_version = min(max(model.ir_version, 4), MAX_IR_VERSION)
    for opset in model.opset_import:
        opset.version = min(opset.version, MAX_OPSET)
    return model, feed


def compare_with_optimized(model, feed):
    """Asserts that fusing changes no output. Returns whether fused outputs were compared."""
    try:
        open_session(model).run(None, feed)
        expected = open_session(model, optimizations=False).run(None, feed)
    except ONNXRUNTIME_ERRORS:
        expected = None  # onnxruntime lacks the op, the type or the opset, or its optimizer fails
    try:
        result = onnxopt.optimize(model, device="cpu", measure=False, inputs=feed, threads=1)
    except onnxopt.OnnxoptError:
        if expected is None:
            return False
        raise
    except onnxopt.CheckFailed as failure:
        if expected is None and RUN_FAILED in str(failure):  # as the original's run does
            return False
        raise
    if expected is None or not any(protos.iter_fused_nodes(result.model)):
        return False
    outputs = open_session(result.model, library=True).run(None, feed)
    for actual, reference in zip(outputs, expected, strict=True):
        tolerance = 5e-3 if reference.dtype == np.float16 else 1e-4
        np.testing.assert_allclose(actual, reference, rtol=tolerance, atol=tolerance, strict=True)
    return True


@pytest.mark.parametrize("module", MODULES if RUN_ALL_CASES else SAMPLED_MODULES)
def test_optimize_preserves_backend_case_outputs(module, subtests):
    comparison_count = 0
    for case in load_cases(module):
        with subtests.test(case.name):
            # Attention's first three inputs are not weights.
            model, feed = freeze_weights(case, 3 if module == "attention" else 1)
            comparison_count += compare_with_optimized(model, feed)
    assert comparison_count >= MIN_COMPARISON_COUNTS.get(module, 0)
