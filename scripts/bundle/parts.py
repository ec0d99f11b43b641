"""What runs on the host, the most valuable first. To add a part, add it in `plan_stages`."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from suite.cases import (
    DECODER_CASES,
    DECODER_EXPORTS,
    DEPLOYED,
    DEPLOYED_CASES,
    LARGE_BATCH_CASES,
    LAYER_CASES,
    MODEL_CASES,
    PADDED_CASES,
    Case,
    DecoderCase,
    DecoderExport,
    ModelCase,
    get_export_name,
)

from bundle.layout import SKELETON_SUFFIX, SKELETONS

Command = tuple[str, ...]

RESULT = "{result}"  # in a command: a JSON file that the part writes, which joins the results

_FLOAT16, _FLOAT32 = "dynamo_half", "dynamo"


def _get_cases(*names: str) -> list[ModelCase]:
    return [case for name in names for case in MODEL_CASES if case.name == name]


def _get_networks(
    cases: Iterable[ModelCase], excluded: Iterable[ModelCase] = ()
) -> list[ModelCase]:
    """The first case of each network that has no case in `excluded`."""
    excluded_networks = {case.network for case in excluded}
    included = [case for case in cases if case.network not in excluded_networks]
    return list({case.network: case for case in reversed(included)}.values())[::-1]


FIRST_CASES = _get_cases("bert-1x128", "resnet50-1")
# The slowest steps run only where the project has a target in milliseconds.
HEADLINE_CASES = _get_cases("bert-1x128", "bert_large-8x128", "resnet50-1")
FLOAT32_CASES = _get_cases("minilm-8x128", "bert-1x128", "bert-8x128", "resnet50-1", "resnet50-8")
TIMELINE_CASES = [*HEADLINE_CASES, *_get_cases("bert-32x512", "resnet50-64", "lstm-100x1")]
CONCURRENCY_CASES = _get_cases("bert-1x128", "resnet50-1", "lstm-100x1")
# These run kernels that the other models do not.
PRIORITY_DEPLOYED_CASES = _get_cases(
    "yolo-1", "diffusion-2", "deberta-1x128", "gru-100x1", "minilm_int8-8x128", "resnet50_int8-1"
)

EXPORT_NAMES = (
    *(get_export_name(case, _FLOAT16) for case in _get_networks(MODEL_CASES)),
    *(get_export_name(case, _FLOAT32) for case in _get_networks(FLOAT32_CASES)),
)
DECODER_EXPORT_NAMES = tuple(export.stems["float16"] for export in DECODER_EXPORTS)


@dataclass(frozen=True)
class Part:
    """Commands run one after another, in a copy of the tests and scripts, until one fails."""

    name: str
    commands: tuple[Command, ...]
    skip_reason: str = ""


@dataclass(frozen=True)
class Stage:
    """Parts that run at the same time. Those that time something share a lock, or are alone."""

    seconds: float  # its limit, to which is added what earlier stages left unused
    parts: tuple[Part, ...]


class _PartFactory:
    def __init__(self, is_dry_run: bool) -> None:
        self._is_dry_run = is_dry_run
        self.on_gpu = ("onnxopt", "emulate", "--arch", "sm_90", "--") if is_dry_run else ()

    def make_kernel_tests(self) -> Part:
        # The SASS tests do not use the GPU.
        selection = ("-m", "sanitize") if self._is_dry_run else ("-n", "12", "-k", "not _sass.py")
        return Part("kernel-tests", (self._make_pytest_command(*selection),))

    def make_sanitizer(self, tool: str) -> Part:
        command = (
            "compute-sanitizer",
            f"--tool={tool}",
            "--target-processes=all",
            "--error-exitcode=1",
            "--report-api-errors=no",  # onnxruntime makes calls that it expects to fail
            *self._make_pytest_command("-m", "sanitize", "-n", "3"),
        )
        return Part(tool, (command,), "compute-sanitizer needs a real GPU" * self._is_dry_run)

    def make_preparation(self, case: ModelCase, export: str = _FLOAT16) -> Part:
        """Fills in the network's weights, optimizes it, and runs its reference on the CPU."""
        name = get_export_name(case, export)
        prepare = self._make_suite_command(export, "--prepare", case.name)
        prefix = f"prepare-{DEPLOYED}" if case in DEPLOYED_CASES else "prepare"
        return Part(f"{prefix}-{name}", (self._make_fill_command(name), prepare))

    def make_decoder_preparation(self, export: DecoderExport) -> Part:
        name = export.stems["float16"]
        others = (n for other in DECODER_EXPORTS if other != export for n in other.backend_names)
        options = (f"--without={backend_name}" for backend_name in others)
        prepare = self._make_suite_command(_FLOAT16, *options, "--prepare", "decoders")
        return Part(f"prepare-{name}", (self._make_fill_command(name), prepare))

    def make_reference_preparation(self, case: ModelCase) -> Part:
        """A large batch's reference takes long on the CPU."""
        command = self._make_suite_command(_FLOAT16, "--prepare", case.name)
        return Part(f"prepare-reference-{case.name}", (command,))

    def make_peer_preparation(self, case: ModelCase) -> Part:
        command = self._make_suite_command(_FLOAT16, "--prepare", case.name, has_peers=True)
        return Part(f"prepare-peers-{case.name}", (command,))

    def make_benchmarks(
        self,
        group: str,
        cases: Iterable[Case | DecoderCase],
        export: str = _FLOAT16,
        has_peers: bool = False,
    ) -> tuple[Part, ...]:
        """A process for each case, so that all of them load at the same time."""
        if self._is_dry_run:
            cases = {case.make_tiny().name: case for case in cases}.values()
        options = "--no-memory", "--seconds=0.1", "--lock=timing.lock", "--json", RESULT
        command = self._make_suite_command(export, *options, has_peers=has_peers)
        return tuple(Part(f"{group}-{case.name}", ((*command, case.name),)) for case in cases)

    def make_memory_benchmark(self) -> Part:
        names = (case.name for case in FIRST_CASES)
        options = "--without=*", "--seconds=0.01", "--json", RESULT, *names
        return Part("memory", (self._make_suite_command(_FLOAT16, *options),))

    def make_tuning(self, case: ModelCase) -> Part:
        """`optimize` as a user runs it. Later stages use its tuning records."""
        model = f"models/{get_export_name(case, _FLOAT16)}.onnx"
        sizes = "x".join(map(str, (case.make_tiny() if self._is_dry_run else case).shape))
        shape = f"--shape={'input_ids' if case.tokenizer else 'pixel_values'}={sizes}"
        command = "onnxopt", "optimize", model, f"{case.name}.onnx", shape, "--json", RESULT
        options = "--device=cuda", "--tune-budget=20"
        return Part(f"optimize-{case.name}", ((*self.on_gpu, *command, *options),))

    def make_measurement(self, name: str, module: str, *arguments: str) -> Part:
        command = sys.executable, "-m", f"measurements.{module}", *arguments
        return Part(name, ((*self.on_gpu, *command),))

    def make_model_measurement(self, module: str, cases: Iterable[ModelCase]) -> Part:
        return self.make_measurement(module, module, "--json", RESULT, *(c.name for c in cases))

    def _make_fill_command(self, name: str) -> Command:
        paths = f"{SKELETONS}/{name}{SKELETON_SUFFIX}", f"models/{name}.onnx"
        return sys.executable, "-m", "bundle.skeletons", *paths

    def _make_pytest_command(self, *options: str) -> Command:
        pytest = sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "--tb=short"
        return *pytest, *options, "tests/cuda"

    def _make_suite_command(self, export: str, *arguments: str, has_peers: bool = False) -> Command:
        """The peers are torch and onnxopt's lower precisions. Their table ignores replay."""
        excluded = ["*no replay*"] if has_peers else ["torch.compile*", "onnxopt *"]
        return (
            *self.on_gpu,
            *(sys.executable, "scripts/run_suite.py", "--device=cuda", "--optimized=optimized"),
            f"--export={export}",
            *["--rehearse"] * self._is_dry_run,
            *(f"--without={pattern}" for pattern in excluded),
            *arguments,
        )


def plan_stages(is_dry_run: bool) -> list[Stage]:
    """The limits add up to 570 s, which leaves 30 of the 10 minutes for unpacking.

    The stages with a limit of 0 run only in the time that earlier ones left unused.
    """
    factory = _PartFactory(is_dry_run)
    main_cases = [case for case in MODEL_CASES if case not in DEPLOYED_CASES]
    other_networks = _get_networks(main_cases, excluded=FIRST_CASES)
    large_cases = [*LARGE_BATCH_CASES, *PADDED_CASES]
    first_preparations = (
        Part("doctor", ((*factory.on_gpu, "onnxopt", "doctor"),)),
        factory.make_kernel_tests(),
        *map(factory.make_preparation, FIRST_CASES),
    )
    other_preparations = (
        *map(factory.make_sanitizer, ("memcheck", "racecheck")),
        factory.make_measurement("prepare-gemm-sweep", "gemm_sweep"),
        *map(factory.make_decoder_preparation, DECODER_EXPORTS),
        *map(factory.make_preparation, other_networks),
        *(factory.make_reference_preparation(c) for c in large_cases if c not in other_networks),
        *(factory.make_preparation(case, _FLOAT32) for case in _get_networks(FLOAT32_CASES)),
    )
    small_batch_cases = [case for case in main_cases if case not in large_cases]
    other_deployed_cases = [case for case in DEPLOYED_CASES if case not in PRIORITY_DEPLOYED_CASES]
    other_deployed_networks = _get_networks(DEPLOYED_CASES, excluded=PRIORITY_DEPLOYED_CASES)
    return [
        Stage(90, first_preparations),
        Stage(30, factory.make_benchmarks("first", FIRST_CASES)),
        Stage(70, other_preparations),
        Stage(10, (factory.make_model_measurement("concurrency", CONCURRENCY_CASES),)),
        Stage(35, (factory.make_measurement("gemm-sweep", "gemm_sweep", "--json", RESULT),)),
        *(Stage(35, (factory.make_tuning(case),)) for case in HEADLINE_CASES),
        Stage(55, factory.make_benchmarks("float16", small_batch_cases)),
        Stage(25, factory.make_benchmarks("float16", large_cases)),
        Stage(30, factory.make_benchmarks("decoding", DECODER_CASES)),
        Stage(20, (factory.make_model_measurement("timeline", TIMELINE_CASES),)),
        Stage(15, factory.make_benchmarks("float32", FLOAT32_CASES, _FLOAT32)),
        Stage(25, factory.make_benchmarks("layer", LAYER_CASES)),
        Stage(10, (factory.make_memory_benchmark(),)),
        Stage(35, tuple(map(factory.make_preparation, PRIORITY_DEPLOYED_CASES))),
        Stage(15, factory.make_benchmarks(DEPLOYED, PRIORITY_DEPLOYED_CASES)),
        Stage(0, tuple(map(factory.make_peer_preparation, HEADLINE_CASES))),
        Stage(0, factory.make_benchmarks("peers", HEADLINE_CASES, has_peers=True)),
        Stage(0, tuple(map(factory.make_preparation, other_deployed_networks))),
        Stage(0, factory.make_benchmarks(DEPLOYED, other_deployed_cases)),
    ]
