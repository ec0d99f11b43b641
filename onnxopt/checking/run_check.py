"""Compares one way of running a candidate with the reference."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from onnxopt.checking.branches import has_fused_subgraph, iter_branch_diffs
from onnxopt.checking.comparison import Difference, compare_values
from onnxopt.checking.criteria import Criteria, get_default_tolerance
from onnxopt.checking.evidence import (
    has_unstable_subgraph,
    plan_decision_replay,
    plan_subgraph_replay,
)
from onnxopt.checking.flips import has_fused_quantization
from onnxopt.checking.graph_diff import GraphDiff
from onnxopt.checking.noise import NOISE_ALLOWANCE, PERTURBATIONS
from onnxopt.checking.reference import Reference, describe_run_failure
from onnxopt.checking.replay import Replay
from onnxopt.checking.result import Evidence, OutputResult
from onnxopt.checking.slices import PooledScales
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.inputs.samples import Feed, describe_feed
from onnxopt.progress import Progress
from onnxopt.rewrites.ir.protos import iter_direct_subgraphs
from onnxopt.rewrites.regions.conversion import read_regions
from onnxopt.runtime.devices import Device
from onnxopt.runtime.input_quantization import may_quantize_inputs
from onnxopt.runtime.runner import Outputs, RunFailed, Runner

MAX_CONTROL_FLOW_ERROR = 1e-2
# Up to either of these, changed integers need no measurement of the noise.
MAX_UNMEASURED_FLIPS, MAX_UNMEASURED_FLIP_FRACTION = 2, 0.05

# On CUDA a region launches a shape's kernels directly, then builds a graph, then replays that.
CUDA_REGION_RUN_COUNT = 3
REGION_FAULT = "A region gives another result than its nodes"
INT8_INPUT_FAULT = "Quantizing the inputs of GEMMs to int8 costs too much accuracy"

Miss = tuple[Difference, Feed]  # an output that is outside its tolerance on one sample
Misses = dict[str, list[Miss]]


@dataclass
class RunCheck:
    """A path as `library` is a copy of the op library to use instead of the installed one."""

    reference: Reference
    diff: GraphDiff  # of the deterministic models, without regions
    deployed: onnx.ModelProto  # its candidate, with any regions
    criteria: Criteria
    device: Device
    library: bool | Path
    threads: int | None
    progress: Progress
    always_packs: bool = False
    quantizes_inputs: bool = True
    diagnosis: str | None = None  # why a miss was not attributed to rounding

    def compare_outputs(self) -> list[OutputResult]:
        results, misses = [], {}
        for name, pairs in self._compute_differences().items():
            if output_misses := [pair for pair in pairs if self._is_miss(name, pair[0])]:
                misses[name] = output_misses
            worst, feed = max(output_misses or pairs, key=lambda pair: pair[0].severity())
            sample = describe_feed(feed)
            result = OutputResult(name, worst, sample, not output_misses, bool(self.library))
            results.append(replace(result, tolerance=self.criteria.get_tolerance(name)))
        if misses and self._has_permitted_int8_inputs():
            return self._judge_int8_inputs(results, misses)
        if misses and (region_fault := self._find_region_fault()):
            self.diagnosis = region_fault
            return results
        if not misses or not all(self._may_be_rounding(n, d) for n in misses for d, _ in misses[n]):
            return results
        if weight := self.diff.changed_weight:
            self.diagnosis = f"The initializer {weight!r} differs from the reference's."
            return results
        if self._has_too_many_flips(misses):
            return results
        noise: dict[str, float] = {}
        if not (evidence := self._replay_decisions()):
            evidence, noise = self._replay_subgraphs(misses)
        return [
            replace(result, passed=True, noise=noise.get(result.name), evidence=evidence)
            if evidence and not result.passed
            else result
            for result in results
        ]

    def _has_permitted_int8_inputs(self) -> bool:
        is_quantizing = self.library and self.quantizes_inputs and not self.device.gpu
        models = self.diff.reference, self.diff.candidate
        return bool(is_quantizing) and all(map(may_quantize_inputs, models))

    def _judge_int8_inputs(self, results: list[OutputResult], misses: Misses) -> list[OutputResult]:
        """With float32 inputs the candidate must pass. With int8 ones it may be as far off as the
        reference model is, when it runs with them.
        """
        exact_check = replace(self, quantizes_inputs=False)
        exact_results = exact_check.compare_outputs()
        if not all(result.passed for result in exact_results):
            self.diagnosis = exact_check.diagnosis
            return exact_results
        noise = self.reference.deployed_errors
        for name in misses:
            if not all(self._is_int8_rounding(name, d, noise[name]) for d, _ in misses[name]):
                self.diagnosis = (
                    f"{INT8_INPUT_FAULT}: the check passes with float32 ones. With "
                    f"accuracy_level=4, the input model's own error in {name!r} is "
                    f"{noise[name]:.1e}."
                )
                return results
        indirect = dict.fromkeys(r.evidence.compared for r in exact_results if r.evidence)
        evidence = Evidence(
            " and on ".join(["a run with float32 inputs to the quantized GEMMs", *indirect]),
            max(r.judged_error for r in exact_results if r.tolerance != math.inf),
            is_int8_rounding=True,
        )
        return [
            result
            if result.passed
            else replace(result, passed=True, noise=noise[result.name], evidence=evidence)
            for result in results
        ]

    def _is_int8_rounding(self, name: str, difference: Difference, noise: float) -> bool:
        is_few_flips = 0 < difference.changed_count <= MAX_UNMEASURED_FLIPS
        return self._may_be_rounding(name, difference) and (
            is_few_flips or difference.severity() <= NOISE_ALLOWANCE * noise
        )

    def _compute_differences(self) -> dict[str, list[Miss]]:
        task = f"Checking on {self.device}" if self.library else "Checking without the library"
        samples = self._list_runs()
        self.progress(task, 0, len(samples))
        run = self._open_as_deployed(self.deployed)
        differences: dict[str, list[Miss]] = {name: [] for name in samples[0][1]}
        for completed_count, (feed, expected) in enumerate(samples, 1):
            try:
                actual = run(feed)
            except RunFailed as error:  # the reference took this input, so the fault is the model's
                for pairs in differences.values():
                    pairs.append((describe_run_failure(error), feed))
                continue
            for name, pairs in differences.items():
                difference = self.reference.compare_output(name, actual[name], expected[name])
                if not difference.mismatch:
                    rejection = self.criteria.apply_metric(name, actual[name], expected[name])
                    difference = replace(difference, mismatch=rejection)
                pairs.append((difference, feed))
            self.progress(task, completed_count, len(samples))
        return differences

    def _list_runs(self) -> list[tuple[Feed, Outputs]]:
        """Samples alternate, so that a replay which writes nothing cannot pass."""
        has_graphs = self.library and self.device.gpu and self.deployed is not self.diff.candidate
        # A seeded generator repeats the reference's numbers only in the same sequence of runs.
        is_repeated = has_graphs and not self.reference.is_random and not self.always_packs
        return list(self.reference.samples) * (CUDA_REGION_RUN_COUNT if is_repeated else 1)

    def _find_region_fault(self) -> str | None:
        """The search for a miss's cause runs the nodes one by one, so both must agree."""
        if self.deployed is self.diff.candidate:
            return None
        run, run_nodes = map(self._open_as_deployed, (self.deployed, self.diff.candidate))
        # Packed attention sums in another order, which may flip a rounding of an int8 file.
        may_flip = self._is_int8_file() and any(r.packing_mask for r in read_regions(self.deployed))
        for feed, reference_outputs in self._list_runs():
            try:
                actual, expected = run(feed), run_nodes(feed)
            except RunFailed:
                return None  # the miss is a mismatch already, with onnxruntime's message
            for name, value in actual.items():
                difference = self.reference.compare_output(name, value, expected[name])
                if may_flip and not difference.mismatch:
                    own = self.reference.compare_output(
                        name, expected[name], reference_outputs[name]
                    )
                    if difference.relative_l2 <= NOISE_ALLOWANCE * own.relative_l2:
                        continue
                if self._is_miss(name, difference):
                    return (
                        f"{REGION_FAULT} do one by one: {name!r} differs ({difference}, on "
                        f"{describe_feed(feed)}). Try --skip regions, or --skip packing."
                    )
        return None

    def _is_miss(self, name: str, difference: Difference) -> bool:
        return _exceeds_tolerance(difference, self.criteria.get_tolerance(name))

    def _may_be_rounding(self, name: str, difference: Difference) -> bool:
        if self.criteria.is_strict(name):
            return difference.get_tensor_severity() <= self.criteria.get_tolerance(name)
        return not difference.mismatch

    def _has_too_many_flips(self, misses: Misses) -> bool:
        """If most integers change, their margin is below the tolerance but not within rounding."""
        fractions = {
            name: max(difference.relative_l2 for difference, _ in pairs)
            for name, pairs in misses.items()
            if any(d.changed_count > MAX_UNMEASURED_FLIPS for d, _ in pairs)
        }
        if max(fractions.values(), default=0.0) <= MAX_UNMEASURED_FLIP_FRACTION:
            return False
        rounding = max(self._get_default_tolerances())
        noise = self.reference.get_noise_floor(PERTURBATIONS[rounding])
        limits = (max(NOISE_ALLOWANCE * noise[n], MAX_UNMEASURED_FLIP_FRACTION) for n in fractions)
        return any(map(operator.gt, fractions.values(), limits))

    def _replay_decisions(self) -> Evidence | None:
        if (replay := plan_decision_replay(self.diff)) is None:
            return None
        return self._collect_evidence(replay, self.reference.feeds, noise=0.0)

    def _replay_subgraphs(self, misses: Misses) -> tuple[Evidence | None, dict[str, float]]:
        """Also returns the noise floors that it had to measure."""
        if self._is_int8_file():
            return self._replay_int8_subgraphs(misses), {}
        pairs = [(name, *miss) for name in misses for miss in misses[name]]
        noise = {}
        for name, difference, _ in pairs:
            if not self._is_likely_rounding(name, difference):
                perturbation = PERTURBATIONS[self._get_default_tolerances()[0]]
                noise[name] = self.reference.get_noise_floor(perturbation)[name]
                if not difference.severity() <= NOISE_ALLOWANCE * noise[name]:
                    return None, noise
        # A seeded generator repeats the reference's numbers only in the same sequence of runs.
        missed_feeds = list({id(feed): feed for _, _, feed in pairs}.values())
        feeds = self.reference.feeds if self.reference.is_random else missed_feeds
        replay = plan_subgraph_replay(self.diff)
        return self._collect_evidence(replay, feeds, max(noise.values(), default=0.0)), noise

    def _replay_int8_subgraphs(self, misses: Misses) -> Evidence | None:
        """Whether a perturbed run has any flip is chance, so the noise floor rules nothing out.

        Feeds without a miss count too, or flips would seem more frequent than they are.
        """
        evidences = []
        for diff, feeds in iter_branch_diffs(self.diff, self.reference.feeds):
            noise = 0.0
            if has_fused_subgraph(*diff.candidate.graph.node):
                perturbation = PERTURBATIONS[self._get_default_tolerances()[0]]
                noise = max(self.reference.get_noise_floor(perturbation)[name] for name in misses)
            branch_check = replace(self, diff=diff)
            evidence = branch_check._collect_evidence(plan_subgraph_replay(diff), feeds, noise)
            self.diagnosis = branch_check.diagnosis
            if evidence is None:
                return None
            evidences.append(evidence)
        return max(evidences, key=lambda evidence: evidence.error)

    def _is_int8_file(self) -> bool:
        return has_fused_quantization(self.diff.candidate)

    def _is_likely_rounding(self, name: str, difference: Difference) -> bool:
        """The noise of one slice or of a few labels cannot be measured reliably."""
        if not difference.get_tensor_severity() <= self.criteria.get_tolerance(name):
            return False
        if difference.changed_count:
            return has_unstable_subgraph(*self.diff.reference.graph.node)
        reference_tolerance, candidate_tolerance = self._get_default_tolerances()
        return candidate_tolerance <= reference_tolerance

    def _get_default_tolerances(self) -> list[float]:
        models = self.diff.reference, self.diff.candidate
        return [get_default_tolerance(model, self.device) for model in models]

    def _collect_evidence(
        self, replay: Replay, feeds: Sequence[Feed], noise: float
    ) -> Evidence | None:
        self.progress("Checking intermediate values", 0, 1)
        worst_error, outputs, diff = 0.0, self.reference.samples[0][1], self.diff
        pairs = replay.iter_value_pairs(
            diff.reference,
            diff.candidate,
            feeds,
            self._open_reference,
            self._open_as_deployed,
            self._get_default_tolerances()[0],
        )
        try:
            for name, actual, expected, feed in pairs:
                if name in outputs:
                    difference = self.reference.compare_output(name, actual, expected)
                else:
                    difference = compare_values(actual, expected, None, PooledScales([]))
                if self._is_miss(name, difference) and not (
                    replay.verifies_replayed and self._is_within_allowance(name, difference, noise)
                ):
                    self.diagnosis = (
                        f"Rounding does not explain it: judged on {replay.description}, {name!r} "
                        f"is the first value to differ ({difference}, on {describe_feed(feed)})."
                    )
                    return None
                if self.criteria.get_tolerance(name) < math.inf:
                    worst_error = max(worst_error, difference.relative_l2)
        except OnnxoptError:  # a value of a type that onnxruntime cannot output, for example
            return None
        self.diagnosis = None
        return Evidence(replay.description, worst_error)

    def _is_within_allowance(self, name: str, difference: Difference, noise: float) -> bool:
        """An If, Loop or Scan cannot be cut, so it may amplify rounding within one subgraph."""
        producer = self.diff.reference_producers.get(name)
        if producer is None or not any(iter_direct_subgraphs(producer)):
            return False
        if difference.changed_count and not has_unstable_subgraph(producer):
            return False
        allowance = min(NOISE_ALLOWANCE * noise, MAX_CONTROL_FLOW_ERROR)
        return difference.severity() <= max(allowance, self.criteria.get_tolerance(name))

    def _open_as_deployed(self, model: onnx.ModelProto) -> Runner:
        return Runner(
            model,
            self.device.name,
            self.threads,
            library=self.library,
            always_packs=self.always_packs,
            quantizes_inputs=self.quantizes_inputs,
        )

    def _open_reference(self, model: onnx.ModelProto) -> Runner:
        return Runner.for_reference(model, self.threads)


def _exceeds_tolerance(difference: Difference, tolerance: float) -> bool:
    """An infinite tolerance exempts the values, but not a mismatch."""
    has_changed_elements = difference.changed_count > 0 and tolerance < math.inf
    return (
        bool(difference.mismatch) or has_changed_elements or not difference.severity() <= tolerance
    )
