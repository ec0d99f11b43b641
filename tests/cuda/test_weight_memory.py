"""The memory that weights occupy on CUDA. Releasing host pages must never change their contents."""

import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans
from onnxopt.custom_ops.schema import Format
from onnxopt.io.models import list_data_files, load_model, save_model
from tests.cuda import jobs
from tests.cuda.harness import GpuProcess, assert_matches
from tests.support.conv import ConvCase, make_conv_spec, make_square_window
from tests.support.linear import LinearCase, make_linear_spec
from tests.support.lstm import LstmCase, make_lstm_spec

LINEAR = make_linear_spec(512, 256, dtype="f16")
CASES = {
    "linear": lambda: LinearCase(LINEAR),
    "linear_int8": lambda: LinearCase(make_linear_spec(512, 256, dtype="f16", format="int8")),
    "linear_fp8": lambda: LinearCase(make_linear_spec(512, 256, dtype="f16", format="fp8")),
    "conv": lambda: ConvCase(make_conv_spec(128, 128, make_square_window(3), dtype="f16")),
    "conv_int8": lambda: ConvCase(
        make_conv_spec(128, 128, make_square_window(3), dtype="f16", format=Format.INT8)
    ),
    "lstm": lambda: LstmCase(make_lstm_spec(128, 128, dtype="f16")),
}

Array = NDArray[Any]


@pytest.fixture(scope="module")
def gpu(gpu_for) -> GpuProcess:
    gpu = gpu_for("sm_90", allow_other_arch=True)
    gpu.apply(compile_plans, [LINEAR], gpu.arch)
    return gpu


def get_weight(model: onnx.ModelProto) -> Array:
    [weight] = (tensor for tensor in model.graph.initializer if tensor.name == "weight")
    return numpy_helper.to_array(weight)


def measure_resident_weight_bytes(path: Path, weight_bytes: int) -> int:
    """Reads the RSS of the only mapping of the data file that is large enough for the weight."""
    session = jobs.create_session(path, jobs.create_options())
    [data_file] = list_data_files(path)
    pattern = rf"{re.escape(str(data_file))}\nSize: +(\d+) kB.*?\nRss: +(\d+) kB"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)
    del session
    [resident_kib] = (int(rss) for size, rss in mappings if int(size) * 1024 >= weight_bytes)
    return resident_kib * 1024


@pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs /proc/self/pagemap")
@pytest.mark.parametrize("name", CASES)
def test_external_weight_is_not_resident_after_load(gpu, tmp_path, name):
    case, path = CASES[name](), tmp_path / "model.onnx"
    model = case.make_model()
    save_model(model, path, external_data=True)
    gpu.apply(compile_plans, [case.spec], gpu.arch)
    resident_bytes = gpu.apply(measure_resident_weight_bytes, path, get_weight(model).nbytes)
    assert resident_bytes <= 2 * mmap.PAGESIZE


def add_weight_consumers(model: onnx.ModelProto) -> None:
    """A second fused node reads the weight at load, and a standard node on the host in each run."""
    graph, f16 = model.graph, onnx.TensorProto.FLOAT16
    graph.node.append(graph.node[0])
    graph.node[1].name, graph.node[1].input[2], graph.node[1].output[0] = "second", "x2", "y2"
    graph.node.append(helper.make_node("Gather", ["weight", "indices"], ["gathered"]))
    graph.node[2].metadata_props.add(key="layer_ann", value="host")
    graph.input.append(helper.make_tensor_value_info("x2", f16, None))
    graph.input.append(helper.make_tensor_value_info("indices", onnx.TensorProto.INT64, None))
    graph.output.extend(
        helper.make_tensor_value_info(name, f16, None) for name in ("y2", "gathered")
    )


def run_and_save_optimized(path: Path, optimized_path: Path, feed: dict[str, Array]) -> list[Array]:
    options = jobs.create_options()
    options.optimized_model_filepath = str(optimized_path)
    return jobs.create_session(path, options).run(None, feed)


@pytest.mark.parametrize("external_data", [False, True])
def test_weight_is_unchanged_for_other_consumers(gpu, tmp_path, external_data):
    case, path, optimized_path = LinearCase(LINEAR), tmp_path / "in.onnx", tmp_path / "out.onnx"
    model, feed = case.make_model(), case.make_feed(2)
    weight = get_weight(model)
    add_weight_consumers(model)
    save_model(model, path, external_data=external_data)
    full_feed = feed | {"x2": feed["x"], "indices": np.arange(len(weight))}
    first, second, gathered = gpu.apply(run_and_save_optimized, path, optimized_path, full_feed)
    assert_matches(case, feed, first)
    assert_matches(case, feed, second)
    np.testing.assert_array_equal(gathered, weight)
    np.testing.assert_array_equal(get_weight(load_model(optimized_path)), weight)


def create_user_buffer(weight: Array, storage: str, path: Path) -> Array:
    if storage == "heap":
        return weight.copy()
    # One page in the middle differs from the file, in which every other page is correct.
    modified = slice(weight.size // 2, weight.size // 2 + 8)
    stored = weight.flatten()
    stored[modified] = 0
    stored.tofile(path)
    buffer = np.memmap(path, weight.dtype, {"private": "c", "shared": "r+"}[storage])
    buffer[modified] = weight.ravel()[modified]
    return buffer.reshape(weight.shape)


def run_sessions_sharing_buffer(
    model: onnx.ModelProto, feed: dict[str, Array], storage: str, path: Path
) -> tuple[Array, list[Array]]:
    buffer = create_user_buffer(get_weight(model), storage, path)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(buffer)
    assert value.data_ptr() == buffer.ctypes.data
    options = jobs.create_options()
    options.add_initializer("weight", value)
    sessions = [jobs.create_session(model.SerializeToString(), options) for _ in range(2)]
    return np.array(buffer), [session.run(None, feed)[0] for session in sessions]


@pytest.mark.parametrize("storage", ["heap", "private", "shared"])
def test_user_owned_initializer_is_unchanged(gpu, tmp_path, storage):
    case = LinearCase(LINEAR)
    model, feed = case.make_model(), case.make_feed(2)
    buffer, outputs = gpu.apply(
        run_sessions_sharing_buffer, model, feed, storage, tmp_path / "weight"
    )
    np.testing.assert_array_equal(buffer, get_weight(model))
    for output in outputs:
        assert_matches(case, feed, output)


def load_with_small_arena(model: bytes, config_entries: dict[str, str]) -> str:
    """The error message, if loading fails with an arena smaller than the weight."""
    try:
        jobs.create_session(model, jobs.create_options(config_entries), gpu_mem_limit=2**16)
    except Exception as error:  # onnxruntime's errors cannot be pickled
        return str(error)
    return ""


def run_with_config(model: bytes, config_entries: dict[str, str], feed: dict[str, Array]) -> Array:
    return jobs.create_session(model, jobs.create_options(config_entries)).run(None, feed)[0]


def test_device_allocator_for_initializers_bypasses_the_arena(gpu):
    case, config_entries = (
        LinearCase(LINEAR),
        {"session.use_device_allocator_for_initializers": "1"},
    )
    model, feed = case.make_model().SerializeToString(), case.make_feed(2)
    assert "Available memory" in gpu.apply(load_with_small_arena, model, {})
    assert gpu.apply(load_with_small_arena, model, config_entries) == ""
    assert_matches(case, feed, gpu.apply(run_with_config, model, config_entries, feed))
