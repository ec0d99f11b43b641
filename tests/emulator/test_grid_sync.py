"""Co-resident blocks, grid barriers and races between them in global memory."""

import re
from pathlib import Path

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from tests.emulator import driver

SOURCE = (Path(__file__).parent / "kernels" / "grid_bugs.cu").read_text()
BUGS = re.findall(r"k(\w+),", re.search(r"enum Bug \{(.*?)\}", SOURCE, re.DOTALL)[1])
TWO_BLOCKS_PER_SM = {"shared_bytes": 48 * 1024}  # on sm_86


def rotate_rows(image, bug, grid=5, **options):
    rows = np.arange(2 * grid * 64, dtype=np.int32).reshape(2, grid, 64)
    *_, y = driver.run_kernel(
        image, "rotate_rows", bug, np.uint32(0), rows, grid=grid, block=64, **options
    )
    return y[0], np.roll(rows[0], -4, axis=0) + 4


def reduce_in_last_block(image, bug, grid=5, **options):
    arrays = bug, np.uint32(0), np.zeros(grid + 1, np.int32)
    _, counter, partials = driver.run_kernel(
        image, "reduce_in_last_block", *arrays, grid=grid, block=1, **options
    )
    return [counter, partials[0]], [0, sum(range(grid))]


def propagate_count(image, bug):
    _, words = driver.run_kernel(
        image, "propagate_count", bug, np.full(3, -1, np.int32), grid=3, block=64
    )
    return words, [3, 2, 1]


def shift_bytes(image, bug):
    x = np.arange(3 * 62 + 1).astype(np.int8)
    *_, y = driver.run_kernel(image, "shift_bytes", bug, x, x, grid=3, block=64)
    return y[1:], x[:-1]


INTER_BLOCK_RACE = r"race: this \w+ of global memory .* by block \(\d, 0, 0\)"
EXPECTED_ERRORS = {
    rotate_rows: {
        "NoWait": INTER_BLOCK_RACE,
        "RelaxedArrival": INTER_BLOCK_RACE,
        "RelaxedPoll": INTER_BLOCK_RACE,
        "CtaScope": INTER_BLOCK_RACE + ".*\n.*(red.release.cta|ld.acquire)",
        "NoBarrierBeforeArrival": INTER_BLOCK_RACE,
        "NoBarrierAfterPoll": INTER_BLOCK_RACE,
        "SingleBuffer": INTER_BLOCK_RACE,
        "ReadOnlyLoad": "ld.global.nc of memory that the kernel writes",
        "ExtraArrival": "(?s)deadlock: a warp keeps polling.*ld.acquire",
    },
    reduce_in_last_block: {
        "NoFenceBeforeCount": INTER_BLOCK_RACE,
        "NoFenceAfterCount": INTER_BLOCK_RACE,
    },
    propagate_count: {
        "PlainStore": INTER_BLOCK_RACE,
        "PlainLoad": INTER_BLOCK_RACE,
        "LostStore": "deadlock: a warp keeps polling",
    },
    shift_bytes: {
        "OverlappingTiles": r"race: this write .* write by block \(0, 0, 0\)",
        "InPlace": r"race: this read .* write by block \(0, 0, 0\)",
        "OverlappingWarps": "race: this write of global memory .* write by warp",
    },
}
KERNEL_BY_BUG = {bug: kernel for kernel, errors in EXPECTED_ERRORS.items() for bug in errors}
NO_BUG = np.int32(0)


@pytest.fixture(scope="module")
def image():
    return compile_fatbin(SOURCE, "sm_80")


@pytest.mark.parametrize("kernel", EXPECTED_ERRORS)
def test_kernel_is_correct_without_injected_bug(run_emulated, image, kernel):
    np.testing.assert_array_equal(*run_emulated(kernel, image, NO_BUG))


@pytest.mark.parametrize("bug", BUGS[1:])
def test_emulator_detects_injected_bug(run_emulated, image, bug):
    kernel = KERNEL_BY_BUG[bug]
    with pytest.raises(driver.CudaError, match=EXPECTED_ERRORS[kernel][bug]):
        run_emulated(kernel, image, np.int32(BUGS.index(bug)))


def test_grid_barrier_requires_all_blocks_resident(get_gpu_worker, image):
    worker = get_gpu_worker("sm_86")
    results = worker(rotate_rows, image, NO_BUG, grid=16, cooperative=True, **TWO_BLOCKS_PER_SM)
    np.testing.assert_array_equal(*results)
    with pytest.raises(driver.CudaError, match=r"TOO_LARGE.* 17 blocks, of which only 16"):
        worker(rotate_rows, image, NO_BUG, grid=17, cooperative=True, **TWO_BLOCKS_PER_SM)
    with pytest.raises(driver.CudaError, match=r"deadlock.*only 16 of the 17 blocks"):
        worker(rotate_rows, image, NO_BUG, grid=17, **TWO_BLOCKS_PER_SM)


def test_scheduler_starts_blocks_as_others_exit(get_gpu_worker, image):
    results = get_gpu_worker("sm_86")(
        reduce_in_last_block, image, NO_BUG, grid=50, **TWO_BLOCKS_PER_SM
    )
    np.testing.assert_array_equal(*results)


def test_grid_barrier_synchronizes_clusters(run_emulated, image):
    np.testing.assert_array_equal(*run_emulated(rotate_rows, image, NO_BUG, grid=6, cluster=2))


def test_cooperative_launch_is_limited_by_usable_multiprocessors(get_gpu_worker, image):
    worker = get_gpu_worker("sm_86", ONNXOPT_EMULATED_USABLE_MULTIPROCESSORS="2")
    with pytest.raises(driver.CudaError, match=r"5 blocks, of which only 4"):
        worker(rotate_rows, image, NO_BUG, cooperative=True, **TWO_BLOCKS_PER_SM)
