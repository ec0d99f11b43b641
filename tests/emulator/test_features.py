"""Compiled CUDA code: the math library, collectives, atomics, clusters and TMA of every rank."""

import ctypes
import math

import numpy as np
import pytest

from tests.emulator import driver

FLOAT32_MAP = 7


def test_math_library_matches_numpy(run_emulated, features_fatbin):
    x = np.linspace(-6, 6, 200, dtype=np.float32)
    _, y = run_emulated(
        driver.run_kernel, features_fatbin, "math_library", x, np.zeros((5, 200), "f4"), block=200
    )
    z, half = x.astype(np.float64), x.astype(np.float16)
    expected = [np.vectorize(math.erf)(z), np.exp(z), np.tanh(z), np.log1p(abs(z)), -half * (x > 0)]
    np.testing.assert_allclose(y, expected, rtol=3e-7)


def count_collatz_steps(n):
    return 0 if n == 1 else 1 + count_collatz_steps(3 * n + 1 if n % 2 else n // 2)


def test_collectives_reconverge_after_divergence(run_emulated, features_fatbin):
    x, lane = np.random.default_rng(0).permutation(64).astype(np.int32) + 1, np.arange(32)
    _, y = run_emulated(
        driver.run_kernel, features_fatbin, "collectives", x, np.zeros((11, 2, 32), "i4"), block=64
    )
    x = x.reshape(2, 32)
    expected = [
        np.vectorize(count_collatz_steps)(x),
        x[:, lane // 8 * 8 + 3],
        x[:, np.where(lane >= 2, lane - 2, lane)],
        x[:, np.where(lane % 16 < 14, lane + 2, lane)],
        x[:, lane ^ 5],
        (x % 2 << lane).sum(1, keepdims=True).astype(np.int32),
        (x == 7).any(1, keepdims=True),
        32,
        1,
        x.max(1, keepdims=True) - 40,
        x.reshape(2, 16, 2).sum(1)[:, lane % 2],
    ]
    np.testing.assert_array_equal(y, np.broadcast_arrays(*expected))


def test_atomics_and_constant_memory_compute_histogram(run_emulated, features_fatbin):
    x = np.random.default_rng(0).integers(0, 999, 300, np.int32)
    zeros = np.zeros(4, "i4"), np.float32(0), np.int32(0)
    _, counts, total, maximum = run_emulated(
        driver.run_kernel, features_fatbin, "histogram", x, *zeros, grid=3, block=100
    )
    assert counts.tolist() == np.bincount(x % 4).tolist()
    assert (total, maximum) == (counts @ [1, 10, 100, -1000], x.max())


def read_uninitialized_memory(image):
    out = driver.upload(zeros := np.zeros(32, "f4"))
    driver.launch_kernel(
        driver.get_function(image, "read_uninitialized_memory"), driver.allocate(128), out
    )
    return driver.download(out, zeros)


def test_uninitialized_memory_reads_as_nan(run_emulated, features_fatbin):
    assert np.isnan(run_emulated(read_uninitialized_memory, features_fatbin)).all()


@pytest.mark.parametrize("cluster_size", [2, 8])
def test_st_async_writes_across_cluster(run_emulated, features_fatbin, cluster_size):
    out = np.zeros((16, 4), "i4")
    [out] = run_emulated(
        driver.run_kernel,
        features_fatbin,
        "send_ranks",
        out,
        grid=16,
        block=1,
        cluster=cluster_size,
    )
    np.testing.assert_array_equal(out.T, [(np.arange(16) - 1) % cluster_size] * 4)


def copy_box(image, tensor, box, start, is_store, element_strides=None, nan_fill=False):
    """Run one TMA load or store, and return the resulting tensor and box."""
    pointer, box_pointer = driver.upload(tensor), driver.upload(box)
    box_dims = np.multiply(box.shape[::-1], element_strides or 1)
    layout = tensor.shape[::-1], tensor.strides[-2::-1], box_dims, element_strides
    driver.launch_kernel(
        driver.get_function(image, "copy_box"),
        driver.encode_tensor_map(pointer, FLOAT32_MAP, *layout, nan_fill=nan_fill),
        ctypes.c_int(tensor.ndim),
        driver.upload(np.resize(np.int32(start[::-1]), 5)),
        ctypes.c_bool(is_store),
        box_pointer,
        ctypes.c_int(box.size),
        block=1,
    )
    return driver.download(pointer, tensor), driver.download(box_pointer, box)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("is_store", [False, True])
def test_tma_clips_boxes_to_the_tensor(run_emulated, features_fatbin, rank, is_store):
    rng, margin = np.random.default_rng(rank), 8
    for trial in range(12):
        alignment = np.array([1] * (rank - 1) + [4])  # the innermost axis is aligned to 16 bytes
        tensor = rng.standard_normal(rng.integers(2, 5, rank) * alignment, np.float32)
        box = rng.standard_normal(rng.integers(1, 3, rank) * alignment, np.float32)
        start = rng.integers(0 if is_store else -1, 3, rank) * alignment
        nan_fill = bool(trial % 2)
        tensor_after, box_after = run_emulated(
            copy_box, features_fatbin, tensor, box, start, is_store, nan_fill=nan_fill
        )

        padded = np.pad(tensor, margin, constant_values=np.nan if nan_fill else 0)
        window = tuple(map(slice, start + margin, start + margin + box.shape))
        if is_store:
            padded[window] = box
        np.testing.assert_array_equal(box_after, padded[window])
        np.testing.assert_array_equal(tensor_after, padded[(slice(margin, -margin),) * rank])


def test_tma_applies_element_strides(run_emulated, features_fatbin):
    tensor = np.arange(80, dtype=np.float32).reshape(10, 8)
    _, box = run_emulated(
        copy_box, features_fatbin, tensor, np.zeros((3, 4), "f4"), (1, 4), False, [1, 3]
    )
    np.testing.assert_array_equal(box, tensor[1::3, 4:])


@pytest.mark.parametrize(
    ("start", "is_store", "expected_error"),
    [((0, 1), False, "misaligned innermost"), ((-1, 0), True, "negative coordinate")],
)
def test_tma_rejects_invalid_coordinates(
    run_emulated, features_fatbin, start, is_store, expected_error
):
    with pytest.raises(driver.CudaError, match=expected_error):
        run_emulated(
            copy_box,
            features_fatbin,
            np.zeros((4, 8), "f4"),
            np.zeros((2, 4), "f4"),
            start,
            is_store,
        )
