"""What differs in the CUDA plugin provider: streams have no resources, and options no device_id."""

import os
from pathlib import Path
from typing import Any
from unittest import mock

import onnxruntime
import pytest
from numpy.typing import NDArray

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.toolkit import find_cxx, run_tool
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.support.library_loader import get_library_path
from onnxopt.runtime.binding import Binding
from onnxopt.runtime.graph_session import GraphSession
from tests.cuda import jobs
from tests.cuda.harness import ON_HARDWARE, GpuProcess, Tf32Case, assert_matches
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec

SPEC = make_linear_spec(136, 136, "add.column.f32,add.tensor.f32")
# Rounding operands to TF32 gives a relative error near 2e-4, and 3xTF32 one near 1e-7.
MIN_TF32_ERROR = 1e-5

Feed = dict[str, NDArray[Any]]


@pytest.fixture(scope="module")
def gpu(gpu_for) -> GpuProcess:
    gpu = gpu_for("sm_90", allow_other_arch=True)
    gpu.install(make_plan(SPEC, get_gpu_spec(gpu.arch)))
    return gpu


@pytest.fixture(scope="module")
def mock_library(tmp_path_factory) -> Path:
    library = tmp_path_factory.mktemp("mock") / "libplugin_stream_mock.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,nodelete"]
    flags += [f"-I{Path(__file__).parents[2] / 'custom_ops'}"]
    flags += [f'-DONNXOPT_LIBRARY="{get_library_path()}"']
    source = Path(__file__).with_name("plugin_stream_mock.cpp")
    run_tool([find_cxx(), *flags, source, "-ldl", "-o", library])
    return library


def detect_tf32(
    library: Path,
    config_entries: dict[str, str],
    provider_options: dict[str, str],
    resources_by_run: list[bool],
) -> list[bool]:
    """For each run, whether its result has the error of TF32."""
    case = LinearCase(SPEC)
    feed = case.make_feed(9)  # with fewer rows, float32 always has its full accuracy
    options = jobs.create_options(config_entries, library)
    session = jobs.create_session(
        case.make_model().SerializeToString(), options, **provider_options
    )
    errors = []
    for has_resources in resources_by_run:
        with mock.patch.dict(os.environ, MOCK_STREAM_RESOURCES=str(int(has_resources))):
            errors.append(
                compute_relative_error(session.run(None, feed)[0], case.compute_expected(feed))
            )
    assert max(errors) < 1e-3
    return [error > MIN_TF32_ERROR for error in errors]


@pytest.mark.parametrize(
    ("config_entries", "expected"),
    [
        ({}, True),
        ({"ep.cuda.use_tf32": "0"}, False),
        ({"ep.cuda.use_tf32": "False"}, False),
        ({"use_tf32": "0"}, False),
        ({"ep.cuda.use_tf32": "1", "use_tf32": "0"}, True),
    ],
)
def test_stream_without_resources_follows_config_entries(
    gpu, mock_library, config_entries, expected
):
    assert gpu.apply(detect_tf32, mock_library, config_entries, {}, [False]) == [expected]


def test_reported_use_tf32_applies_to_later_runs_without_resources(gpu, mock_library):
    assert gpu.apply(detect_tf32, mock_library, {}, {"use_tf32": "0"}, [True, False]) == [False] * 2


def test_reported_use_tf32_overrides_config_entries(gpu, mock_library):
    assert gpu.apply(detect_tf32, mock_library, {"ep.cuda.use_tf32": "0"}, {}, [True]) == [True]


def run_graph_session(model: bytes, feeds: list[Feed]) -> list[NDArray[Any]]:
    session = jobs.create_session(model, jobs.create_options(), enable_cuda_graph="1")
    session.get_provider_options = lambda: {"CUDAExecutionProvider": {"enable_cuda_graph": "1"}}
    graph_session = GraphSession(session, max_graphs=1)
    return [graph_session.run(None, feed)[0] for feed in feeds]


def test_graph_session_needs_no_device_id_option(gpu):
    case = Tf32Case(SPEC)
    feeds = [case.make_feed(3) for _ in range(3)]
    outputs = gpu.apply(run_graph_session, case.make_model().SerializeToString(), feeds)
    for feed, output in zip(feeds, outputs, strict=True):
        assert_matches(case, feed, output)
    if not ON_HARDWARE:
        assert gpu.read_launches()[-1].replayed


def record_bound_devices(model: bytes, feed: Feed, device_id: int) -> set[tuple[str, int]]:
    session = jobs.create_session(model, jobs.create_options(), device_id=device_id)
    session.get_provider_options = lambda: {"CUDAExecutionProvider": {}}
    create_value = onnxruntime.OrtValue.ortvalue_from_numpy
    with mock.patch.object(onnxruntime.OrtValue, "ortvalue_from_numpy", wraps=create_value) as spy:
        Binding(session, feed).run()
    return {call.args[1:] for call in spy.call_args_list}


def test_binding_uses_session_gpu_when_no_option_is_reported(gpu, monkeypatch):
    monkeypatch.setenv(emulator.DEVICES_VARIABLE, "2")
    gpu.close()  # the next child process has the second emulated device
    case, device_id = Tf32Case(SPEC), 0 if ON_HARDWARE else 1
    try:
        devices = gpu.apply(
            record_bound_devices,
            case.make_model().SerializeToString(),
            case.make_feed(3),
            device_id,
        )
    finally:
        gpu.close()
    assert devices == {("cuda", device_id)}
