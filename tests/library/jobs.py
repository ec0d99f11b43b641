"""Jobs that test_faults.py runs in a child process, on the CPU or on the emulator."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.support.library_loader import get_library_path


def open_session(model, threads=1, device_id=0):
    """With no CPU arena, each tensor has its own allocation and each leak shows at once."""
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.register_custom_ops_library(str(get_library_path()))
    cuda_provider = "CUDAExecutionProvider", {"device_id": device_id, "gpu_mem_limit": 2**28}
    providers = [cuda_provider if emulator.is_active() else "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers, enable_fallback=False
    )


def get_resource_usage():
    """The bytes that malloc has allocated, and the emulator's live objects."""

    class MallocInfo(ctypes.Structure):
        _fields_ = (("numbers", ctypes.c_size_t * 10),)

    gc.collect()
    (mallinfo2 := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    *_, mapped_bytes, _, _, heap_bytes, _, _ = mallinfo2().numbers
    return {"bytes": mapped_bytes + heap_bytes} | (
        emulator.living_objects() if emulator.is_active() else {}
    )


def measure_growth(run_iteration, warmup_count, iteration_count):
    """The change in resource usage over `iteration_count` calls, after the warm-up."""
    for index in range(warmup_count):
        run_iteration(index)
    before = get_resource_usage()
    for index in range(iteration_count):
        run_iteration(index)
    return {
        resource: amount - before[resource] for resource, amount in get_resource_usage().items()
    }


def measure_growth_over_runs(models, feeds, iteration_count):
    """Some of the runs fail, since an error must not leak either."""
    sessions = list(map(open_session, models))
    runs = [
        (session, feed)
        for session, session_feeds in zip(sessions, feeds, strict=True)
        for feed in session_feeds
    ]

    def run_iteration(index):
        session, feed = runs[index % len(runs)]
        session.run(None, feed)
        is_lookup = all(array.dtype.kind == "i" for array in feed.values())  # takes any shape
        if index % 11 == 0 and not is_lookup:
            try:
                session.run(None, {name: array.ravel()[:1] for name, array in feed.items()})
            except onnxruntime.capi.onnxruntime_pybind11_state.Fail:
                return
            raise AssertionError("the wrong shapes were accepted")

    return measure_growth(run_iteration, 2 * len(runs), iteration_count)


def measure_growth_over_sessions(models, feeds, iteration_count):
    def run_iteration(index):
        session = open_session(models[index % len(models)])
        for _ in range(2):  # a region builds its graph in the second run
            session.run(None, feeds[index % len(models)][0])

    return measure_growth(run_iteration, 3 * len(models), iteration_count)


def measure_growth_over_shapes(model, feeds, run_count):
    """Each shape runs three times in a row. Also returns the number of live graphs."""
    session = open_session(model)

    def run_iteration(index):
        session.run(None, feeds[index // 3 % len(feeds)])

    # Whole cycles, so that the cache holds the same shapes before and after.
    cycle_length = 3 * len(feeds)
    growth = measure_growth(run_iteration, cycle_length, run_count + -run_count % cycle_length)
    return growth, get_resource_usage().get("graphs", 0)


def run_concurrently(model, feeds, device_ids):
    """Eight threads share a session for each device id, and open more while the others run.

    Returns the results of serial runs, once the concurrent ones have matched them exactly.
    """
    sessions = [open_session(model, 2, device_id) for device_id in device_ids]
    serial_results = [sessions[0].run(None, feed) for feed in feeds]

    def check_run(index):
        session = sessions[index % len(sessions)]
        if index % 7 == 0:
            session = open_session(model, 2, device_ids[-1])
        np.testing.assert_equal(
            session.run(None, feeds[index % len(feeds)]), serial_results[index % len(feeds)]
        )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_run, range(6 * len(feeds))))
    return serial_results
