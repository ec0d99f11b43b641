"""Running optimized models in onnxruntime."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, TypedDict, Unpack, overload

import onnx
import onnxruntime

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.device import Gpu, load_driver
from onnxopt.custom_ops.cuda.jit.compiler import parse_arch
from onnxopt.custom_ops.cuda.planning.kernel_cache import compile_plans
from onnxopt.custom_ops.nodes import is_fused
from onnxopt.custom_ops.support.errors import OnnxoptError, format_one_line
from onnxopt.custom_ops.support.library_loader import get_library_path
from onnxopt.io.directories import list_model_files
from onnxopt.io.models import ModelSource, describe_source, load_model, materialize_file
from onnxopt.rewrites.ir.protos import iter_nodes, list_kernel_specs
from onnxopt.runtime.devices import Device, DeviceName, list_supported_gpus, select_device
from onnxopt.runtime.graph_session import MAX_GRAPHS, GraphSession
from onnxopt.runtime.upcast import restore_interface, upcast_model

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


class LoadFailed(OnnxoptError):
    """onnxruntime rejected a model."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name} does not load in onnxruntime: {self.reason}"


def library_path(model: ModelSource | None = None, *, arch: str | None = None) -> str:
    """Get the op library, for `SessionOptions.register_custom_ops_library`.

    Args:
        model: If given, the CUDA kernels that it needs and the cache lacks are compiled.
        arch: Compile for every GPU of this architecture. Default: for each of this machine's GPUs,
            since the session may name any `device_id`.

    Returns:
        The path of the shared library.

    Raises:
        OnnxoptError: A model, an argument or the environment is invalid.
    """
    if load_driver():
        _preload_cuda_libraries()
    if model is not None and arch:
        parse_arch(arch)
        compile_kernels(model, arch, portable=True)
    elif model is not None:
        gpus = list_supported_gpus()
        if not gpus:
            select_device()  # warns if a GPU is present
        for gpu_arch in dict.fromkeys(gpu.arch for gpu in gpus):
            compile_kernels(model, gpu_arch, gpus=gpus)
    return str(get_library_path())


def session_options(model: ModelSource | None = None) -> onnxruntime.SessionOptions:
    """Get options with the op library registered, for a library that creates its own sessions.

    Args:
        model: A model, or a directory of them. If given, the CUDA kernels that it needs and the
            cache lacks are compiled.

    Returns:
        New options, which may serve any number of sessions.

    Raises:
        OnnxoptError: The model or the environment is invalid.
    """
    sources: Sequence[ModelSource | None] = [model]
    if isinstance(model, str | os.PathLike) and Path(model).is_dir():
        sources = [Path(model, name) for name in list_model_files(Path(model))]
    for source in sources:
        library_path(source)
    options = onnxruntime.SessionOptions()
    _register_library(options)
    return options


@cache
def _preload_cuda_libraries() -> None:
    """onnxruntime does not find those that pip installed, and would then run on the CPU."""
    if not emulator.is_active() and CUDA_PROVIDER in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()


def compile_kernels(
    model: ModelSource,
    arch: str,
    progress: Callable[[int, int], None] | None = None,
    *,
    gpus: Sequence[Gpu] | None = None,
    portable: bool = False,
) -> None:
    if specs := list_kernel_specs(load_model(model, external_data=False)):
        compile_plans(specs, arch, progress, gpus=gpus, portable=portable)


class _SessionSettings(TypedDict, total=False):
    device: DeviceName
    threads: int | None
    options: onnxruntime.SessionOptions | None
    provider_options: Mapping[str, str] | None
    library: bool


@overload
def session(
    model: ModelSource, *, cuda_graph: Literal[False] = False, **settings: Unpack[_SessionSettings]
) -> onnxruntime.InferenceSession: ...


@overload
def session(
    model: ModelSource,
    *,
    cuda_graph: Literal[True],
    max_graphs: int = MAX_GRAPHS,
    **settings: Unpack[_SessionSettings],
) -> GraphSession: ...


def session(
    model: ModelSource,
    *,
    device: DeviceName = "auto",
    threads: int | None = None,
    options: onnxruntime.SessionOptions | None = None,
    provider_options: Mapping[str, str] | None = None,
    library: bool = True,
    cuda_graph: bool = False,
    max_graphs: int = MAX_GRAPHS,
) -> onnxruntime.InferenceSession | GraphSession:
    """Open a model with the op library registered and its kernels compiled.

    Args:
        model: A path, or an `onnx.ModelProto`, which is not modified.
        device: "cpu", "cuda", or "auto" for a supported GPU if there is one.
        threads: The CPU thread count. Default: onnxruntime's.
        options: Session options, to which the library is added.
        provider_options: Options of the CUDA provider, such as `device_id`.
        library: With False, fused nodes run as their ONNX definitions.
        cuda_graph: Whether runs replay one CUDA graph for each set of input shapes.
        max_graphs: The maximum number of such graphs.

    Returns:
        An `InferenceSession`, or with `cuda_graph` a `GraphSession`.

    Raises:
        OnnxoptError: The model does not load on the device. Unlike a plain `InferenceSession`, this
            never falls back to another device.
    """
    provider_options = dict(provider_options or {})
    selected_device = select_device(device, int(provider_options.get("device_id", 0)))
    if cuda_graph and not selected_device.gpu:
        raise OnnxoptError("cuda_graph needs a GPU, and this session is on the CPU. Leave it out.")
    if cuda_graph:
        provider_options["enable_cuda_graph"] = "1"
    options = options or onnxruntime.SessionOptions()
    if threads is not None:
        options.intra_op_num_threads = threads
    if library:
        _register_library(options)
    if library and selected_device.gpu:
        compile_kernels(model, selected_device.gpu.arch, gpus=[selected_device.gpu])
    elif library:
        # This validates them. The library cannot see a newer op set, op or attribute.
        list_kernel_specs(load_model(model, external_data=False))
    name = describe_source(model)
    if selected_device.kind == "emulator":
        layers = "cpu(host);gpu(device)"
        options.add_session_config_entry("session.layer_assignment_settings", layers)
        model = _assign_standard_nodes_to_host(model)
    elif selected_device.gpu:
        _preload_cuda_libraries()
    inference_session = _open_session(model, name, options, selected_device, provider_options)
    return GraphSession(inference_session, max_graphs) if cuda_graph else inference_session


def _register_library(options: onnxruntime.SessionOptions) -> None:
    """Options may be reused, and onnxruntime rejects a second registration."""
    try:
        options.get_session_config_entry("onnxopt.library")
    except RuntimeError:
        options.register_custom_ops_library(str(get_library_path()))
        options.add_session_config_entry("onnxopt.library", "registered")


def _open_session(
    model: ModelSource,
    name: str,
    options: onnxruntime.SessionOptions,
    device: Device,
    provider_options: dict[str, str],
) -> onnxruntime.InferenceSession:
    provider = CUDA_PROVIDER if device.gpu else CPU_PROVIDER
    provider_error = OnnxoptError(
        "onnxruntime's CUDA provider does not load.\nRun `onnxopt doctor`, or use --device cpu."
    )
    if provider not in onnxruntime.get_available_providers():
        raise provider_error
    providers = [(provider, provider_options if device.gpu else {})]
    with materialize_file(model) as path:
        try:
            inference_session = onnxruntime.InferenceSession(
                path, options, providers, enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no common base class
            # Gives a better error for a missing or corrupt file.
            load_model(model, external_data=False)
            reason = str(error).rpartition(f"{path} failed:")[2]
            raise LoadFailed(name, format_one_line(reason)) from error
    if inference_session.get_providers()[0] != provider:
        raise provider_error
    return inference_session


def _assign_standard_nodes_to_host(source: ModelSource) -> onnx.ModelProto:
    """The emulator cannot run onnxruntime's own CUDA kernels, which come without PTX.

    A node stays on the CPU only if that has a kernel for its type, so 16-bit ones are upcast.
    """
    original, model = load_model(source), onnx.ModelProto()
    if all(map(is_fused, original.graph.node)):
        return original
    model.CopyFrom(upcast_model(original, keep_fused=True))
    restore_interface(model, original)
    for node in iter_nodes(model):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        # Or a subgraph would follow its If to the host.
        layer = "device" if is_fused(node) else "host"
        onnx.helper.set_metadata_props(node, metadata | {"layer_ann": layer})
    return model
