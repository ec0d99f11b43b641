"""What fused, into which kernel; what did not, and why."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx

from onnxopt.custom_ops.cuda.planning.kernel_cache import describe_kernels
from onnxopt.custom_ops.nodes import read_spec
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_cpu_kernel_name
from onnxopt.custom_ops.support.tuning_records import TuningState, deduplicate_specs
from onnxopt.inputs.configs import TYPICAL_REQUEST
from onnxopt.inputs.generation import FeedGenerator
from onnxopt.inputs.samples import Shapes
from onnxopt.io.models import ModelSource, load_into_store
from onnxopt.profiling.coverage import Coverage, compute_coverage
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.rewrites.ir.rule import NearMiss
from onnxopt.rewrites.ir.weight_store import WeightStore
from onnxopt.rewrites.padded_outputs import (
    PaddedOutputs,
    apply_padded_outputs,
    read_zeroed_outputs,
    would_zeroing_pack_rows,
)
from onnxopt.rewrites.pipeline import RewriteResult
from onnxopt.rewrites.regions.conversion import (
    RegionReport,
    form_and_report_regions,
    inline_regions,
    read_regions,
)
from onnxopt.runtime.devices import DeviceName, get_kernel_arch, select_device
from onnxopt.tuning.decisions import get_tuning_states, rewrite_with_tuning


@dataclass(frozen=True)
class FusedNode:
    name: str
    op: str
    replaces: tuple[str, ...]  # op types; empty for a node that was fused already
    summary: str  # its type, sizes and what it does
    kernels: tuple[str, ...]
    tuning: TuningState  # whether measurements or the cost model chose them


@dataclass(frozen=True)
class Explanation:
    target: str  # "cpu", or a CUDA architecture
    fused: tuple[FusedNode, ...]
    near_misses: tuple[NearMiss, ...]
    regions: tuple[RegionReport, ...]
    zeroed_outputs: tuple[str, ...]  # those with zeros at their padded positions
    suggests_zero_outputs: bool  # whether padded_outputs="zero" would make rows packed
    coverage: Coverage | None  # None if an input's shape is neither declared nor given


def explain(
    model: ModelSource,
    *,
    device: DeviceName = "auto",
    arch: str | None = None,
    padded_outputs: PaddedOutputs = "keep",
    skip: Collection[str] = (),
    shapes: Shapes | None = None,
) -> Explanation:
    """Report what `optimize` does with a model, or has done. Nothing is compiled or run.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        arch: The CUDA architecture, such as "sm_90". Default: the GPU's.
        padded_outputs: "zero" gives zeros at the padded positions of outputs that hold every
            token, so that padded tokens can be skipped. "keep" leaves their values.
        skip: Names of rules to leave out.
        shapes: Input shapes by name, for which coverage is counted. Default: a typical request.

    Returns:
        The share of the work that is fused, the fused nodes with their kernels, and the near
        misses with their reasons.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    target = get_kernel_arch(select_device("auto" if arch else device), arch)
    store = WeightStore()
    stored = load_into_store(model, store)
    original = apply_padded_outputs(inline_regions(stored), padded_outputs)
    if shapes:
        FeedGenerator(original, shapes)  # rejects invalid shapes
    rewritten = rewrite_with_tuning(original, skip, target)
    regions = form_and_report_regions(rewritten.model, skip)[1]
    if any(iter_fused_nodes(stored)):  # it may have been optimized with other options
        formed = {(region.name, region.packing_mask): region for region in regions}
        regions = [formed.get((r.name, r.packing_mask), r) for r in read_regions(stored)]
    return explain_rewrite(original, rewritten, regions, skip, target, shapes or {})


def explain_rewrite(
    original: onnx.ModelProto,
    rewritten: RewriteResult,
    regions: Sequence[RegionReport],
    skip: Collection[str],
    arch: str | None,
    shapes: Shapes,
) -> Explanation:
    nodes = list(iter_fused_nodes(rewritten.model))
    specs = list(map(read_spec, nodes))
    states = get_tuning_states(specs, arch)
    kernels = {
        spec.signature: tuple(describe_kernels(spec, arch)) if arch else (get_cpu_kernel_name(),)
        for spec in deduplicate_specs(specs)
    }
    fused = (
        FusedNode(
            name=node.name,
            op=node.op_type,
            replaces=rewritten.replaced.get(node.output[0], ()),
            summary=", ".join(spec.describe()),
            kernels=kernels[spec.signature],
            tuning=states[spec.signature],
        )
        for node, spec in zip(nodes, specs, strict=True)
    )
    return Explanation(
        arch or "cpu",
        tuple(fused),
        rewritten.near_misses,
        tuple(regions),
        tuple(read_zeroed_outputs(original)),
        would_zeroing_pack_rows(original, rewritten.model, regions, skip),
        _find_coverage(original, rewritten, shapes),
    )


def _find_coverage(
    original: onnx.ModelProto, rewritten: RewriteResult, shapes: Shapes
) -> Coverage | None:
    try:
        all_shapes = FeedGenerator(original, shapes).get_shapes(TYPICAL_REQUEST)
    except OnnxoptError:
        return None
    return compute_coverage(rewritten.model, all_shapes, rewritten.near_misses)
