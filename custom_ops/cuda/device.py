"""Ask the CUDA driver, real or emulated, about the GPU."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Values of CUdevice_attribute.
_CLOCK_RATE_KHZ = 13
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76

# Values of CUresult.
CUDA_ERROR_STUB_LIBRARY = 34
_CUDA_ERROR_NO_DEVICE = 100

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # such as "sm_90"
    sm_count: int
    clock_mhz: float  # the maximum boost clock
    driver_version: tuple[int, int]  # the newest CUDA release that the driver runs

    @property
    def is_emulated(self) -> bool:
        return "emulat" in self.name.lower()


class _DriverCallFailed(Exception):
    def __init__(self, function: str, status: int) -> None:
        super().__init__(function, status)
        self.function, self.status = function, status


def load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def get_gpu(index: int = 0) -> Gpu | None:
    """The GPU with this `device_id`; None if there is no driver or no usable GPU."""
    driver = load_driver()
    try:
        return _query_gpu(driver, index) if driver else None
    except _DriverCallFailed:
        return None


def list_gpus() -> list[Gpu]:
    """The GPUs that this process can use, by `device_id`."""
    return [gpu for index in range(count_gpus()) if (gpu := get_gpu(index))]


def count_gpus() -> int:
    driver, count = load_driver(), ctypes.c_int()
    if not driver or driver["cuInit"](0) or driver["cuDeviceGetCount"](ctypes.byref(count)):
        return 0
    return count.value


def explain_unavailable_gpu(index: int = 0) -> str | None:
    """Why `get_gpu(index)` is None although an NVIDIA GPU is present; otherwise None."""
    if not (driver := load_driver()):
        reason = (
            "The NVIDIA driver's libcuda.so.1 does not load. Install driver 580 or later, "
            "or give the container access to the GPU."
        )
        return reason if _has_nvidia_pci_device() else None
    try:
        _query_gpu(driver, index)
    except _DriverCallFailed as error:
        has_no_device = error.status in (_CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY)
        if has_no_device and not _has_nvidia_pci_device():
            return None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return (
            f"{error.function} returned {_get_error_name(driver, error.status)} "
            f"for device_id={index}"
            + ("." if visible is None else f", with CUDA_VISIBLE_DEVICES={visible!r}.")
        )
    return None


def _has_nvidia_pci_device() -> bool:
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, device_class = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.strip() == _NVIDIA_VENDOR_ID and device_class.startswith(
                _DISPLAY_CONTROLLER_CLASS
            ):
                return True
    return False


def _get_error_name(driver: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode(errors="replace") if name.value else f"CUDA error {status}"


def _query_gpu(driver: ctypes.CDLL, index: int) -> Gpu:
    def call_driver(function: str, *arguments: object) -> None:
        if status := driver[function](*arguments):
            raise _DriverCallFailed(function, status)

    def query_integer(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call_driver(function, ctypes.byref(result), *arguments)
        return result.value

    def query_attribute(attribute: int) -> int:
        return query_integer("cuDeviceGetAttribute", attribute, device)

    call_driver("cuInit", 0)
    device = query_integer("cuDeviceGet", index)
    name = ctypes.create_string_buffer(256)
    call_driver("cuDeviceGetName", name, len(name), device)
    version = query_integer("cuDriverGetVersion")
    return Gpu(
        name=name.value.decode(errors="replace"),
        arch=f"sm_{query_attribute(_COMPUTE_CAPABILITY_MAJOR)}{query_attribute(_COMPUTE_CAPABILITY_MINOR)}",
        sm_count=query_attribute(_MULTIPROCESSOR_COUNT),
        clock_mhz=query_attribute(_CLOCK_RATE_KHZ) / 1000,
        driver_version=(version // 1000, version % 1000 // 10),
    )
