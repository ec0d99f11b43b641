"""Each injected bug gives the expected error, and each kernel is correct without one."""

import re
from pathlib import Path

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from tests.emulator import driver

SOURCE = (Path(__file__).parent / "kernels" / "injected_bugs.cu").read_text()
BUGS = re.findall(r"k(\w+),", re.search(r"enum Bug \{(.*?)\}", SOURCE, re.DOTALL)[1])


def make_values(*shape):
    return np.random.default_rng(0).integers(-8, 8, shape).astype(np.float32)


def reverse_rows(image, bug):
    x = make_values(4, 64)
    *_, y = driver.run_kernel(image, "reverse_rows", bug, x, x[0], block=64)
    return y, x.sum(0)[::-1]


def pipelined_gemm(image, bug):
    x = make_values(4, 72, 16)
    stages = x.astype(np.float16).reshape(4, 9, 8, 2, 8).swapaxes(2, 3)
    *_, y = driver.run_kernel(image, "pipelined_gemm", bug, stages, make_values(64, 8), block=256)
    return y, np.einsum("smk,snk->mn", x[:, :64], x[:, 64:])


def swap_rows(image, bug):
    x = make_values(2, 32)
    *_, y = driver.run_kernel(image, "swap_rows", bug, x, x, grid=2)
    return y, 2 * x[::-1] + x


def scale_by_weight(image, bug):
    """The last launch reads what the first wrote, with an unrelated one between them."""
    weight, x = make_values(2, 64)
    kernel = driver.get_function(image, "scale_by_weight")
    no_bug, injected_bug, w, a, b, c, d = map(driver.upload, (0 * bug, bug, weight, x, x, x, x))
    for arguments in (no_bug, w, a, b), (no_bug, w, a, c), (injected_bug, w, b, d):
        driver.launch_kernel(kernel, *arguments, grid=2, block=64, use_pdl=True)
    return driver.download(d, x), weight * weight * x


BULK_LOAD = "a copy that completes on the mbarrier"
EXPECTED_ERRORS = {
    reverse_rows: {
        "NoCopyWait": "race: this read .* write by a cp.async of warp",
        "NoBarrierAfterCopy": "(?s)race: .*cp.async",
        "NoBarrierBeforeReuse": "race: ",
        "SharedOverrun": "ILLEGAL_ADDRESS.*shared memory access out of bounds",
        "SharedMisaligned": "MISALIGNED_ADDRESS.*misaligned shared",
        "GlobalOverrun": "ILLEGAL_ADDRESS.*global memory access out of bounds",
        "GlobalMisaligned": "MISALIGNED_ADDRESS.*misaligned global",
        "LocalOverrun": "local memory access out of bounds",
        "UnequalBarriers": "barrier 1 with different thread counts",
    },
    pipelined_gemm: {
        "NoBarrierAfterInit": "race: .* write by warp 0|before it is initialized",
        "NoFullWait": f"race: .*({BULK_LOAD}|a wgmma)",
        "NoEmptyWait": f"race: this write .*({BULK_LOAD}|a wgmma)",
        "WrongParity": "deadlock",
        "TooFewBytes": f"race: this read .*{BULK_LOAD}",
        "TooManyBytes": "deadlock",
        "ReleaseBeforeWgmmaWait": "race: this write .* read by a wgmma",
        "ReadBeforeWgmmaWait": "accumulator read before its wgmma.wait_group",
        "NoWgmmaFence": "missing wgmma.fence",
        "NoProxyFence": "missing fence.proxy.async",
        "NoBarrierBeforeStore": "race: .*(write by warp|read by a bulk store)",
        "NoStoreWait": "exits while a bulk store of warp 0 may still use its shared memory",
        "StoreWaitInOtherLane": "exits while a bulk store",
        "TooManyRegisters": "(?s)deadlock.*setmaxnreg.inc",
    },
    swap_rows: {
        "NoClusterBarrierAtStart": "may not have started",
        "RelaxedClusterBarrier": "race: this read .* write by warp 0 of block rank",
        "NoClusterBarrierAtEnd": "which has exited|exits while warp 0 of block rank",
    },
    scale_by_weight: {
        "WriteBeforeDependencyWait": "global write before griddepcontrol.wait",
        "ReadBeforeDependencyWait": "read before griddepcontrol.wait",
        "ExitBeforeDependencyWait": "exits without griddepcontrol.wait",
    },
}
KERNEL_BY_BUG = {bug: kernel for kernel, errors in EXPECTED_ERRORS.items() for bug in errors}


@pytest.fixture(scope="module")
def image():
    return compile_fatbin(SOURCE, "sm_90")


@pytest.mark.parametrize("kernel", EXPECTED_ERRORS)
def test_kernel_is_correct_without_injected_bug(run_emulated, image, kernel):
    np.testing.assert_array_equal(*run_emulated(kernel, image, np.int32(0)))


@pytest.mark.parametrize("bug", BUGS[1:])
def test_emulator_detects_injected_bug(run_emulated, image, bug):
    kernel = KERNEL_BY_BUG[bug]
    with pytest.raises(driver.CudaError, match=EXPECTED_ERRORS[kernel][bug]) as error_info:
        run_emulated(kernel, image, np.int32(BUGS.index(bug)))
    location_pattern = rf"kernel {kernel.__name__}: .*\n  in block \(\d, 0, 0\), warp \d.*: \S"
    assert re.search(location_pattern, str(error_info.value))
