"""The CUDA launcher: kernel selection, tensor staging, CUDA graphs and plan validation."""

import re
import shutil

import numpy as np
import pytest
from onnx import helper

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import GATHER_KERNEL
from onnxopt.custom_ops.support.library_loader import get_library_path
from tests.cuda import jobs
from tests.cuda.harness import (
    FLOAT32_TOLERANCE,
    ON_HARDWARE,
    PDL_VARIABLE,
    Tf32Case,
    assert_matches,
    emulator_only,
)
from tests.support.linear import LinearCase, compute_relative_error, make_linear_spec

SQUARE = make_linear_spec(136, 136, "add.column.f32,add.tensor.f32")
UNALIGNED = make_linear_spec(45, 45, "add.column.f16,add.tensor.f16", dtype="f16")
HINT = r"onnxopt\.session\(model\) or onnxopt\.library_path\(model\)"


def install_default_plan(gpu, spec):
    plan = make_plan(spec, get_gpu_spec(gpu.arch))
    gpu.install(plan)
    return plan


def get_routed_kernel(routes, rows):
    return [route for route in routes if route.first_size <= rows][-1].kernel.symbol


def make_chain_model(case, length):
    """Repeats the node with its output as the next input and residual, so buffers are reused."""
    model = case.make_model()
    [node] = model.graph.node
    del model.graph.node[:], model.graph.input[1:]
    names = ["x", *(f"between_{index}" for index in range(1, length)), "y"]
    for index in range(length):
        node.name, node.output[0] = f"linear_{index}", names[index + 1]
        node.input[2] = node.input[4] = names[index]
        model.graph.node.append(node)
    element_type = case.spec.output_type.onnx_type
    shape = ["rows", case.spec.out_features]
    model.graph.value_info.extend(
        helper.make_tensor_value_info(name, element_type, shape) for name in names[1:-1]
    )
    return model


def compute_chain_error(case, length, x, actual):
    for _ in range(length):
        x = case.compute_expected({"x": x, "operand_1": x})
    return compute_relative_error(actual, x)


def test_launcher_selects_route_by_row_count(gpu):
    plan, case = install_default_plan(gpu, SQUARE), Tf32Case(SQUARE)
    row_counts = [1, plan.routes[1].first_size - 1, plan.routes[1].first_size]
    gpu.check(case, [case.make_feed(rows) for rows in row_counts])
    gpu.assert_launched([get_routed_kernel(plan.routes, rows) for rows in row_counts])


def test_launcher_selects_3xtf32_without_use_tf32(gpu):
    plan, case = install_default_plan(gpu, SQUARE), LinearCase(SQUARE)
    gpu.check(case, [case.make_feed(3), case.make_feed(600)], FLOAT32_TOLERANCE, use_tf32=0)
    gpu.assert_launched([get_routed_kernel(plan.routes_3xtf32, rows) for rows in (3, 600)])


def test_launcher_skips_launch_for_zero_rows(gpu):
    install_default_plan(gpu, SQUARE)
    case = Tf32Case(SQUARE)
    gpu.check(case, [case.make_feed(0), case.make_feed(3, 0)])
    gpu.assert_launched([])


@pytest.mark.sanitize
@pytest.mark.parametrize("spec", [SQUARE, UNALIGNED], ids=["vectorized", "scalar"])
def test_launcher_broadcasts_operands(gpu, spec):
    install_default_plan(gpu, spec)
    case, n = Tf32Case(spec), spec.out_features
    feeds = [
        case.make_feed(3, 5, operand_shape=(5, n)),
        case.make_feed(3, 5, operand_shape=(3, 1, n)),
        case.make_feed(3, 5, operand_shape=(3, 5, 1)),
        case.make_feed(3, 5, operand_shape=()),
        case.make_feed(1, 5, operand_shape=(4, 5, n)),
        case.make_feed(2, 1, 3, operand_shape=(2, 1, 4, 1, n)),
    ]
    gpu.check(case, feeds)


@pytest.mark.parametrize("guard_size", [1, 4096], ids=["misaligned", "aligned"])
@pytest.mark.parametrize("spec", [SQUARE, UNALIGNED], ids=["vectorized", "scalar"])
def test_launcher_keeps_guard_bands_of_bound_output(gpu, spec, guard_size):
    install_default_plan(gpu, spec)
    case = Tf32Case(spec)
    feed = case.make_feed(5)
    guarded = gpu.call(
        jobs.run_with_guard_bands, case.make_model(), feed, feed["operand_1"], guard_size
    )
    assert_matches(case, feed, guarded[guard_size:-guard_size].reshape(5, -1))
    assert (guarded[:guard_size] == 7).all() and (guarded[-guard_size:] == 7).all()


def test_launcher_splits_rows_across_launches(gpu):
    plan, case = make_plan(UNALIGNED, get_gpu_spec(gpu.arch)), Tf32Case(UNALIGNED)
    path = gpu.install(plan)
    path.write_text(re.sub(r"launch_rows \d+", "launch_rows 256", path.read_text()))
    gpu.check(case, [case.make_feed(515)])
    gpu.assert_launched([GATHER_KERNEL, *[get_routed_kernel(plan.routes, 515)] * 3])


@pytest.mark.parametrize("use_graph", [0, 1], ids=["stream", "graph"])
@pytest.mark.parametrize("spec", [SQUARE, UNALIGNED], ids=["direct", "staged"])
def test_launcher_orders_dependent_kernels_in_stream_and_graph(gpu, spec, use_graph):
    install_default_plan(gpu, spec)
    case = LinearCase(spec)
    feeds = [{"x": case.make_feed(70)["x"]} for _ in range(5)]
    results = gpu.call(
        jobs.run_with_io_binding,
        make_chain_model(case, 4),
        feeds,
        feeds[0]["x"],
        enable_cuda_graph=use_graph,
    )
    for feed, actual in zip(feeds, results, strict=True):
        assert compute_chain_error(case, 4, feed["x"], actual) < 1e-3


def test_pdl_variable_accepts_0_and_1_and_rejects_off(gpu):
    install_default_plan(gpu, UNALIGNED)
    case = LinearCase(UNALIGNED)
    for value in "0", "1":
        gpu.check(case, [case.make_feed(5)], environment={PDL_VARIABLE: value})
    with pytest.raises(jobs.SessionCreationFailed, match=f"{PDL_VARIABLE}=off is invalid"):
        gpu.check(case, [case.make_feed(5)], environment={PDL_VARIABLE: "off"})


@emulator_only
def test_pdl_variable_sets_launch_attribute(gpu):
    install_default_plan(gpu, UNALIGNED)
    case = LinearCase(UNALIGNED)
    for value, uses_pdl in ("0", False), ("1", gpu.arch != "sm_80"):
        gpu.check(case, [case.make_feed(9)], environment={PDL_VARIABLE: value})
        assert [launch.dependent for launch in gpu.read_launches()] == [uses_pdl] * 2


def test_launcher_concurrent_runs_are_bitwise_equal(gpu):
    install_default_plan(gpu, UNALIGNED)
    case = LinearCase(UNALIGNED)
    feeds = [case.make_feed(rows) for rows in (1, 40, 130, 7)]
    results = gpu.call(jobs.run_concurrently, case.make_model(), feeds * 4)
    for index, actual in enumerate(results):
        assert_matches(case, feeds[index % 4], actual)
        np.testing.assert_array_equal(actual, results[index % 4])


@pytest.mark.skipif(ON_HARDWARE, reason="a real GPU has one architecture")
def test_launcher_runs_on_gpu_with_less_shared_memory(gpu_for):
    gpu, case = gpu_for("sm_86"), LinearCase(make_linear_spec(200, 264, dtype="f16"))
    for name in ("mma_16x32_split4", "mma_128x256"):
        gpu.force_variant(case.spec, name)
        gpu.check(case, [case.make_feed(20)])


def test_launcher_finds_plans_through_each_cache_variable(gpu_for, tmp_path):
    gpu, case = gpu_for("sm_80"), Tf32Case(SQUARE)
    install_default_plan(gpu, SQUARE)
    (tmp_path / ".cache").mkdir()
    (tmp_path / ".cache/onnxopt").symlink_to(gpu.cache_directory)
    for variables in (
        {"ONNXOPT_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path / ".cache"},
        {"ONNXOPT_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": tmp_path},
    ):
        gpu.check(case, [case.make_feed(1)], environment=variables)
    gpu.close()


def test_launcher_finds_plans_next_to_library(gpu_for, tmp_path):
    gpu, case = gpu_for("sm_80"), Tf32Case(SQUARE)
    install_default_plan(gpu, SQUARE)
    shutil.copytree(gpu.cache_directory / "kernels", tmp_path / "kernels")
    library = shutil.copy(get_library_path(), tmp_path)
    no_cache = {"ONNXOPT_CACHE_DIR": tmp_path / "absent"}
    gpu.check(case, [case.make_feed(1)], environment=no_cache, library=library)


def test_launcher_ignores_plan_for_other_arch(gpu_for, tmp_path):
    gpu, case = gpu_for("sm_80"), LinearCase(make_linear_spec(5, 3))
    (tmp_path / "image").write_text("never read")
    gpu.install(make_plan(case.spec, get_gpu_spec("sm_110")), tmp_path / "image")
    with pytest.raises(
        jobs.SessionCreationFailed, match=f"GPU is an {gpu.arch}.*linear-f32.*{HINT}"
    ):
        gpu.check(case, [])


PLAN_CORRUPTIONS = [
    ("onnxopt_plan ", "onnxopt_plan 9", "another onnxopt release"),
    ("-k136", "-k135", "expected 'linear-"),
    (r"arch sm_\d+", "arch sm_75", "expected 'sm_"),
    ("image ", "image ../", "expected a name"),
    ("image ", "image absent", "missing or corrupt"),
    (" bytes ", " bytes 1", "missing or corrupt"),
    ("weight_run 4", "weight_run 9", "weight_run=9 is not in"),
    ("set launch_rows", "set other", "launch_rows is missing"),
    ("set launch_rows", "set weight_run", "set twice"),
    ("threads ", "threads 9999999999999999999", r"threads=9{19}\d+ is not an integer in"),
    (r"cluster \d", "cluster 0", "cluster=0 is not an integer in"),
    (r"cluster_rows \d+", "cluster_rows 64x", "cluster_rows=64x is not an integer in"),
    ("gather onnxopt", "gather absent", "find kernel absent_gather"),
    ("\nroute 1 ", "\nroute 2 ", "route=2 is not an integer in"),
    ("\nroute 1 onnxopt", "\nroute 1 absent", "unknown kernel"),
    ("\nroute .*", "", "expected 'route'"),
    ("\nexact_route .*", "", "lacks exact_route"),
    ("\nend", "", "expected 'end'"),
    ("\nend", "\nend end", "unexpected 'end' after 'end'"),
]


@pytest.mark.parametrize(("pattern", "replacement", "message"), PLAN_CORRUPTIONS)
def test_launcher_rejects_corrupt_plan(gpu_for, pattern, replacement, message):
    gpu = gpu_for("sm_80")
    path = gpu.install(make_plan(SQUARE, get_gpu_spec(gpu.arch)))
    path.write_text(re.sub(pattern, replacement, path.read_text()))
    with pytest.raises(jobs.SessionCreationFailed, match=f"{message}.*{HINT}"):
        gpu.check(LinearCase(SQUARE), [])
