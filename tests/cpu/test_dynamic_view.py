"""DynamicView accepts and rejects the same sizes as onnxruntime's Reshape."""

from itertools import product

import numpy as np
import pytest

from onnxopt.custom_ops.schema import DynamicView, ElementType
from onnxopt.rewrites.definitions import attach_definitions
from tests.support.running import open_session
from tests.support.tokens import DynamicViewCase


def try_reshape(session, x, sizes):
    try:
        (y,) = session.run(None, {"x": x, "sizes": np.array(sizes, np.int64)})
    except Exception as error:
        assert "ONNXRuntimeError" in str(error)
        return None
    return y.shape, y.ravel().tolist()


@pytest.mark.parametrize("allows_zero", [False, True])
def test_dynamic_view_matches_reshape(allows_zero):
    model = DynamicViewCase(DynamicView(ElementType.F32, allows_zero)).make_model()
    attach_definitions(model)
    fused, standard = open_session(model, library=True), open_session(model, optimizations=False)
    targets = [t for rank in range(4) for t in product((-2, -1, 0, 2, 3, 6), repeat=rank)]
    accepted_count = 0
    for shape, sizes in product([(2, 3), (0, 6), (3, 0), (1,)], targets):
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        if (expected := try_reshape(standard, x, sizes)) or x.size:
            assert try_reshape(fused, x, sizes) == expected, (shape, sizes)
        accepted_count += expected is not None
    assert accepted_count > 20
