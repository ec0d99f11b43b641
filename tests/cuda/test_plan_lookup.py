"""Which plans are written for a GPU, and which of them the op library loads."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import onnxopt
from onnxopt.custom_ops.cuda import device
from onnxopt.custom_ops.cuda.device import Gpu
from onnxopt.custom_ops.cuda.gpu_spec import get_default_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning import kernel_cache as plans
from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans, make_plan, select_plans
from onnxopt.custom_ops.cuda.planning.tuned_choices import make_candidate_plan
from onnxopt.custom_ops.emulator import MULTIPROCESSORS_VARIABLE
from onnxopt.custom_ops.schema import Direction
from onnxopt.custom_ops.support.cache import VARIANT_VARIABLE
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.library_loader import get_library_path
from onnxopt.runtime import devices
from tests.cuda import harness, jobs, lstm_builds
from tests.cuda.harness import ON_HARDWARE, Tf32Case, make_forced_plan
from tests.support.linear import make_linear_spec
from tests.support.lstm import LstmCase, make_lstm_spec

LINEAR = make_linear_spec(64, 64, dtype="f16")
H100_SXM = Gpu("NVIDIA H100", "sm_90", 132, 1980, (13, 0))
H100_PCIE = Gpu("NVIDIA H100 PCIe", "sm_90", 114, 1755, (13, 0))
L4 = Gpu("NVIDIA L4", "sm_89", 58, 2040, (13, 0))


@pytest.fixture
def start_emulator(tmp_path, monkeypatch):
    """Starts emulated GPUs that share one cache, in `tmp_path`."""
    if ON_HARDWARE:
        pytest.skip("needs an emulated GPU")
    started = []

    def start(arch, sm_count):
        monkeypatch.setenv(MULTIPROCESSORS_VARIABLE, str(sm_count))
        started.append(harness.GpuProcess(arch, tmp_path))
        assert started[-1].sm_count == sm_count
        return started[-1]

    yield start
    for gpu in started:
        gpu.close()


@pytest.fixture
def mock_host(tmp_path, monkeypatch):
    """Mocks the driver with the given GPUs, and nvcc with an empty image."""
    (image := tmp_path / "image").touch()
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path / "cache"))
    for module in "custom_ops.cuda.planning.kernel_cache", "api.build":
        monkeypatch.setattr(
            f"onnxopt.{module}.compile_all", lambda sources, *_: [image] * len(sources)
        )

    def set_gpus(*gpus):
        monkeypatch.setattr(device, "count_gpus", lambda: len(gpus))
        for module in device, devices:
            monkeypatch.setattr(module, "get_gpu", dict(enumerate(gpus)).get)

    return set_gpus


def list_plan_directories(root: Path) -> set[str]:
    return {str(path.parent.relative_to(root)) for path in root.rglob("*.plan")}


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_lstm_plans_without_gpu_fit_every_sm_count(arch, dtype):
    default = get_default_gpu_spec(arch)
    for hidden_size in 100, 256, 512, 1024:
        for direction in Direction.FORWARD, Direction.BIDIRECTIONAL:
            spec = make_lstm_spec(hidden_size, hidden_size, 2, direction, dtype)
            selected = select_plans([spec], arch, gpus=[])
            by_sm_count = {p.gpu.sm_count: p for p in selected if p.signature == spec.signature}
            default_plan = by_sm_count[default.sm_count]
            min_sm_count = spec.direction_count * -(-hidden_size // 32)
            for sm_count in range(min_sm_count, default.sm_count + 1):
                matches = (by_sm_count[r.start] for r in default_plan.fallbacks if sm_count in r)
                plan = next(matches, default_plan)
                for route in plan.routes + plan.routes_3xtf32:
                    slice_count = -(-hidden_size // route.kernel.settings["units"])
                    assert spec.direction_count * slice_count <= sm_count, (
                        spec.signature,
                        sm_count,
                    )
                signatures = {p.signature for p in selected if p.gpu == default}
                assert {dependency.signature for dependency in plan.dependencies} <= signatures


def test_bidirectional_lstm_is_persistent_on_l4(start_emulator):
    case, gpu = (
        LstmCase(make_lstm_spec(16, 512, 1, "bidirectional", "f16")),
        start_emulator("sm_89", 58),
    )
    feed = case.make_feed(2, 1)
    default_plan = make_plan(case.spec, get_default_gpu_spec("sm_89"))
    gpu.install(default_plan, compile_fatbin("", "sm_89"))
    with pytest.raises(jobs.SessionCreationFailed, match=r"sm_89 with 58 SMs.*has no kernel"):
        gpu.call(jobs.run_each, case.make_model(), [feed])

    emulated_l4 = replace(L4, name="emulator")
    for plan in select_plans([case.spec], "sm_89", gpus=[emulated_l4]):
        if plan != default_plan:
            gpu.install(plan)
    [outputs] = gpu.call(jobs.run_for_all_outputs, case.make_model(), [feed])
    lstm_builds.assert_matches(case, feed, outputs)
    assert [
        launch.cooperative for launch in gpu.read_launches() if "lstm_mma" in launch.kernel
    ] == [True]


def test_launcher_prefers_plan_next_to_library_over_cached_fallback(start_emulator, tmp_path):
    case, gpu = (
        LstmCase(make_lstm_spec(16, 512, 1, "bidirectional", "f16")),
        start_emulator("sm_89", 58),
    )
    default_plan, fallback = (
        make_plan(case.spec, get_default_gpu_spec("sm_89").with_sm_count(count))
        for count in (128, 58)
    )
    gpu.install(fallback)
    plans.write_plan(default_plan, gpu.compile(default_plan), tmp_path / "override/kernels")
    library = shutil.copy(get_library_path(), tmp_path / "override")
    gpu.call(jobs.run_each, case.make_model(), [case.make_feed(1, 1)], library=library)
    assert (
        gpu.read_launches()[-1].kernel
        == default_plan.kernels[0].symbol
        != fallback.kernels[0].symbol
    )


def test_launcher_loads_plan_for_its_sm_count_from_shared_cache(start_emulator):
    case, small, other = Tf32Case(LINEAR), start_emulator("sm_80", 56), start_emulator("sm_80", 57)
    small_gpu_spec = get_default_gpu_spec("sm_80").with_sm_count(56)
    small.install(
        replace(make_forced_plan(LINEAR, "sm_80", "mma_16x32_split4"), gpu=small_gpu_spec)
    )
    other.install(make_forced_plan(LINEAR, "sm_80", "mma_64x64"))
    for gpu, variant in (small, "mma_16x32_split4"), (other, "mma_64x64"):
        gpu.check(case, [case.make_feed(3)])
        gpu.assert_launched([f"onnxopt_linear_{variant}"])


def test_session_plans_for_its_device_id(mock_host, tmp_path, monkeypatch):
    mock_host(H100_SXM, H100_PCIE)
    monkeypatch.setattr("onnxopt.runtime.sessions._preload_cuda_libraries", lambda: None)
    monkeypatch.setattr("onnxopt.runtime.sessions._open_session", lambda *_: None)
    onnxopt.session(Tf32Case(LINEAR).make_model(), provider_options={"device_id": "1"})
    assert list_plan_directories(tmp_path / "cache/kernels") == {"sm_90/114_sms"}
    assert not plans.list_missing_plans([LINEAR], H100_PCIE)
    assert plans.list_missing_plans([LINEAR], H100_SXM) == [LINEAR.signature]


def test_library_path_plans_for_every_gpu(mock_host, tmp_path):
    mock_host(H100_SXM, L4, H100_PCIE)
    onnxopt.library_path(Tf32Case(LINEAR).make_model())
    expected = {"sm_90", "sm_90/114_sms", "sm_89/58_sms"}
    assert list_plan_directories(tmp_path / "cache/kernels") == expected


@pytest.mark.parametrize("gpus", [(), (L4,)])
def test_build_covers_every_sm_count(mock_host, tmp_path, gpus):
    mock_host(*gpus)
    model = LstmCase(make_lstm_spec(16, 512, 1, "bidirectional", "f16")).make_model()
    manifest = onnxopt.build(model, tmp_path / "build", arch="sm_89")
    assert onnxopt.check_build(model, tmp_path / "build", arch="sm_89") == manifest
    sm_counts = [32, 44, 64, *(gpu.sm_count for gpu in gpus)]
    expected = {"sm_89", *(f"sm_89/{count}_sms" for count in sm_counts)}
    assert list_plan_directories(tmp_path / "build/kernels") == expected


def prepare_with_variant(variant: str) -> None:
    os.environ[VARIANT_VARIABLE] = variant
    compile_plans([LINEAR], "sm_80")


def test_forced_variant_does_not_affect_other_processes(start_emulator):
    case, forced, other = Tf32Case(LINEAR), start_emulator("sm_80", 8), start_emulator("sm_80", 8)
    other.install(make_forced_plan(LINEAR, "sm_80", "mma_64x64"))
    forced.apply(prepare_with_variant, "mma_16x32_split4")
    for gpu, variant in (forced, "mma_16x32_split4"), (other, "mma_64x64"):
        gpu.check(case, [case.make_feed(3)])
        gpu.assert_launched([f"onnxopt_linear_{variant}"])
    with pytest.raises(jobs.SessionCreationFailed, match="not a kernel variant's name"):
        other.check(case, [], environment={VARIANT_VARIABLE: "../kernels"})


def test_forced_variant_does_not_replace_tuning_candidate(monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "mma_16x32_split4")
    plan = make_candidate_plan(LINEAR, get_default_gpu_spec("sm_80"), "mma_64x64")
    assert [kernel.name for kernel in plan.kernels] == ["mma_64x64"]


def test_compile_plans_rejects_malformed_variant_name(mock_host, monkeypatch):
    monkeypatch.setenv(VARIANT_VARIABLE, "../kernels")
    with pytest.raises(OnnxoptError, match="not a kernel variant's name"):
        compile_plans([make_lstm_spec(8, 8)], "sm_80")
