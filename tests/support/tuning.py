"""Tuning with given times, so that no test depends on the machine's speed."""

from onnxopt.custom_ops.cuda.planning.tuned_choices import get_gpu_key, get_kernel_version
from onnxopt.custom_ops.support.tuning_records import (
    TuningRecord,
    get_bucket,
    join_signatures,
    serialize_nodes,
)
from onnxopt.tuning.harness import Timer


class ScriptedTimer(Timer):
    """Each comparison takes `step` seconds and the next table of times; the last one repeats."""

    def __init__(self, *tables, step=0):
        self.tables, self.step, self.compared = tables, step, []

    def now(self):
        return self.step * len(self.compared)

    def compare_on_gpu(self, runs, seconds, before_run):
        before_run()
        return self.compare(runs, seconds)

    def compare_models(self, runs):
        return self.compare(runs, 0)

    def compare(self, runs, seconds):
        for run in runs.values():
            run()
        table = self.tables[min(len(self.compared), len(self.tables) - 1)]
        self.compared.append(list(runs))
        return {name: table.get(name, 100) for name in runs}


def make_kernel_record(spec, gpu, size, choice, **changes):
    fields = {
        "kind": "kernel",
        "device": get_gpu_key(gpu),
        "op": join_signatures([spec]),
        "context": "",
        "threads": 0,
        "sizes": get_bucket(size),
        "version": get_kernel_version(spec, gpu, choice) or "none",
        "choice": choice,
        "microseconds": {choice: 1.0},
        "measured_at": "2000-01-01T00:00:00+00:00",
        "measured_on": "nothing: made up for a test",
        "nodes": serialize_nodes([spec]),
    }
    return TuningRecord(**fields | changes)
