"""Checks each CUDA kernel variant that a model's plans can select, whatever size selects it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxopt.checking.comparison import Difference
from onnxopt.checking.forced_plans import ForcedVariant, list_forced_variants
from onnxopt.checking.node_reference import NodeReference
from onnxopt.checking.reference import describe_run_failure
from onnxopt.checking.result import OutputResult
from onnxopt.custom_ops.cuda.gpu_spec import GpuSpec
from onnxopt.custom_ops.nodes import is_fused, read_spec
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.progress import Progress
from onnxopt.rewrites.ir.protos import iter_fused_nodes
from onnxopt.runtime.model_run import ModelRun, make_library_options
from onnxopt.runtime.node_models import extract_node_model
from onnxopt.runtime.plan_override import copy_library, override_plans
from onnxopt.runtime.probing import make_feed, open_probe, select_feeds_by_size
from onnxopt.runtime.runner import RunFailed

MAX_FEEDS = 4
# On an ill-conditioned input, a variant may have this multiple of the default kernel's error.
DEFAULT_ERROR_ALLOWANCE = 2

CheckModel = Callable[[Path], list[OutputResult]]  # compares the whole model, given an op library


@dataclass(frozen=True)
class VariantResult:
    node: str
    variant: str
    failure: OutputResult | None


def check_variants(
    model: onnx.ModelProto,
    feeds: Iterable[Feed],
    gpu_spec: GpuSpec,
    check_model: CheckModel,
    threads: int | None,
    progress: Progress,
) -> Iterator[VariantResult]:
    """One node of each signature runs alone. A subgraph's nodes cannot, so the whole model runs."""
    main_nodes = {read_spec(n).signature: n for n in reversed(model.graph.node) if is_fused(n)}
    nodes = {read_spec(node).signature: node for node in iter_fused_nodes(model)} | main_nodes
    variants = {key: list_forced_variants(read_spec(node), gpu_spec) for key, node in nodes.items()}
    if not (signatures := [key for key in nodes if variants[key]]):
        return
    node_models = {
        key: extract_node_model(model, nodes[key]) for key in signatures if key in main_nodes
    }
    values = _probe_node_models(model, node_models.values(), feeds)
    with copy_library() as library:
        for index, key in enumerate(signatures):
            progress("Checking kernel variants", index, len(signatures))
            node = _NodeCheck(node_models[key], values, threads) if key in node_models else None
            for variant in variants[key]:
                with override_plans(library, [(variant.plan, variant.fatbin)]):
                    outputs = node.check_variant(variant, library) if node else check_model(library)
                failure = next((output for output in outputs if not output.passed), None)
                yield VariantResult(nodes[key].name or nodes[key].output[0], variant.name, failure)


def _probe_node_models(
    model: onnx.ModelProto, node_models: Iterable[onnx.ModelProto], feeds: Iterable[Feed]
) -> list[Feed]:
    """The nodes' inputs and outputs, on a few feeds from the smallest to the largest."""
    names = [value.name for m in node_models for value in (*m.graph.input, *m.graph.output)]
    probe = open_probe(model, names)
    return [probe(feed) for feed in select_feeds_by_size(feeds, MAX_FEEDS)]


class _NodeCheck:
    """Compares a one-node model with its definition, on values that the node gets in the model."""

    def __init__(self, model: onnx.ModelProto, values: Sequence[Feed], threads: int | None) -> None:
        self._model, self._threads = model, threads
        self._name = model.graph.output[0].name
        self._feeds = [make_feed(model, sample) for sample in values]
        self._row_counts = [math.prod(sample[self._name].shape[:-1]) for sample in values]
        self._references: dict[int, NodeReference] = {}

    def check_variant(self, variant: ForcedVariant, library: Path) -> list[OutputResult]:
        results = []
        for index in self._select_feed_indices(variant):
            difference = self._compare_run(index, library)
            passed = self._is_acceptable(difference, index)
            sample = describe_feed(self._feeds[index])
            results.append(OutputResult(self._name, difference, sample, passed))
        return results

    def _select_feed_indices(self, variant: ForcedVariant) -> Sequence[int]:
        """A GEMM takes the fewest rows that fill its tile. Other kernels take every feed."""
        indices = sorted(range(len(self._feeds)), key=self._row_counts.__getitem__)
        if variant.tile_rows is None:
            return indices
        return [next((i for i in indices if self._row_counts[i] >= variant.tile_rows), indices[-1])]

    def _get_reference(self, index: int) -> NodeReference:
        if index not in self._references:
            self._references[index] = NodeReference(self._model, self._feeds[index], self._threads)
        return self._references[index]

    def _compare_run(self, index: int, library: Path | None) -> Difference:
        """With no `library`, the cache's plan selects the kernel."""
        reference = self._get_reference(index)
        try:
            outputs = ModelRun(
                self._model,
                self._feeds[index],
                "cuda",
                self._threads,
                options=make_library_options(library) if library else None,
                library=not library,
                initial_outputs=reference.poisoned_outputs,
            ).get_outputs()
        except RunFailed as error:
            return describe_run_failure(error)
        return reference.compare_outputs(outputs)

    def _is_acceptable(self, difference: Difference, index: int) -> bool:
        if difference.mismatch:
            return False
        if difference.severity() <= self._get_reference(index).tolerance:
            return True
        # The default kernel has passed on this input, as a part of the whole model.
        default_error = self._compare_run(index, None).severity()
        return difference.severity() <= DEFAULT_ERROR_ALLOWANCE * default_error < math.inf
