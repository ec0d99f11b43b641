"""Plans Linear: a few GEMM variants, selected by row count."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ....schema import Format, InputNorm, Linear, Shapes, ZeroPointType
from ....support.cache import VARIANT_VARIABLE
from ....support.errors import OnnxoptError
from ...gpu_spec import GpuSpec
from ..constants import LAUNCH_ROW_ALIGNMENT
from ..cost_model import select_gemv_variant, select_variants
from ..gemm_variants import (
    BYTE_OPERAND_TYPES,
    GEMV_VARIANTS,
    VARIANTS,
    VARIANTS_3XTF32,
    GemmVariant,
    GemvVariant,
    LinearVariant,
    can_run,
    ceil_div,
    count_staged_rows,
    get_gemm_n,
    get_operand_type_name,
    get_variant_family,
)
from ..launch_plan import (
    ALL_SIZES,
    UNTUNED,
    Kernel,
    LaunchPlan,
    Route,
    TunedChoices,
    apply_tuned_choices,
)
from . import norm, pointwise, quantize
from .gemm import (
    DEFAULT_PREFETCH_SIZES,
    SCALED_LOADER_HEADER,
    generate_problem,
    get_gemm_vector_size,
    make_gemm_kernel,
    require_supported_size,
)
from .gemv import make_gemv_kernel

RoutedVariants = Mapping[int, LinearVariant]  # by the first row count that selects each

_MAX_VARIANTS = 7
_MAX_3XTF32_VARIANTS = 3
_INDEX_LIMIT = 2**30  # on a launch's rows and blocks, with headroom for 32-bit index arithmetic


def make_plan(spec: Linear, gpu: GpuSpec, tuned: TunedChoices = UNTUNED) -> LaunchPlan:
    # It runs at every row count, but must not replace the candidate that tuning asks for.
    forced_name = None if ALL_SIZES in tuned else os.environ.get(VARIANT_VARIABLE)
    require_supported_size(spec, get_gemm_n(spec))
    gemm = lower_linear(spec, gpu)
    forced = _get_forced_variant(forced_name, gemm, gpu) if forced_name else None

    candidates = list_candidates(spec, gpu)
    gemv_variants = [variant for variant in candidates if isinstance(variant, GemvVariant)]

    def select(supported: list[GemmVariant], max_count: int, is_3xtf32: bool) -> RoutedVariants:
        if forced and forced.is_3xtf32 == is_3xtf32:
            return {1: forced}
        if not supported:
            return {}
        tiled = select_variants(gemm, gpu, supported, max_count)
        modelled = _route_few_rows(gemm, gpu, gemv_variants, tiled)
        return modelled if is_3xtf32 else apply_tuned_choices(modelled, candidates, tuned)

    tiled_variants = [variant for variant in candidates if not isinstance(variant, GemvVariant)]
    variants = select(tiled_variants, _MAX_VARIANTS, is_3xtf32=False)
    candidates_3xtf32: list[GemmVariant] = [v for v in VARIANTS_3XTF32 if can_run(v, gemm, gpu)]
    return assemble_plan(
        spec, gpu, variants, select(candidates_3xtf32, _MAX_3XTF32_VARIANTS, is_3xtf32=True)
    )


def list_candidates(spec: Linear, gpu: GpuSpec) -> list[LinearVariant]:
    gemm = lower_linear(spec, gpu)
    variants: tuple[LinearVariant, ...] = (*get_variant_family(gemm, gpu), *GEMV_VARIANTS)
    return [variant for variant in variants if can_run(variant, gemm, gpu)]


def get_route_size(spec: Linear, inputs: Shapes, outputs: Shapes) -> int:
    return math.prod(outputs[0][:-1])


def lower_linear(spec: Linear, gpu: GpuSpec) -> Linear:
    """The node as it runs: a weight in a format that the GPU lacks is dequantized at load."""
    return spec if gpu.supports_format(spec.format) else replace(spec, format=Format.FLOAT)


def assemble_plan(
    spec: Linear, gpu: GpuSpec, variants: RoutedVariants, variants_3xtf32: RoutedVariants
) -> LaunchPlan:
    all_variants = [*variants.values(), *variants_3xtf32.values()]
    gemm, vector_size = lower_linear(spec, gpu), get_gemm_vector_size(spec)
    extents = (
        f"Extents<{get_operand_type_name(gemm)}, {spec.in_features:d}, {spec.out_features:d}, "
        f"{1 + spec.is_gated}>"
    )
    preamble, loader = generate_problem(gemm, extents, vector_size), None
    headers, helper_kernels = _make_helper_kernels(gemm)
    if gemm.format.is_block_format:
        preamble += _generate_weight_format(gemm)
        headers, loader = (*headers, "gemm/block_loader.cuh"), "BlockWeight<WeightFormat>::Loader"
    if gemm.format is Format.INT8:
        headers = (*headers, SCALED_LOADER_HEADER)

    def make_kernel(variant: LinearVariant) -> Kernel:
        if isinstance(variant, GemvVariant):
            return make_gemv_kernel(gemm, variant, gpu)
        return make_gemm_kernel("linear", gemm, variant, gpu, "GemmArguments", loader)

    def make_routes(selected: RoutedVariants) -> tuple[Route, ...]:
        return tuple(Route(rows, make_kernel(variant)) for rows, variant in selected.items())

    return LaunchPlan(
        spec.signature,
        gpu,
        (*headers, *(variant.header for variant in all_variants)),
        preamble,
        make_routes(variants),
        make_routes(variants_3xtf32),
        {"weight_run": vector_size, "launch_rows": _get_max_launch_rows(gemm, gpu, all_variants)},
        helper_kernels=helper_kernels,
        prefetch_sizes=DEFAULT_PREFETCH_SIZES,
    )


def _route_few_rows(
    gemm: Linear, gpu: GpuSpec, candidates: Sequence[GemvVariant], variants: RoutedVariants
) -> RoutedVariants:
    """A second tile would read the weight again, which pays only if it saves the norm's launch."""
    if not candidates:
        return variants
    has_norm = gemm.input_norm is not InputNorm.NONE
    next_size = 1 + (GemvVariant.block_m if has_norm else count_staged_rows(gemm, gpu))
    others = {max(rows, next_size): variant for rows, variant in variants.items()}
    return {1: select_gemv_variant(gemm, gpu, candidates), **others}


def _make_helper_kernels(gemm: Linear) -> tuple[tuple[str, ...], tuple[Kernel, ...]]:
    """The headers and the kernels that prepare the input of all but the few-row variants."""
    by_header, source = {}, gemm.input_type
    if gemm.input_norm is not InputNorm.NONE:
        by_header[norm.HEADER], source = [norm.make_input_norm_kernel(gemm)], gemm.weight_type
    if gemm.format in BYTE_OPERAND_TYPES:
        by_header[quantize.HEADERS[gemm.format]] = [*quantize.make_kernels(gemm, source)]
    elif kernels := pointwise.make_conversion_kernels(gemm.in_features, source, gemm.weight_type):
        by_header[pointwise.HEADER] = [*kernels]
    return tuple(by_header), tuple(chain(*by_header.values()))


def _generate_weight_format(spec: Linear) -> str:
    zero_points = spec.zero_point_type
    arguments = (
        f"Problem, {spec.block_layout.bits:d}, {spec.block_size:d}, {spec.scale_type.name}, "
        f"{'void' if zero_points is ZeroPointType.NONE else zero_points.name}"
    )
    return f"using WeightFormat = BlockFormat<{arguments}>;\n"


def _get_forced_variant(name: str, spec: Linear, gpu: GpuSpec) -> LinearVariant:
    supported = [variant.name for variant in VARIANTS.values() if can_run(variant, spec, gpu)]
    if name not in supported:
        raise OnnxoptError(
            f"The kernel variant {name!r} cannot run {spec.signature} "
            f"on sm_{gpu.compute_capability}.\n"
            f"Unset {VARIANT_VARIABLE}, or name one of {', '.join(supported)}."
        )
    return VARIANTS[name]


def _get_max_launch_rows(spec: Linear, gpu: GpuSpec, variants: Iterable[LinearVariant]) -> int:
    """The launcher splits a GEMM with more rows into several launches."""
    rows = min(
        _INDEX_LIMIT
        * (count_staged_rows(spec, gpu) if isinstance(variant, GemvVariant) else variant.cluster_m)
        // (ceil_div(get_gemm_n(spec), variant.block_n) * variant.cluster_size)
        for variant in variants
    )
    return max(1, min(rows, _INDEX_LIMIT) // LAUNCH_ROW_ALIGNMENT) * LAUNCH_ROW_ALIGNMENT
