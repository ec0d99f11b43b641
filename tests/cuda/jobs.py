"""Functions that run in the child process that has the GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime

from onnxopt.custom_ops.support.library_loader import get_library_path


class SessionCreationFailed(Exception):
    pass


class RunFailed(Exception):
    pass


def open_session(model, environment, library=None, **provider_options):
    for name, value in environment.items():
        os.environ[name] = str(value)
    return create_session(model, create_options(library=library), **provider_options)


def create_options(config_entries=None, library=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(library or get_library_path()))
    options.add_session_config_entry("session.layer_assignment_settings", "cpu(host)")
    for key, value in (config_entries or {}).items():
        options.add_session_config_entry(key, value)
    return options


def create_session(model, options, **provider_options):
    session = onnxruntime.InferenceSession(
        model, options, [("CUDAExecutionProvider", provider_options)], enable_fallback=False
    )
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


def run_each(session, feeds):
    return [session.run(None, feed)[0] for feed in feeds]


def run_for_all_outputs(session, feeds):
    return [session.run(None, feed) for feed in feeds]


def run_concurrently(session, feeds):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda feed: session.run(None, feed)[0], feeds))


def copy_to_device(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def run_with_io_binding(session, feeds, output_template):
    """Keeps every tensor at a fixed address, as a CUDA graph requires."""
    binding = session.io_binding()
    inputs = {name: copy_to_device(array) for name, array in feeds[0].items()}
    output = copy_to_device(np.zeros_like(output_template))
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
    results = []
    for feed in feeds:
        for name, array in feed.items():
            inputs[name].update_inplace(array)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        results.append(output.numpy())
    return results


def run_in_place(session, feeds):
    """Keeps the first feed's past on the device, as the past and the present of every run."""
    caches = {name: copy_to_device(a) for name, a in feeds[0].items() if name.startswith("past")}
    results = []
    for feed in feeds:
        binding = session.io_binding()
        binding.bind_output("y")
        for name, array in feed.items():
            binding.bind_ortvalue_input(name, caches.get(name) or copy_to_device(array))
        for name, cache in caches.items():
            binding.bind_ortvalue_output(name.replace("past", "present"), cache)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        results.append(binding.copy_outputs_to_cpu())
    return results


def run_each_in_place(session, feeds):
    return [run_in_place(session, [feed])[0] for feed in feeds]


def run_with_guard_bands(session, feed, output_template, guard_size):
    return run_all_with_guard_bands(session, feed, {"y": output_template}, guard_size)[0]


def run_all_with_guard_bands(session, feed, output_templates, guard_size):
    """Binds each tensor between guard bands of `guard_size` 7s. Returns the outputs' buffers.

    A template that is the name of an input binds the output to that input's memory.
    """
    binding, buffers = session.io_binding(), {}
    for name, source in (feed | output_templates).items():
        if isinstance(source, str):
            array, buffers[name] = feed[source], buffers[source]
        else:
            array = source if name in feed else np.full_like(source, np.nan)
            buffers[name] = copy_to_device(np.pad(array.ravel(), guard_size, constant_values=7))
        address = buffers[name].data_ptr() + guard_size * array.itemsize
        bind = binding.bind_input if name in feed else binding.bind_output
        bind(name, "cuda", 0, array.dtype.type, array.shape, address)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    return [buffers[name].numpy() for name in output_templates]


def run_for_last_rows(session, feed, count):
    return session.run(None, feed)[0][-count:].copy()


def call_with_cache(directory, function, arguments):
    os.environ["ONNXOPT_CACHE_DIR"] = str(directory)
    return function(*arguments)


def run_job(job, model, environment, options, arguments):
    """Converts onnxruntime's exceptions, which cannot be pickled."""
    error_type = SessionCreationFailed
    try:
        session = open_session(model, environment, **options)
        error_type = RunFailed
        return job(session, *arguments)
    except Exception as error:
        raise error_type(str(error)) from None
