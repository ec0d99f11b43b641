"""Explicit CUDA graphs, capture modes, ordering between streams, and call counts."""

import ctypes
import os
import random
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from onnxopt.custom_ops import emulator
from tests.emulator import driver
from tests.emulator.driver import CudaError, call_api, call_for_output
from tests.emulator.test_driver import begin_capture, end_capture, make_empty_kernel_ptx

# CUgraphEdgeData: from_port, to_port, type, then reserved bytes.
DEFAULT_EDGE, PROGRAMMATIC_EDGE = (0, 0, 0), (1, 0, 1)
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)
NON_BLOCKING = 1
# *output = *input + 1, with the read before griddepcontrol.wait.
INCREMENT_PTX = """.version 8.0
.target sm_90
.address_size 64
.entry increment(.param .u64 input, .param .u64 output) {
  .reg .b64 %rd<2>; .reg .b32 %r<1>;
  ld.param.u64 %rd0, [input]; ld.param.u64 %rd1, [output];
  ld.global.u32 %r0, [%rd0];
  griddepcontrol.wait;
  add.s32 %r0, %r0, 1;
  st.global.u32 [%rd1], %r0;
  ret;
}"""


class KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra_kernel_and_context", c_void_p * 3),
    )


def make_params(*arguments, grid=1, kernel=None):
    """Describe `increment` if there are arguments, otherwise an empty kernel."""
    source = (INCREMENT_PTX, "increment") if arguments else (make_empty_kernel_ptx(), "empty")
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    kernel = kernel or driver.get_function(*source)
    return byref(KernelNodeParams(kernel, (grid, 1, 1), (1, 1, 1), 0, pointers))


def create_graph():
    return call_for_output("cuGraphCreate", 0)


def add_node(graph, *arguments, dependencies=(), **options):
    array = (c_void_p * len(dependencies))(*dependencies)
    params = make_params(*arguments, **options)
    return call_for_output("cuGraphAddKernelNode_v2", graph, array, c_size_t(len(array)), params)


def add_edge(graph, source, target, edge=DEFAULT_EDGE):
    data = bytes(edge).ljust(8, b"\0")
    call_api("cuGraphAddDependencies_v2", graph, byref(source), byref(target), data, c_size_t(1))


def set_attribute(node, attribute, value):
    call_api("cuGraphKernelNodeSetAttribute", node, attribute, (c_uint * 16)(value, 1, 1))


def instantiate_graph(graph, flags=0):
    return call_for_output("cuGraphInstantiateWithFlags", graph, c_uint64(flags))


def update_node(executable, node, *arguments, **options):
    params = make_params(*arguments, **options)
    call_api("cuGraphExecKernelNodeSetParams_v2", executable, node, params)


def launch_graph(executable, stream=None):
    call_api("cuGraphLaunch", executable, stream)


def upload_integers(*values):
    return [driver.upload(np.int32(value)) for value in values]


def download_integers(*pointers):
    return [int(driver.download(pointer, np.int32(0))) for pointer in pointers]


def run_shuffled_chain(seed):
    graph, buffers = create_graph(), upload_integers(*[0] * 9)
    indices = random.Random(seed).sample(range(8), 8)
    nodes = {index: add_node(graph, *buffers[index : index + 2]) for index in indices}
    for index in filter(None, indices):
        add_edge(graph, nodes[index - 1], nodes[index])
    executable = instantiate_graph(graph)
    call_api("cuGraphDestroy", graph)
    launch_graph(executable)
    return download_integers(*buffers)


@pytest.mark.parametrize("seed", range(3))
def test_graph_runs_nodes_in_dependency_order(run_emulated, seed):
    assert run_emulated(run_shuffled_chain, seed) == list(range(9))


def run_early_read(edges):
    """Node 2 reads the output of node 0 before its griddepcontrol.wait."""
    graph, (a, b, c) = create_graph(), upload_integers(0, 0, 0)
    nodes = add_node(graph, a, b), add_node(graph, a, c), add_node(graph, b, c)
    for (source, target), edge in edges.items():
        add_edge(graph, nodes[source], nodes[target], edge)
    driver.launch_kernel(driver.get_function(INCREMENT_PTX, "increment"), c, a, block=1)
    launch_graph(instantiate_graph(graph))
    return download_integers(c)


def test_programmatic_edge_enables_pdl_race_checks(run_emulated):
    edges = {(0, 1): PROGRAMMATIC_EDGE, (1, 2): PROGRAMMATIC_EDGE}
    with pytest.raises(CudaError, match=r"read before griddepcontrol\.wait"):
        run_emulated(run_early_read, edges)
    for pair in (0, 1), (1, 2), (0, 2):
        assert run_emulated(run_early_read, edges | {pair: DEFAULT_EDGE}) == [3]


def update_one_of_two_executables():
    graph, (a, b, c) = create_graph(), upload_integers(5, 0, 0)
    argument = c_void_p(b.value)
    node = add_node(graph, a, argument)
    updated, original = instantiate_graph(graph), instantiate_graph(graph)
    argument.value = c.value
    update_node(updated, node, b, argument)
    argument.value = None
    launch_graph(original)
    launch_graph(updated)
    return download_integers(b, c)


def test_update_copies_parameters_into_one_executable(run_emulated):
    assert run_emulated(update_one_of_two_executables) == [6, 7]


def launch_updated_attributes(log):
    graph, (a, b) = create_graph(), upload_integers(0, 0)
    nodes = add_node(graph, grid=2), add_node(graph), add_node(graph, a, b)
    set_attribute(nodes[0], driver.CLUSTER_DIMENSION, 2)
    set_attribute(nodes[1], driver.COOPERATIVE, 1)
    add_edge(graph, *nodes[:2])
    add_edge(graph, *nodes[1:], PROGRAMMATIC_EDGE)
    executable = instantiate_graph(graph)
    set_attribute(nodes[0], driver.CLUSTER_DIMENSION, 1)  # too late to affect the executable
    update_node(executable, nodes[0], grid=4)
    update_node(executable, nodes[1], grid=3)
    update_node(executable, nodes[2], b, a)
    with mock.patch.dict(os.environ, {emulator.LOG_VARIABLE: str(log)}):
        launch_graph(executable)


def test_update_keeps_attributes_and_edges(run_emulated, tmp_path):
    run_emulated(launch_updated_attributes, log := tmp_path / "log")
    assert [
        (launch.grid[0], launch.cluster[0], launch.cooperative, launch.dependent, launch.replayed)
        for launch in emulator.read_launches(log)
    ] == [(4, 2, False, False, True), (3, 1, True, False, True), (1, 1, False, True, True)]


def instantiate_edges(edges):
    graph = create_graph()
    nodes = [add_node(graph), add_node(graph), add_node(graph), add_node(create_graph())]
    for source, target, *edge in edges:
        add_edge(graph, nodes[source], nodes[target], *edge)
    instantiate_graph(graph)


@pytest.mark.parametrize(
    ("edges", "expected_error"),
    [
        *(
            ([(0, 1, edge)], "INVALID_VALUE: invalid edgeData")
            for edge in [(1, 0, 0), (0, 0, 1), (1, 1, 1), (3, 0, 1), (0, 0, 2)]
        ),
        ([(0, 1, (1, 0, 1, 0, 1))], "reserved bytes"),
        ([(0, 1, (2, 0, 1))], "from_port 2 is not implemented"),
        ([(0, 1), (0, 1, PROGRAMMATIC_EDGE)], "duplicate edge"),
        ([(0, 0)], "depends on itself"),
        ([(0, 3)], "does not belong"),
        ([(0, 1), (1, 2), (2, 1)], "cycle"),
        ([(0, 1)], "NOT_SUPPORTED: no path"),
        ([(0, 1), (0, 2)], "no path connects nodes 1 and 2"),
    ],
)
def test_graph_rejects_invalid_edges(run_emulated, edges, expected_error):
    with pytest.raises(CudaError, match=expected_error):
        run_emulated(instantiate_edges, edges)


def test_programmatic_edge_requires_pdl_support(get_gpu_worker):
    get_gpu_worker("sm_80")(instantiate_edges, [(0, 1), (1, 2)])
    with pytest.raises(CudaError, match="sm_80 has no programmatic dependent launch"):
        get_gpu_worker("sm_80")(instantiate_edges, [(0, 1, PROGRAMMATIC_EDGE)])


def check_invalid_calls():
    def assert_fails(expected_error, function, *arguments, **options):
        with pytest.raises(CudaError, match=expected_error):
            function(*arguments, **options)

    assert_fails("flags=1", call_for_output, "cuGraphCreate", 1)
    for attribute, error in (
        (driver.COOPERATIVE, "TOO_LARGE"),
        (driver.CLUSTER_DIMENSION, "multiple"),
    ):
        set_attribute(add_node(graph := create_graph(), grid=9999), attribute, 2)
        assert_fails(error, instantiate_graph, graph)

    module = call_for_output("cuModuleLoadData", make_empty_kernel_ptx().encode())
    kernel = call_for_output("cuModuleGetFunction", module, b"empty")
    graph_count = emulator.living_objects()["graphs"]
    node = add_node(graph := create_graph(), kernel=kernel)
    assert_fails("invalid grid size", add_node, graph, grid=0)
    assert_fails("duplicate dependency", add_node, graph, dependencies=[node, node])
    assert_fails("only for launches", set_attribute, node, driver.PROGRAMMATIC_SERIALIZATION, 1)
    assert_fails("invalid flags", instantiate_graph, graph, 2)
    launch_graph(executable := instantiate_graph(graph))
    assert_fails("invalid grid size", update_node, executable, node, grid=0)
    assert_fails("after instantiation", update_node, executable, add_node(graph))
    assert_fails("does not belong", update_node, executable, add_node(create_graph()))
    call_api("cuModuleUnload", module)
    assert_fails("was unloaded", launch_graph, executable)
    call_api("cuGraphDestroy", graph)
    call_api("cuGraphDestroy", create_graph())
    assert_fails("destroyed graph node", update_node, executable, node)
    assert_fails("destroyed graph", call_api, "cuGraphDestroy", graph)
    call_api("cuGraphExecDestroy", executable)
    assert_fails("destroyed executable", launch_graph, executable)
    assert_fails("destroyed executable", call_api, "cuGraphExecDestroy", executable)
    assert emulator.living_objects()["graphs"] == graph_count + 1

    call_api("cuEventDestroy_v2", event := call_for_output("cuEventCreate", 0))
    for name in "cuEventRecord", "cuEventSynchronize", "cuEventQuery", "cuEventDestroy_v2":
        assert_fails("INVALID_HANDLE.*destroyed event", call_api, name, event, None)
    assert_fails("destroyed event", call_api, "cuStreamWaitEvent", None, event, 0)
    assert_fails("invalid mode=3", call_api, "cuThreadExchangeStreamCaptureMode", byref(c_int(3)))


def test_driver_rejects_invalid_graph_calls_and_stale_handles(run_emulated):
    run_emulated(check_invalid_calls)


def synchronize_during_capture(mode):
    context, event = call_for_output("cuCtxGetCurrent"), call_for_output("cuEventCreate", 0)

    def run_thread():
        call_api("cuCtxSetCurrent", context)
        call_api("cuThreadExchangeStreamCaptureMode", byref(previous_mode := c_int(mode)))
        call_api("cuEventSynchronize", event)
        call_api("cuStreamSynchronize", call_for_output("cuStreamCreate", NON_BLOCKING))
        call_api("cuMemFree_v2", driver.allocate(4))
        return previous_mode.value

    stream = begin_capture()
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(run_thread)
    end_capture(stream)
    return result.result()


def test_thread_capture_mode_allows_calls_during_global_capture(run_emulated):
    for mode in RELAXED_MODE, THREAD_LOCAL_MODE:
        assert run_emulated(synchronize_during_capture, mode) == GLOBAL_MODE
    with pytest.raises(CudaError, match="CAPTURE_INVALIDATED"):
        run_emulated(synchronize_during_capture, GLOBAL_MODE)


def launch_on_two_streams(ordering):
    a, b, c = upload_integers(0, 0, 0)
    executables = []
    for output in b, c if ordering == "disjoint outputs" else b:
        add_node(graph := create_graph(), a, output)
        executables.append(instantiate_graph(graph))
    first, second = (call_for_output("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    event, early_event = (call_for_output("cuEventCreate", 0) for _ in range(2))
    call_api("cuEventRecord", early_event, first)
    launch_graph(executables[0], first)
    call_api("cuEventRecord", event, first)
    calls = {
        "event wait": ("cuStreamWaitEvent", second, event, 0),
        "event synchronization": ("cuEventSynchronize", event),
        "stream synchronization": ("cuStreamSynchronize", first),
        "device synchronization": ("cuCtxSynchronize",),
        "early event": ("cuStreamWaitEvent", second, early_event, 0),
        "wrong stream": ("cuStreamSynchronize", second),
    }
    if ordering in calls:
        call_api(*calls[ordering])
    executable = executables[0 if ordering == "same executable" else 1]
    launch_graph(executable, first if ordering == "same stream" else second)


@pytest.mark.parametrize(
    "ordering",
    [
        "event wait",
        "event synchronization",
        "stream synchronization",
        "device synchronization",
        "same executable",
        "same stream",
        "disjoint outputs",
    ],
)
def test_ordered_graph_launches_do_not_race(run_emulated, ordering):
    run_emulated(launch_on_two_streams, ordering)


@pytest.mark.parametrize("ordering", [None, "early event", "wrong stream"])
def test_unordered_graph_launches_race(run_emulated, ordering):
    with pytest.raises(CudaError, match=r"race.*graph launch on another stream"):
        run_emulated(launch_on_two_streams, ordering)


def count_ctypes_calls():
    """ctypes calls through libffi, which is either a shared object or part of _ctypes."""
    driver.load_driver()
    mapped_paths = re.findall(r"/\S*(?:libffi|_ctypes)\S*", Path("/proc/self/maps").read_text())
    callers = {Path(path) for path in mapped_paths} | {Path(sys.executable)}

    def count_calls():
        return sum((Counter(emulator.count_driver_calls(path)) for path in callers), Counter())

    initial_counts = count_calls()
    for _ in range(3):
        call_api("cuStreamQuery", None)
    upload_integers(0)
    return count_calls() - initial_counts, emulator.count_driver_calls(Path(__file__))


def test_call_counts_are_attributed_to_the_caller(run_emulated):
    expected_counts = {"cuStreamQuery": 3, "cuMemAlloc_v2": 1, "cuMemcpyHtoD_v2": 1}
    assert run_emulated(count_ctypes_calls) == (expected_counts, {})
