"""The driver API: device limits, argument checks, stream capture and the launch log."""

import ctypes
import os
import random
import re
from ctypes import byref, c_int, c_size_t, c_void_p
from unittest import mock

import numpy as np
import pytest

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.support.errors import OnnxoptError
from tests.emulator import driver
from tests.emulator.driver import CudaError

MULTIPROCESSOR_COUNT, CAPABILITY_MAJOR, CAPABILITY_MINOR, SHARED_BYTES_PER_BLOCK = 16, 75, 76, 97
FLOAT16_MAP, INT32_MAP = 6, 3


def make_empty_kernel_ptx(target="sm_75", bounds=""):
    header = f".version 8.0\n.target {target}\n.address_size 64\n"
    return header + f".entry empty() {bounds} {{ ret; }}"


def launch_empty_kernel(max_shared_bytes=None, ptx=None, **options):
    kernel = driver.get_function(ptx or make_empty_kernel_ptx(), "empty")
    driver.call_api(
        "cuFuncSetAttribute", kernel, driver.MAX_DYNAMIC_SHARED_BYTES, max_shared_bytes or 49152
    )
    driver.launch_kernel(kernel, **options)


@pytest.mark.parametrize(
    ("arch", "shared_kib"),
    [("sm_75", 64), ("sm_80", 163), ("sm_86", 99), ("sm_89", 99), ("sm_90", 227)],
)
def test_device_limits_match_architecture(get_gpu_worker, arch, shared_kib):
    worker, limit = get_gpu_worker(arch), shared_kib * 1024
    attributes = CAPABILITY_MAJOR, CAPABILITY_MINOR, SHARED_BYTES_PER_BLOCK
    assert [worker(driver.get_device_attribute, n) for n in attributes] == [
        *map(int, arch[3:]),
        limit,
    ]
    assert worker(emulator.is_active)
    worker(launch_empty_kernel, limit, shared_bytes=limit)
    with pytest.raises(CudaError, match=f"{arch} has {limit} bytes"):
        worker(launch_empty_kernel, limit + 1)


@pytest.mark.parametrize(
    ("arch", "options", "expected_error"),
    [
        ("sm_75", {"ptx": make_empty_kernel_ptx("sm_80")}, "code for sm_80 cannot run on sm_75"),
        ("sm_80", {"ptx": make_empty_kernel_ptx("sm_86")}, "code for sm_86 cannot run on sm_80"),
        ("sm_89", {"ptx": make_empty_kernel_ptx("sm_90a")}, "code for sm_90 cannot run on sm_89"),
        ("sm_80", {"grid": 2, "cluster": 2}, "sm_80 has no clusters"),
        ("sm_86", {"use_pdl": True}, "sm_86 has no programmatic dependent launch"),
        ("sm_90", {"ptx": "\x7fELF"}, "no plain PTX"),
        ("sm_90", {"shared_bytes": 49153}, "exceed the 49152"),
        ("sm_90", {"grid": 0}, "invalid grid size"),
        ("sm_90", {"block": 1025}, "invalid block size"),
        ("sm_90", {"grid": 3, "cluster": 2}, r"grid=\(3, 1, 1\) is not a multiple of cluster"),
        ("sm_90", {"grid": 16, "cluster": 16}, r"does not support cluster=\(16, 1, 1\)"),
        (
            "sm_90",
            {"ptx": make_empty_kernel_ptx(bounds=".maxntid 64"), "block": 96},
            "launch bounds",
        ),
    ],
)
def test_launch_rejects_unsupported_configuration(get_gpu_worker, arch, options, expected_error):
    with pytest.raises(CudaError, match=expected_error):
        get_gpu_worker(arch)(launch_empty_kernel, **options)


def query_occupancy(shared_bytes):
    kernel = driver.get_function(make_empty_kernel_ptx(), "empty")
    driver.call_api("cuFuncSetAttribute", kernel, driver.MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    config = driver.make_launch_config(grid=4, block=256, shared_bytes=shared_bytes, cluster=4)
    blocks = "cuOccupancyMaxActiveBlocksPerMultiprocessor", kernel, 256, c_size_t(shared_bytes)
    clusters = "cuOccupancyMaxActiveClusters", kernel, byref(config)
    return [driver.call_for_output(*query, output_type=c_int).value for query in (blocks, clusters)]


def test_occupancy_follows_shared_memory_and_multiprocessor_count(get_gpu_worker, run_emulated):
    assert run_emulated(query_occupancy, 0) == [8, 16]
    assert run_emulated(query_occupancy, 113 * 1024) == [2, 4]
    assert run_emulated(query_occupancy, 113 * 1024 + 1) == [1, 2]
    h100_worker = get_gpu_worker("sm_90", **{emulator.MULTIPROCESSORS_VARIABLE: "132"})
    assert h100_worker(driver.get_device_attribute, MULTIPROCESSOR_COUNT) == 132


def launch_across_devices(image, foreign_resource):
    """Launch on device 1 with one resource of device 0. Return the growth in live objects."""
    driver.load_driver()
    initial_counts, resources = emulator.living_objects(), []
    for ordinal in 0, 1:
        driver.call_api(
            "cuCtxSetCurrent", driver.call_for_output("cuDevicePrimaryCtxRetain", ordinal)
        )
        module = driver.call_for_output("cuModuleLoadData", image.read_bytes())
        kernel = driver.call_for_output("cuModuleGetFunction", module, b"add_one")
        stream = driver.call_for_output("cuStreamCreate", 0)
        resources.append({"kernel": kernel, "memory": driver.allocate(128), "stream": stream})
    selected = resources[1] | (
        {foreign_resource: resources[0][foreign_resource]} if foreign_resource else {}
    )
    driver.launch_kernel(selected["kernel"], selected["memory"], stream=selected["stream"])
    driver.call_api("cuModuleUnload", module)
    return {name: count - initial_counts[name] for name, count in emulator.living_objects().items()}


def test_launch_rejects_resources_of_another_device(get_gpu_worker, features_fatbin):
    worker = get_gpu_worker("sm_90", **{emulator.DEVICES_VARIABLE: "2"})
    live_counts = worker(launch_across_devices, features_fatbin, None)
    assert (live_counts["modules"], live_counts["streams"]) == (1, 2)
    assert live_counts["allocations"] >= 2
    for foreign_resource in "kernel", "memory", "stream":
        with pytest.raises(CudaError, match=f"{foreign_resource} .*device"):
            worker(launch_across_devices, features_fatbin, foreign_resource)


def test_driver_rejects_unimplemented_calls_and_attributes(run_emulated):
    with pytest.raises(CudaError, match=r"NOT_SUPPORTED.*does not implement cuMemAllocManaged"):
        run_emulated(driver.call_api, "cuMemAllocManaged")
    with pytest.raises(CudaError, match="device attribute 21 is not implemented"):
        run_emulated(driver.get_device_attribute, 21)


def allocate_without_context():
    context = driver.call_for_output("cuCtxPopCurrent_v2")
    try:
        driver.allocate(4)
    finally:
        driver.call_api("cuCtxPushCurrent_v2", context)


def copy_out_of_bounds():
    driver.download(driver.allocate(16), np.zeros(17, np.uint8))


def test_memory_api_checks_context_and_bounds(run_emulated):
    with pytest.raises(CudaError, match="INVALID_CONTEXT"):
        run_emulated(allocate_without_context)
    with pytest.raises(CudaError, match="not inside a device allocation"):
        run_emulated(copy_out_of_bounds)


def encode_test_map(offset=0, **overrides):
    defaults = {"data_type": FLOAT16_MAP, "sizes": [100, 9], "strides": [208], "box": [64, 8]}
    driver.encode_tensor_map(
        c_void_p(driver.allocate(2048).value + offset), **(defaults | overrides)
    )


@pytest.mark.parametrize(
    ("overrides", "expected_error"),
    [
        ({"offset": 8}, "aligned to 16 bytes"),
        ({"sizes": [1] * 6}, "tensorRank=6"),
        ({"sizes": [100, 0]}, r"globalDim\[1\]=0"),
        ({"strides": [200]}, "multiple of 16"),
        ({"box": [64, 257]}, "from 1 to 256"),
        ({"box": [4, 8]}, "inner dimension of 8 bytes is not a multiple of 16"),
        ({"element_strides": [1, 9]}, r"elementStrides\[1\]=9"),
        ({"swizzle": 2}, "exceeds the swizzle span of 64"),
        ({"data_type": INT32_MAP, "nan_fill": True}, "only floating-point"),
    ],
)
def test_tensor_map_encode_rejects_invalid_arguments(run_emulated, overrides, expected_error):
    run_emulated(encode_test_map)
    with pytest.raises(CudaError, match=f"INVALID_VALUE.*{expected_error}"):
        run_emulated(encode_test_map, **overrides)


def begin_capture():
    stream = driver.call_for_output("cuStreamCreate", 0)
    driver.call_api("cuStreamBeginCapture_v2", stream, 0)
    return stream


def end_capture(stream):
    graph = c_void_p()
    driver.call_api("cuStreamEndCapture", stream, byref(graph))
    return driver.call_for_output("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))


def capture_and_replay(image, log):
    kernel, x = driver.get_function(image, "add_one"), driver.upload(zeros := np.zeros(32, "f4"))
    with mock.patch.dict(os.environ, {emulator.LOG_VARIABLE: str(log)}):
        driver.launch_kernel(kernel, x)
        stream = begin_capture()
        driver.launch_kernel(kernel, x, stream=stream, use_pdl=True)
        graph = end_capture(stream)
        after_capture = driver.download(x, zeros)
        for _ in range(2):
            driver.call_api("cuGraphLaunch", graph, stream)
    return after_capture[0], driver.download(x, zeros)[0]


def test_stream_capture_defers_launch_until_replay(run_emulated, features_fatbin, tmp_path):
    assert emulator.read_launches(log := tmp_path / "log") == []
    assert run_emulated(capture_and_replay, features_fatbin, log) == (1, 3)
    shape = "add_one", (1, 1, 1), (32, 1, 1), (1, 1, 1), 0
    direct, replayed = emulator.Launch(*shape, False, False), emulator.Launch(*shape, True, True)
    assert emulator.read_launches(log) == [direct, replayed, replayed]


ILLEGAL_IN_CAPTURE = {
    "allocation": lambda stream, x: driver.allocate(4),
    "free": lambda stream, x: driver.call_api("cuMemFree_v2", x),
    "stream synchronization": lambda stream, x: driver.call_api("cuStreamSynchronize", stream),
    "device synchronization": lambda stream, x: driver.call_api("cuCtxSynchronize"),
    "synchronous copy": lambda stream, x: driver.download(x, np.float32(0)),
    "default stream": lambda stream, x: launch_empty_kernel(),
}


def collect_capture_errors(name):
    x, errors = driver.allocate(4), []
    stream = begin_capture()
    for operation in (lambda: ILLEGAL_IN_CAPTURE[name](stream, x), lambda: end_capture(stream)):
        with pytest.raises(CudaError) as error_info:
            operation()
        errors.append(str(error_info.value))
    return errors


@pytest.mark.parametrize("name", ILLEGAL_IN_CAPTURE)
def test_stream_capture_is_invalidated_by_illegal_call(run_emulated, name):
    call_error, end_capture_error = run_emulated(collect_capture_errors, name)
    assert "not allowed during stream capture" in call_error
    assert "STREAM_CAPTURE_INVALIDATED" in end_capture_error


def load_mutated_ptx(image):
    """Return the number of rejected mutations. A crash would kill the worker process."""
    ptx, rng = re.search(rb"\.version \d[^\0]*", image.read_bytes())[0], random.Random(0)
    rejected_count = 0
    for _ in range(300):
        offset, source_offset = rng.randrange(len(ptx)), rng.randrange(len(ptx))
        mutated = (
            ptx[:offset]
            + ptx[source_offset : source_offset + rng.randrange(9)]
            + ptx[offset + rng.choice([1, 9, 10**9]) :]
        )
        try:
            driver.call_api("cuModuleUnload", driver.call_for_output("cuModuleLoadData", mutated))
        except CudaError:
            rejected_count += 1
    return rejected_count


def test_module_load_does_not_crash_on_malformed_ptx(run_emulated, features_fatbin):
    assert run_emulated(load_mutated_ptx, features_fatbin) > 200


def add_one_with_pycuda(image):
    import pycuda.driver as cuda

    cuda.init()
    context = cuda.Device(0).make_context()
    x = np.arange(32, dtype=np.float32)
    kernel = cuda.module_from_buffer(image.read_bytes()).get_function("add_one")
    kernel(cuda.InOut(x), block=(32, 1, 1))
    del kernel
    context.pop()
    return cuda.Device(0).name(), x.tolist()


def test_driver_runs_kernels_from_pycuda(run_emulated, features_fatbin):
    assert run_emulated(add_one_with_pycuda, features_fatbin) == (
        "Emulated sm_90",
        list(range(1, 33)),
    )


def test_environment_rejects_unknown_architecture():
    with pytest.raises(OnnxoptError, match=r"'sm_70'.\nUse one of sm_75"):
        emulator.environment("sm_70")
