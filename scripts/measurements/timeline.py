"""Record every kernel of one CUDA graph replay of some of the suite's optimized models.

On a GPU the graph is onnxruntime's, which also holds the kernels outside the regions.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from suite.backends import OURS, BackendConfig

from measurements.optimized_cases import add_case_arguments, prepare_cases
from onnxopt.cli.json_report import write_json
from onnxopt.custom_ops import emulator

_REPLAY_COUNT = 3
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")


@dataclass(frozen=True)
class KernelEvent:
    """With PDL a kernel starts early and waits, so its cost is its `end_us` less the previous."""

    name: str
    block_count: int
    start_us: float | None = None
    end_us: float | None = None


def record_with_cupti(run: Callable[[], object]) -> list[KernelEvent]:
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_REPLAY_COUNT):
            run()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_bytes())["traceEvents"]
    events = sorted((e for e in events if e.get("cat") in _GPU_CATEGORIES), key=lambda e: e["ts"])
    events = events[-(len(events) // _REPLAY_COUNT) :]
    return [
        KernelEvent(
            event["name"][:100],
            event["args"].get("grid", [0])[0],
            round(event["ts"] - events[0]["ts"], 2),
            round(event["ts"] + event["dur"] - events[0]["ts"], 2),
        )
        for event in events
    ]


def record_on_emulator(run: Callable[[], object], log: Path) -> list[KernelEvent]:
    log.write_text("")
    run()
    return [KernelEvent(launch.kernel, launch.grid[0]) for launch in emulator.read_launches(log)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_case_arguments(parser)
    arguments, timelines = parser.parse_args(), {}
    with tempfile.NamedTemporaryFile() as log:
        os.environ[emulator.LOG_VARIABLE] = log.name
        for case, prepared in prepare_cases(arguments):
            # The emulator runs standard nodes on the CPU, which onnxruntime cannot capture.
            entry = BackendConfig(OURS, cuda_graph=not emulator.is_active())
            run = entry.open(prepared.get_model_path(entry), prepared.feed, "cuda", None)
            run()  # captures the graph; on the emulator, the next run replays the regions
            if emulator.is_active():
                timelines[case.name] = record_on_emulator(run, Path(log.name))
            else:
                timelines[case.name] = record_with_cupti(run)
            write_json(timelines, arguments.json)
            print(f"{case.name}: {len(timelines[case.name])} kernels")


if __name__ == "__main__":
    main()
