"""Plans Conv: an implicit GEMM, which is Linear's with another loader, or a depthwise kernel.

docs/internals/cuda-conv.md describes the algorithms.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ....schema import INT8_BLOCK, Conv, Format, ImageLayout, Linear, Shapes
from ...gpu_spec import GpuSpec
from ..constants import BLOCK_K_BYTES, VECTOR_BYTES, ConvAlgorithm
from ..cost_model import select_variants
from ..gemm_variants import (
    BYTE_OPERAND_TYPES,
    INT8_VARIANTS,
    MMA_VARIANTS,
    VARIANTS_3XTF32,
    WGMMA_VARIANTS,
    GemmVariant,
    MmaVariant,
    WgmmaVariant,
    can_run,
    ceil_div,
    get_operand_type_name,
    round_up,
)
from ..launch_plan import (
    UNTUNED,
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    apply_tuned_choices,
)
from . import depthwise, pointwise, quantize
from .gemm import (
    DEFAULT_PREFETCH_SIZES,
    SCALED_LOADER_HEADER,
    generate_problem,
    get_gemm_vector_size,
    make_gemm_kernel,
    require_supported_size,
)
from .nhwc import (
    generate_window,
    get_2d_window,
    make_row_kernel,
)

_MAX_VARIANTS = 5  # a network has many more distinct convolutions than a transformer has GEMMs
_MAX_3XTF32_VARIANTS = 2
_MAX_PATCH_CHANNELS = 4
_BAND_WIDTHS = (256, 128, 64, 32)

_SMALL_N_VARIANT = MmaVariant(128, 32, 128, 32, 32, blocks_per_sm=3)
# Their loads pass through registers, so other resident blocks must hide the latency.
_PATCH_VARIANTS = (_SMALL_N_VARIANT, MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=3))
_PATCH_VARIANT_3XTF32 = MmaVariant(64, 64, 128, 32, 32, blocks_per_sm=2, is_3xtf32=True)


class _PaddedGemm(Linear):
    def _validate_affine_attributes(self) -> None:
        """Its K may exceed AFFINE8's limit, but only by zeros. The Conv has been validated."""


@dataclass(frozen=True)
class Lowering:
    """A convolution as a GEMM, with a row for each output pixel."""

    algorithm: ConvAlgorithm
    gemm: Linear
    extents: str
    variants: Sequence[GemmVariant]  # including the 3xTF32 ones
    helper_kernels: tuple[Kernel, ...] = ()
    settings: Mapping[str, int] = field(default_factory=dict)

    def list_variants(self, gpu: GpuSpec, is_3xtf32: bool) -> list[GemmVariant]:
        return [v for v in self.variants if v.is_3xtf32 == is_3xtf32 and can_run(v, self.gemm, gpu)]


def make_plan(spec: Conv, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    if depthwise.is_depthwise(spec):
        return depthwise.make_plan(spec, gpu, tuned)
    lowering = lower_conv(spec, gpu)

    def select(max_count: int, is_3xtf32: bool) -> dict[int, GemmVariant]:
        supported = lowering.list_variants(gpu, is_3xtf32)
        return select_variants(lowering.gemm, gpu, supported, max_count) if supported else {}

    variants = apply_tuned_choices(
        select(_MAX_VARIANTS, is_3xtf32=False), lowering.list_variants(gpu, False), tuned
    )
    return assemble_plan(spec, gpu, variants, select(_MAX_3XTF32_VARIANTS, is_3xtf32=True))


def list_candidates(spec: Conv, gpu: GpuSpec) -> Sequence[GemmVariant | depthwise.DepthwiseConfig]:
    if depthwise.is_depthwise(spec):
        return depthwise.list_candidates(spec)
    return lower_conv(spec, gpu).list_variants(gpu, is_3xtf32=False)


def get_route_size(spec: Conv, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0][:-1])


def assemble_plan(
    spec: Conv,
    gpu: GpuSpec,
    variants: Mapping[int, GemmVariant],
    variants_3xtf32: Mapping[int, GemmVariant],
) -> LaunchPlan:
    """Both mappings are keyed by the first output pixel count that selects a variant."""
    lowering = lower_conv(spec, gpu)
    vector_size = get_gemm_vector_size(lowering.gemm)

    def make_route(size: int, variant: GemmVariant) -> Route:
        loader = {
            ConvAlgorithm.IMPLICIT_GEMM: "Im2colTmaLoader"
            if isinstance(variant, WgmmaVariant)
            else "Im2colLoader",
            ConvAlgorithm.PATCHES: "PatchLoader",
        }.get(lowering.algorithm)
        kernel = make_gemm_kernel("conv", lowering.gemm, variant, gpu, "ConvArguments", loader)
        return Route(size, kernel)

    format = lowering.gemm.format
    is_implicit_gemm = lowering.algorithm is ConvAlgorithm.IMPLICIT_GEMM
    return LaunchPlan(
        spec.signature,
        gpu,
        (
            *(
                ("conv/im2col_tma_loader.cuh", "conv/grouped.cuh")
                if is_implicit_gemm
                else ("conv/patch_loader.cuh",)
            ),
            pointwise.HEADER,
            *filter(None, [quantize.HEADERS.get(format)]),
            *[SCALED_LOADER_HEADER] * (format is Format.INT8),
            *(v.header for v in (*variants.values(), *variants_3xtf32.values())),
        ),
        generate_problem(lowering.gemm, lowering.extents, vector_size),
        tuple(make_route(size, variant) for size, variant in variants.items()),
        tuple(make_route(size, variant) for size, variant in variants_3xtf32.items()),
        {"weight_run": vector_size, "method": lowering.algorithm, **lowering.settings},
        size_unit="pixels",
        helper_kernels=lowering.helper_kernels,
        prefetch_sizes=DEFAULT_PREFETCH_SIZES,
    )


def lower_conv(spec: Conv, gpu: GpuSpec) -> Lowering:
    if spec.format is Format.AFFINE8:  # whose input must be rounded whatever the geometry
        return _lower_by_taps(spec, gpu, Format.AFFINE8)
    if spec.in_channels <= _MAX_PATCH_CHANNELS and spec.groups == 1:
        return _lower_by_patches(spec, gpu)
    # Each tap is padded to whole blocks, so fewer channels would take more bytes than float16.
    if spec.format is Format.INT8 and spec.groups == 1 and spec.in_channels >= INT8_BLOCK // 2:
        return _lower_by_taps(spec, gpu, Format.INT8)
    if spec.format is Format.FP8 and gpu.has_fp8:
        fp8_lowering = _lower_by_taps(spec, gpu, Format.FP8)
        # On Hopper, only wgmma multiplies e4m3 faster than wider types.
        if not gpu.has_wgmma or isinstance(fp8_lowering.variants[0], WgmmaVariant):
            return fp8_lowering
    return _lower_by_taps(spec, gpu, Format.FLOAT)


def _make_gemm(spec: Conv, gemm_k: int, format: Format = Format.FLOAT) -> Linear:
    require_supported_size(spec, gemm_k)
    element_type = spec.weight_type
    return _PaddedGemm(
        gemm_k,
        spec.out_channels,
        element_type,
        element_type,
        spec.output_type,
        epilogue=spec.epilogue,
        format=format,
        zero_point_type=spec.zero_point_type,
    )


def _lower_by_patches(spec: Conv, gpu: GpuSpec) -> Lowering:
    height, width = get_2d_window(spec.window)
    vector_elements = VECTOR_BYTES // spec.weight_type.size
    gemm = _make_gemm(spec, spec.in_channels * height.size * round_up(width.size, vector_elements))
    patch = (
        f"Patch<{spec.weight_type.name}, {spec.input_type.name}, {generate_window(spec.window)}, "
        f"{spec.in_channels:d}, {spec.input_layout is ImageLayout.CHANNELS_FIRST:d}>"
    )
    extents = f"PatchExtents<{spec.weight_type.name}, {patch}, {spec.out_channels:d}>"
    windows_overlap = any(axis.stride < axis.size for axis in spec.window)
    if windows_overlap or spec.out_channels <= 128:
        return Lowering(
            ConvAlgorithm.PATCHES, gemm, extents, (*_PATCH_VARIANTS, _PATCH_VARIANT_3XTF32)
        )
    statement = "unfold<Problem::Patch>(arguments)"
    im2col = make_row_kernel(
        "unfold", "SpatialArguments", statement, gemm.in_features, vector_elements
    )
    family = WGMMA_VARIANTS if gpu.has_wgmma else MMA_VARIANTS
    return Lowering(
        ConvAlgorithm.EXPLICIT_IM2COL, gemm, extents, (*family, *VARIANTS_3XTF32), (im2col,)
    )


def _lower_by_taps(spec: Conv, gpu: GpuSpec, format: Format) -> Lowering:
    element_size = 1 if format in BYTE_OPERAND_TYPES else spec.weight_type.size
    vector_elements, block_k = VECTOR_BYTES // element_size, BLOCK_K_BYTES // element_size
    uses_tma = gpu.has_wgmma and _supports_tma_im2col(spec) and format is not Format.INT8
    band = spec.out_channels
    if spec.groups > 1:
        # A narrow band multiplies fewer zeros, and a wide one loads less per multiply-add.
        alignment = block_k if uses_tma else vector_elements
        band = min(
            _BAND_WIDTHS,
            key=lambda b: (
                round_up(_get_band_channel_count(spec, b, vector_elements), alignment)
                * (1 + 128 / b)
            ),
        )
    band_channels = _get_band_channel_count(spec, band, vector_elements)
    # TMA pads each tap to whole K blocks. If that doubles the work, mma.sync is faster.
    uses_tma = uses_tma and 2 * band_channels > block_k
    tap_alignment = INT8_BLOCK if format is Format.INT8 else vector_elements
    tap_features = round_up(band_channels, block_k if uses_tma else tap_alignment)

    family = WGMMA_VARIANTS if uses_tma else (*MMA_VARIANTS, *INT8_VARIANTS, _SMALL_N_VARIANT)
    arguments = spec.in_channels, spec.out_channels, spec.groups, band, band_channels, tap_features
    gemm = _make_gemm(spec, math.prod(a.size for a in spec.window) * tap_features, format)
    extents = (
        f"ConvExtents<{get_operand_type_name(gemm)}, {generate_window(spec.window)}, "
        f"{', '.join(f'{number:d}' for number in arguments)}>"
    )
    if spec.groups > 1 and format is not Format.FP8:  # whose groups share a scale in any case
        inputs, outputs = spec.in_channels // spec.groups, spec.out_channels // spec.groups
        extents = f"GroupedExtents<{extents}, {inputs:d}, {outputs:d}>"
    return Lowering(
        ConvAlgorithm.IMPLICIT_GEMM,
        gemm,
        extents,
        [v for v in (*family, *VARIANTS_3XTF32) if spec.groups == 1 or band % v.block_n == 0],
        _make_input_kernels(spec, format),
        {"band": band, "tap_features": tap_features},
    )


def _make_input_kernels(spec: Conv, format: Format) -> tuple[Kernel, ...]:
    channels, source, layout = spec.in_channels, spec.input_type, spec.input_layout
    if format is Format.FLOAT:
        return pointwise.make_conversion_kernels(channels, source, spec.weight_type, layout)
    transpose = pointwise.make_conversion_kernels(channels, source, source, layout, pads=False)
    return (*transpose, *quantize.make_kernels(spec, source))


def _supports_tma_im2col(spec: Conv) -> bool:
    """A tensor map has 8 bits for each pad and filter offset, and 3 for each stride."""
    return all(
        axis.stride <= 8 and max(axis.dilated_size - 1, axis.pad_before, axis.pad_after) <= 127
        for axis in spec.window
    )


def _get_band_channel_count(spec: Conv, band: int, alignment: int) -> int:
    """The maximum number of input channels that a band reads, from its aligned first one."""
    inputs, outputs = spec.in_channels // spec.groups, spec.out_channels // spec.groups
    period = math.lcm(band, outputs * alignment)
    return max(
        ceil_div(min(first + band, spec.out_channels), outputs) * inputs
        - first // outputs * inputs // alignment * alignment
        for first in range(0, min(period, spec.out_channels), band)
    )
