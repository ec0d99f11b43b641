"""Selects the device that a command runs on."""

import warnings
from dataclasses import dataclass
from typing import Literal

from onnxopt.custom_ops.cuda.device import Gpu, explain_unavailable_gpu, get_gpu, list_gpus
from onnxopt.custom_ops.cuda.jit.compiler import MIN_COMPUTE_CAPABILITY, parse_arch
from onnxopt.custom_ops.support.errors import OnnxoptError

DeviceName = Literal["auto", "cpu", "cuda"]

MIN_DRIVER_VERSION = (13, 0)


class UnusedGpuWarning(UserWarning):
    """`device="auto"` selected the CPU although an NVIDIA GPU is present."""


@dataclass(frozen=True)
class Device:
    gpu: Gpu | None = None

    @property
    def kind(self) -> Literal["CPU", "GPU", "emulator"]:
        if self.gpu is None:
            return "CPU"
        return "emulator" if self.gpu.is_emulated else "GPU"

    @property
    def name(self) -> DeviceName:
        return "cuda" if self.gpu else "cpu"

    def __str__(self) -> str:
        if self.gpu is None:
            return "the CPU"
        if self.gpu.is_emulated:
            return f"the emulator ({self.gpu.arch})"
        return f"the GPU ({self.gpu.name}, {self.gpu.arch})"


def select_device(name: str = "auto", index: int = 0) -> Device:
    """`auto` selects GPU `index` if it is usable. If one is present but unusable, it warns why."""
    if name not in ("auto", "cpu", "cuda"):
        raise OnnxoptError(f"There is no device {name!r}. Choose auto, cpu or cuda.")
    if name == "cpu":
        return Device()
    gpu = get_gpu(index)
    reason = _explain_unsupported(gpu) if gpu else explain_unavailable_gpu(index)
    if gpu and not reason:
        return Device(gpu)
    if name == "cuda":
        if gpu:
            require_supported(gpu)
        raise OnnxoptError(
            f"No CUDA device was found. {reason or 'This machine has no NVIDIA GPU.'}\n"
            "Use --device cpu, or run under `onnxopt emulate --`."
        )
    if reason:
        warnings.warn(
            f"Using the CPU although an NVIDIA GPU is present. {reason} "
            "Use --device cpu to silence this warning.",
            UnusedGpuWarning,
            stacklevel=1,  # one location, so that Python shows it once for each process
        )
    return Device()


def list_supported_gpus() -> list[Gpu]:
    return [gpu for gpu in list_gpus() if not _explain_unsupported(gpu)]


def require_supported(gpu: Gpu) -> None:
    if reason := _explain_unsupported(gpu):
        raise OnnxoptError(f"{reason}\nUse --device cpu.")


def _explain_unsupported(gpu: Gpu) -> str | None:
    if int(gpu.arch.removeprefix("sm_")) < MIN_COMPUTE_CAPABILITY:
        return (
            f"{gpu.name} is {gpu.arch}, and the kernels need sm_{MIN_COMPUTE_CAPABILITY} or later."
        )
    if gpu.driver_version < MIN_DRIVER_VERSION:
        return (
            "The driver of {} stops at CUDA {}.{}.\n".format(gpu.name, *gpu.driver_version)
            + "Install NVIDIA driver 580 or later."
        )
    return None


def get_kernel_arch(device: Device, arch: str | None) -> str | None:
    """The architecture to compile for: the one asked for, else the device's, else none."""
    if arch:
        parse_arch(arch)
    return arch or (device.gpu.arch if device.gpu else None)
