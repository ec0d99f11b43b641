"""Reading and writing model files."""

import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnxopt.custom_ops.schema import DOMAIN, OPS, OPSET_VERSION, Embedding, WithWeight
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.io import wire
from onnxopt.io.external_data import DataFiles
from onnxopt.rewrites.ir import protos
from onnxopt.rewrites.ir.limits import make_nesting_error, require_within_limits
from onnxopt.rewrites.ir.weight_store import (
    ALIGNMENT,
    FileRegion,
    WeightStore,
    belongs_in_store,
    get_external_entries,
    get_store,
    get_stored_region,
    is_external,
    set_data,
    set_external_location,
)
from onnxopt.rewrites.regions.conversion import inline_regions

PathLike = str | os.PathLike[str]
ModelSource = PathLike | onnx.ModelProto

MAX_SINGLE_FILE_BYTES = 2**31 - 1  # protobuf's limit
MAX_DUPLICATED_BYTES = 2**20
MAX_INLINE_CUDA_WEIGHT_BYTES = 32 * 2**20  # small beside the host memory of any CUDA process


def load_model(source: ModelSource, *, external_data: bool = True) -> onnx.ModelProto:
    """A ModelProto is returned as it is, so callers must not change the result.

    Without `external_data`, no large weight is read, even from the model's own file.
    """
    model = source if isinstance(source, onnx.ModelProto) else _read_without_weights(Path(source))
    if not (model.ir_version and model.opset_import and model.graph.output):
        raise _make_format_error(describe_source(source))
    opset_version = max(
        (entry.version for entry in model.opset_import if entry.domain == DOMAIN), default=0
    )
    # A file that onnxruntime saved imports every registered domain, at version 1000 if unused.
    if opset_version > OPSET_VERSION and any(protos.iter_op_calls(model)):
        raise OnnxoptError(
            f"{describe_source(source)} uses op set {opset_version} of {DOMAIN}, "
            f"and this release has {OPSET_VERSION}.\n"
            "Upgrade onnxopt, or optimize the original model again."
        )
    if external_data and not isinstance(source, onnx.ModelProto):
        files = DataFiles(Path(source))
        for tensor in filter(is_external, protos.iter_tensors(model)):
            set_data(tensor, files.get_region(tensor).read())
    return model


def open_model(source: ModelSource, store: WeightStore) -> onnx.ModelProto:
    """`load_into_store`, for tools that work node by node: regions are replaced by their nodes."""
    return inline_regions(load_into_store(source, store))


def load_into_store(source: ModelSource, store: WeightStore) -> onnx.ModelProto:
    """Loads a model with external weights, which are copied to `store` unless they are in one."""
    model = load_model(source, external_data=False)
    require_within_limits(model)
    locate: Callable[[onnx.TensorProto], FileRegion] = get_stored_region
    if not isinstance(source, onnx.ModelProto):
        locate = DataFiles(Path(source)).get_region
    elif get_store(source):
        return source
    else:
        model = protos.copy(source)

    for tensor in protos.iter_weights(model):
        if not is_external(tensor):
            if belongs_in_store(tensor, len(data := tensor.raw_data)):
                store.put(tensor, [data])
        elif belongs_in_store(tensor, (region := locate(tensor)).length):
            store.put(tensor, region.iter_chunks())
    for tensor in filter(is_external, protos.iter_tensors(model)):
        if get_external_entries(tensor).get("location") != store.location:
            set_data(tensor, locate(tensor).read())
    return protos.copy(model)  # a message keeps the memory of what was cleared from it


def describe_source(source: ModelSource) -> str:
    return "The model" if isinstance(source, onnx.ModelProto) else os.fspath(source)


def list_data_files(source: ModelSource) -> set[Path]:
    """The files, other than its own, that a model's weights are in."""
    if isinstance(source, onnx.ModelProto):
        return set()
    tensors = filter(is_external, protos.iter_tensors(load_model(source, external_data=False)))
    files = DataFiles(Path(source))
    return {files.get_region(tensor).file for tensor in tensors} - {Path(source).resolve()}


def _read_without_weights(path: Path) -> onnx.ModelProto:
    try:
        if path.exists() and not path.is_file():
            raise OnnxoptError(f"{path} is a directory, a pipe or a device. Give a model file.")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return wire.parse_without_weights(data)
    except OSError as error:
        raise OnnxoptError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (DecodeError, ValueError) as error:  # an empty file cannot be mapped
        raise (
            make_nesting_error() if "depth" in str(error).lower() else _make_format_error(str(path))
        ) from error


def _make_format_error(name: str) -> OnnxoptError:
    return OnnxoptError(f"{name} is not an ONNX model, or is truncated. Export or fetch it again.")


def require_writable(path: PathLike, source: ModelSource | None = None) -> None:
    """Fail before any long work, and never let the path replace the weights of `source`."""
    if Path(path).exists() and not Path(path).is_file():
        raise OnnxoptError(f"{path} is a directory or a device. Give a file name.")
    if source is not None and Path(path).resolve() in list_data_files(source):
        raise OnnxoptError(f"{path} holds the input model's weights. Give another file name.")
    with make_temp_directory(Path(path).parent):
        pass


def save_model(model: onnx.ModelProto, path: PathLike, *, external_data: bool = False) -> None:
    """Replace the file in one step, so that a failure leaves the old one whole.

    The weights go in a second file if `external_data` asks for it, if one file cannot hold them,
    or if it would hold them twice.
    """
    target = Path(path)
    with make_temp_directory(target.parent) as temp_directory:
        external_data = external_data or _has_duplicated_weights(model)
        files = _write_files(model, temp_directory / target.name, external_data)
        for file in files:
            fsync_path(file)
            if target.exists():
                shutil.copymode(target, file)
        for file in files:
            file.replace(target.with_name(file.name))
            fsync_path(target.parent)  # or a power failure could keep the model and lose its data


def needs_external_data_on_cuda(model: onnx.ModelProto) -> bool:
    """Whether a single file would leave too much in host memory once the model is on a GPU.

    onnxruntime never frees a weight that a fused node repacks and uploads itself. The library can
    release the pages of external data, which is mapped, but not those of an inline weight.
    """
    op_types = {name for name, op in OPS.items() if issubclass(op, WithWeight | Embedding)}
    nodes = (node for node in protos.iter_fused_nodes(model) if node.op_type in op_types)
    names = {node.input[WithWeight.WEIGHT_INPUT] for node in nodes}
    weights = (tensor for tensor in protos.iter_weights(model) if tensor.name in names)
    byte_count = sum(wire.get_total_length([_get_data(tensor)]) for tensor in weights)
    return byte_count > MAX_INLINE_CUDA_WEIGHT_BYTES


@contextmanager
def materialize_file(source: ModelSource) -> Iterator[str]:
    """A path for onnxruntime, which needs less memory for a file than for bytes."""
    if not isinstance(source, onnx.ModelProto):
        yield os.fspath(source)
    elif store := get_store(source):
        directory = store.file.parent
        with (
            _report_write_errors(directory),
            tempfile.NamedTemporaryFile(dir=directory, suffix=".onnx") as file,
        ):
            file.write(source.SerializeToString())
            file.flush()
            yield file.name
    else:
        with make_temp_directory(Path(tempfile.gettempdir())) as temp_directory:
            yield str(_write_files(source, temp_directory / "model.onnx", external_data=False)[-1])


@contextmanager
def make_temp_directory(directory: Path) -> Iterator[Path]:
    with (
        _report_write_errors(directory),
        tempfile.TemporaryDirectory(dir=directory, prefix=".onnxopt-") as name,
    ):
        yield Path(name)


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OnnxoptError(
            f"Cannot write in {directory.absolute()}: {error.strerror}.\n"
            "Check that the directory exists, is writable and has free space."
        ) from error


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_files(model: onnx.ModelProto, path: Path, external_data: bool) -> list[Path]:
    """Return the files in the order in which to publish them: the model itself comes last."""
    if (
        not external_data
        and wire.get_total_length(segments := wire.serialize_message(model))
        <= MAX_SINGLE_FILE_BYTES
    ):
        with path.open("wb") as file:
            file.writelines(chunk for segment in segments for chunk in _iter_chunks(segment))
        return [path]

    model, locations = protos.copy(model), []
    offsets: dict[bytes, int] = {}  # by the hash of what is there
    with path.open("wb") as file:
        for tensor in protos.iter_weights(model):
            segment = _get_data(tensor)
            if belongs_in_store(tensor, length := wire.get_total_length([segment])):
                if (key := _hash_segment(segment)) not in offsets:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    offsets[key] = file.tell()
                    file.writelines(_iter_chunks(segment))
                locations.append((tensor, offsets[key], length))
    digest = hashlib.sha256(b"".join(offsets))
    # Named by content, so that it never replaces data that an existing model still needs.
    name = f"{path.name}.{digest.hexdigest()[:12]}.data".encode(errors="replace").decode()
    data = path.rename(path.with_name(name))
    for tensor, offset, length in locations:
        set_external_location(tensor, data.name, offset, length)
    path.write_bytes(model.SerializeToString())
    return [data, path] if locations else [path]


def _has_duplicated_weights(model: onnx.ModelProto) -> bool:
    """Branches that share a weight each need their own, but can share external data."""
    if not any(graph.initializer for graph in protos.iter_subgraphs(model.graph.node)):
        return False
    sizes = [
        (_hash_segment(data), wire.get_total_length([data]))
        for data in map(_get_data, protos.iter_weights(model))
    ]
    return sum(size for _, size in sizes) - sum(dict(sizes).values()) > MAX_DUPLICATED_BYTES


def _get_data(tensor: onnx.TensorProto) -> wire.Segment:
    return get_stored_region(tensor) if is_external(tensor) else tensor.raw_data


def _hash_segment(segment: wire.Segment) -> bytes:
    digest = hashlib.sha256()
    for chunk in _iter_chunks(segment):
        digest.update(chunk)
    return digest.digest()


def _iter_chunks(segment: wire.Segment) -> Iterable[bytes]:
    return [segment] if isinstance(segment, bytes) else segment.iter_chunks()
