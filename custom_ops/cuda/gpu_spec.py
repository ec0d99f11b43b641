"""The hardware parameters of each architecture's most common GPU."""

from dataclasses import dataclass, replace

from ..schema import Format
from .device import Gpu, list_gpus
from .jit.compiler import parse_arch

TURING_FMA_RATE = 64  # float32 multiply-adds per SM and cycle


@dataclass(frozen=True)
class GpuSpec:
    """Rates and bandwidths are approximate, and per clock cycle."""

    compute_capability: int  # 90 for sm_90
    sm_count: int
    shared_memory_bytes: int  # per SM
    mma_rate: int  # 16-bit multiply-adds per SM, with mma.sync
    l2_bandwidth: int  # bytes, for the whole GPU
    memory_bandwidth: int
    peak_flops: int | None  # dense float16 per SM, accumulating in float32, from the data sheet
    plan_subdirectory: str = ""  # "" for the architecture's default, whose plans serve any GPU

    @property
    def is_turing(self) -> bool:
        """Without cp.async, and without tensor cores for float32 and bfloat16."""
        return self.compute_capability < 80

    @property
    def has_wgmma(self) -> bool:
        return self.compute_capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.compute_capability >= 89

    @property
    def has_pdl(self) -> bool:
        return self.compute_capability >= 90

    def supports_format(self, format: Format) -> bool:
        """If not, a weight in that format is dequantized at load."""
        return format is not Format.INT16 and (format is not Format.FP8 or self.has_fp8)

    def get_shared_budget(self, blocks_per_sm: int = 1) -> int:
        """The bytes of shared memory for each block, after the driver's."""
        return self.shared_memory_bytes // blocks_per_sm - self._get_reserved_shared_bytes()

    def count_fitting_blocks(self, shared_bytes: int) -> int:
        """How many blocks with that much shared memory an SM holds."""
        return self.shared_memory_bytes // (shared_bytes + self._get_reserved_shared_bytes())

    def _get_reserved_shared_bytes(self) -> int:
        return 0 if self.is_turing else 1024

    def with_sm_count(self, sm_count: int) -> "GpuSpec":
        """launcher/plan.cpp derives the same subdirectory from the session's device."""
        if sm_count == self.sm_count:
            return self
        return replace(self, sm_count=sm_count, plan_subdirectory=f"{sm_count}_sms")

    def get_usable_sm_count(self, cluster_size: int) -> int:
        """A cluster lies within one GPC, so large clusters leave some SMs unused."""
        return self.sm_count if cluster_size < 4 else max(1, self.sm_count * 10 // 11)


_GPU_SPECS = {
    spec.compute_capability: spec
    for spec in (
        GpuSpec(75, 40, 64 * 1024, 512, 800, 200, 1024),  # T4
        GpuSpec(80, 108, 164 * 1024, 1024, 3500, 1200, 2048),  # A100
        GpuSpec(86, 72, 100 * 1024, 512, 1400, 350, 1024),  # A10
        GpuSpec(89, 128, 100 * 1024, 256, 2000, 400, 1024),  # RTX 4090
        GpuSpec(90, 132, 228 * 1024, 1280, 5500, 1700, 4096),  # H100 SXM
        GpuSpec(100, 148, 228 * 1024, 1024, 7000, 3800, 8192),  # B200
        GpuSpec(120, 170, 100 * 1024, 256, 3000, 700, None),  # RTX 5090
    )
}


def get_default_gpu_spec(arch: str) -> GpuSpec:
    """The nearest known spec, whatever GPUs this machine has."""
    compute_capability = parse_arch(arch)
    if compute_capability in _GPU_SPECS:
        return _GPU_SPECS[compute_capability]
    nearest = _GPU_SPECS[max(known for known in _GPU_SPECS if known <= compute_capability)]
    return replace(nearest, compute_capability=compute_capability, peak_flops=None)


def get_device_gpu_spec(gpu: Gpu) -> GpuSpec:
    """The emulator runs the default spec's plans, since it exists to check those."""
    spec = get_default_gpu_spec(gpu.arch)
    return spec if gpu.is_emulated else spec.with_sm_count(gpu.sm_count)


def get_gpu_spec(arch: str) -> GpuSpec:
    """The spec of this machine's first GPU of `arch`, or else the default one."""
    gpu = next((gpu for gpu in list_gpus() if gpu.arch == arch), None)
    return get_device_gpu_spec(gpu) if gpu else get_default_gpu_spec(arch)
