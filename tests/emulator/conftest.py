import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin


@pytest.fixture(scope="package")
def get_gpu_worker():
    """`get_gpu_worker(arch)(function, *arguments)` runs in a process with that emulated GPU."""
    workers = {}

    def get_worker(arch, **variables):
        key = (arch, *variables.items())
        if key not in workers:
            workers[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with mock.patch.dict(os.environ, emulator.environment(arch) | variables):
                workers[key].submit(int).result()  # the process starts with its first task
        return lambda *call, **options: workers[key].submit(*call, **options).result()

    yield get_worker
    for worker in workers.values():
        worker.shutdown()


@pytest.fixture
def run_emulated(get_gpu_worker):
    return get_gpu_worker("sm_90")


@pytest.fixture(scope="package")
def features_fatbin():
    return compile_fatbin((Path(__file__).parent / "kernels" / "features.cu").read_text(), "sm_90")
