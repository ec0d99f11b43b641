"""Concat and Slice on CUDA: alone, and in a region that elides them."""

import numpy as np
import pytest

import onnxopt
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.schema import ElementType
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE
from tests.support.builder import Builder
from tests.support.copies import list_copy_cases
from tests.support.detectors import add_max_pool, add_slice, add_upsampling
from tests.support.diffusion import make_skip_connection_case
from tests.support.regions import fuse_with_regions
from tests.support.running import assert_close, open_session


@pytest.mark.sanitize
def test_copies(gpu_for):
    gpu = gpu_for("sm_90")
    for case, feed in list_copy_cases(ElementType.F16):
        gpu.install(make_plan(case.spec, get_gpu_spec(gpu.arch)))
        gpu.check(case, [feed], tolerance=0)


def make_strided_network():
    """Each kernel reads and writes a part of a wider tensor. Pixels are wide enough for TMA."""
    b = Builder(
        17, np.float16, sizes=[{"batch": n, "side": side} for n, side in ((2, 3), (1, 1), (2, 1))]
    )
    whole = b.conv(b.input("batch", 96, "side", "side"), 96, 96, (1, 1))
    parts = [add_slice(b, whole, 0, 48), add_slice(b, whole, 48, 96)]
    for add_layer in (
        lambda x: b.op("Add", b.conv(x, 48, 48), x),
        lambda x: b.op("Add", b.conv(x, 48, 48, (1, 1)), x),
        lambda x: b.conv(x, 48, 48, group=48),
        lambda x: add_max_pool(b, x),
        lambda x: b.op("Mul", x, parts[0]),
        lambda x: add_upsampling(b, x, "linear", scale=1),
    ):
        parts.append(add_layer(parts[-1]))
    return b.build_case(b.op("Concat", *parts, axis=1))


def test_region_launches_no_copy(gpu):
    assert_region_launches_no_copy(gpu, make_strided_network())


def test_skip_connection_launches_no_copy(gpu_for):
    gpu = gpu_for("sm_90", allow_other_arch=True)
    assert_region_launches_no_copy(gpu, make_skip_connection_case(np.float16))


def assert_region_launches_no_copy(gpu, case):
    fused, deployed = fuse_with_regions(case.model)
    assert [node.op_type for node in deployed.graph.node if node.domain] == ["Region"]
    gpu.apply(onnxopt.library_path, deployed)
    # The few-row kernel gathers a strided input.
    *feeds, few_rows = case.feeds
    np.testing.assert_equal(*(gpu.call(jobs.run_each, x, [few_rows]) for x in (fused, deployed)))

    feeds *= 2  # the second run of a shape is a graph
    expected = gpu.call(jobs.run_each, fused, feeds)
    assert_close(expected[0], open_session(case.model).run(None, feeds[0])[0], 5e-3)
    node_launches = [] if ON_HARDWARE else gpu.read_launches()
    np.testing.assert_equal(gpu.call(jobs.run_each, deployed, feeds), expected)
    if not ON_HARDWARE:
        kernels = [launch.kernel for launch in node_launches if launch.kernel != "onnxopt_copy"]
        assert len(kernels) < len(node_launches)
        assert [launch.kernel for launch in gpu.read_launches()] == kernels
