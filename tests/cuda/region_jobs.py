"""Functions that run regions in the child process that has the GPU."""

import ctypes
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.support.library_loader import get_library_path
from tests.cuda import jobs


def count_driver_calls():
    return Counter(emulator.count_driver_calls(get_library_path()) if emulator.is_active() else {})


def run_at_new_addresses(session, feeds, offsets=None):
    """Every tensor of every run has its own address, `offsets[run]` elements into a buffer.

    Returns each run's output and its driver calls.
    """
    buffers, results = [], []
    for feed, offset in zip(feeds, offsets or [0] * len(feeds), strict=True):
        binding, output_name = session.io_binding(), session.get_outputs()[0].name
        template = np.full_like(next(iter(feed.values())), np.nan)
        for name, array in {**feed, output_name: template}.items():
            buffers.append(jobs.copy_to_device(np.pad(array.ravel(), (offset, 0))))
            address = buffers[-1].data_ptr() + offset * array.itemsize
            bind = binding.bind_output if name == output_name else binding.bind_input
            bind(name, "cuda", 0, array.dtype.type, array.shape, address)
        binding.synchronize_inputs()
        before = count_driver_calls()
        session.run_with_iobinding(binding)
        calls = count_driver_calls() - before
        results.append((buffers[-1].numpy()[offset:].reshape(template.shape), calls))
    return results


def run_and_count_calls(session, feeds):
    results = []
    for feed in feeds:
        before = count_driver_calls()
        results.append((session.run(None, feed)[0], count_driver_calls() - before))
    return results


def run_in_threads(model, feeds, session_count):
    """Eight threads share the sessions."""
    sessions = [jobs.create_session(model, jobs.create_options()) for _ in range(session_count)]

    def run_feed(index):
        return sessions[index % session_count].run(None, feeds[index])[0]

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(run_feed, range(len(feeds))))


def run_on_user_stream(model, feeds):
    jobs.create_session(model, jobs.create_options()).run(None, feeds[0])  # sets up the context
    driver, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    session = jobs.create_session(
        model, jobs.create_options(), user_compute_stream=str(stream.value)
    )
    return run_and_count_calls(session, feeds)


def run_with_filled_output(session, feeds, output_template):
    """Each run's output `y` starts as `output_template`, so unwritten elements keep its values."""
    results = []
    for feed in feeds:
        binding, output = session.io_binding(), jobs.copy_to_device(output_template)
        inputs = {name: jobs.copy_to_device(array) for name, array in feed.items()}
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("y", output)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        results.append(output.numpy())
    return results
