"""A thin client of libcuda.so.1, for the child processes that have an emulated GPU."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from measurements.driver import LaunchAttribute, LaunchConfig

MAX_DYNAMIC_SHARED_BYTES = 8
COOPERATIVE, CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION = 2, 4, 6


class CudaError(Exception):
    pass


@functools.cache
def load_driver():
    driver, context = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL), c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    assert driver.cuCtxPushCurrent_v2(context) == 0
    return driver


def check_status(status):
    if status:
        name, text = c_char_p(), c_char_p()
        load_driver().cuGetErrorName(status, byref(name))
        load_driver().cuGetErrorString(status, byref(text))
        raise CudaError(f"{name.value.decode()}: {text.value.decode()}")


def call_api(name, *arguments):
    check_status(getattr(load_driver(), name)(*arguments))


def call_for_output(name, *arguments, output_type=c_void_p):
    """Call a function whose first parameter receives the result."""
    result = output_type()
    call_api(name, byref(result), *arguments)
    return result


def get_device_attribute(attribute):
    return call_for_output("cuDeviceGetAttribute", attribute, 0, output_type=c_int).value


def allocate(size):
    return call_for_output("cuMemAlloc_v2", c_size_t(size))


def upload(array):
    pointer = allocate(array.nbytes)
    call_api("cuMemcpyHtoD_v2", pointer, array.tobytes(), c_size_t(array.nbytes))
    return pointer


def download(pointer, template):
    array = np.empty(template.shape, template.dtype)
    call_api("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), pointer, c_size_t(array.nbytes))
    return array


@functools.cache
def _load_module(image):
    return call_for_output(
        "cuModuleLoadData", image.encode() if isinstance(image, str) else image.read_bytes()
    )


def get_function(image, name):
    """`image` is PTX text or the path of a fatbin."""
    return call_for_output("cuModuleGetFunction", _load_module(image), name.encode())


def make_launch_config(
    grid=1, block=32, shared_bytes=0, cluster=None, use_pdl=False, stream=None, cooperative=False
):
    attributes = [(CLUSTER_DIMENSION, (cluster, 1, 1))] if cluster else []
    attributes += [(PROGRAMMATIC_SERIALIZATION, (1,))] if use_pdl else []
    attributes += [(COOPERATIVE, (1,))] if cooperative else []
    array = (LaunchAttribute * len(attributes))(*attributes)
    return LaunchConfig((grid, 1, 1), (block, 1, 1), shared_bytes, stream, array, len(attributes))


def launch_kernel(kernel, *arguments, **options):
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    call_api("cuLaunchKernelEx", byref(make_launch_config(**options)), kernel, pointers, None)


def run_kernel(image, name, *arrays, **options):
    """Launch a kernel whose parameters point to copies of the arrays, and return the copies."""
    pointers = [upload(array) for array in arrays]
    launch_kernel(get_function(image, name), *pointers, **options)
    return [download(pointer, array) for pointer, array in zip(pointers, arrays, strict=True)]


def encode_tensor_map(
    pointer, data_type, sizes, strides, box, element_strides=None, swizzle=0, nan_fill=False
):
    """Every list starts with the innermost axis, which has no stride."""
    buffer, rank = ctypes.create_string_buffer(256), len(sizes)
    result = (ctypes.c_char * 128).from_buffer(buffer, -ctypes.addressof(buffer) % 128)
    arrays = [(c_uint64 * 8)(*sizes), (c_uint64 * 8)(*strides), (c_uint * 8)(*box)]
    arrays.append((c_uint * 8)(*(element_strides or [1] * rank)))
    call_api(
        "cuTensorMapEncodeTiled", result, data_type, rank, pointer, *arrays, 0, swizzle, 0, nan_fill
    )
    return result
