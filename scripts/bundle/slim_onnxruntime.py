"""Shrink onnxruntime-gpu's wheel to what a Hopper GPU needs: about a quarter of its size."""

import lzma
import re
import struct
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxopt.custom_ops.cuda.jit.toolkit import find_toolkit, run_tool
from onnxopt.custom_ops.support.errors import OnnxoptError

KEPT_ARCH = 90
UNUSED = ("capi/libonnxruntime.so*", "capi/*tensorrt*.so")  # the C API, and a provider

# A fatbin is this header and then its images, each of which starts with the second header.
FATBIN_HEADER = struct.Struct("<I2xHQ")  # magic, bytes of header, bytes of images
IMAGE_HEADER = struct.Struct("<4xIQ12xI")  # bytes of header, bytes of code, architecture
FATBIN_MAGIC = 0xBA55ED50
INCOMPATIBLE_ARCH = 75
MIN_INSPECTED_BYTES = 100_000

# The library repeats itself over long distances, which only a large dictionary can use.
XZ_FILTERS = [
    {"id": lzma.FILTER_X86},
    {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 128 * 2**20},
]


def write_slim_archive(wheel: Path, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as temp_directory, zipfile.ZipFile(wheel) as contents:
        site = Path(temp_directory)
        contents.extractall(site)
        for pattern in UNUSED:
            for path in (site / "onnxruntime").glob(pattern):
                path.unlink()
        provider = site / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
        library = bytearray(provider.read_bytes())
        blank_other_architectures(library, find_fatbin_section(provider), is_bfloat16_attention)
        provider.write_bytes(library)
        with (
            lzma.open(archive, "wb", filters=XZ_FILTERS) as compressed,
            tarfile.open(fileobj=compressed, mode="w|") as tar,
        ):
            for path in sorted(site.iterdir()):
                tar.add(path, path.name)


def find_fatbin_section(library: Path) -> range:
    sections = run_tool(["readelf", "--sections", "--wide", library])
    match = re.search(r"\.nv_fatbin\s+PROGBITS\s+\w+ (\w+) (\w+)", sections)
    if not match:
        raise OnnxoptError(f"{library.name} holds no GPU code.\nName another onnxruntime release.")
    offset, size = (int(number, 16) for number in match.groups())
    return range(offset, offset + size)


def is_bfloat16_attention(fatbin: bytearray) -> bool:
    """These kernels are large, and the suite runs onnxruntime only in float16 and float32."""
    if len(fatbin) < MIN_INSPECTED_BYTES:
        return False
    with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
        file.write(fatbin)
        file.flush()
        kernels = run_tool([find_toolkit().find_tool("cuobjdump"), "--list-text", file.name])
    return "flash_fwd" in kernels and "bfloat16_t" in kernels and "half_t" not in kernels


def blank_other_architectures(
    library: bytearray, section: range, is_unused: Callable[[bytearray], bool]
) -> None:
    """Zeros compress to nothing, and every fatbin stays at the address that the code expects.

    An unused fatbin keeps only a header for another GPU, so that launching it is a clean error.
    """
    position = section.start
    while position + FATBIN_HEADER.size <= section.stop:
        magic, header_size, size = FATBIN_HEADER.unpack_from(library, position)
        if magic != FATBIN_MAGIC:
            position += 8  # padding between fatbins
            continue
        body = slice(position + header_size, position + header_size + size)
        kept = b"".join(image for arch, image in iter_images(library[body]) if arch == KEPT_ARCH)
        if kept:  # otherwise the GPU needs the PTX of an older architecture
            library[body] = kept.ljust(size, b"\0")
            struct.pack_into("<Q", library, position + 8, len(kept))
            if is_unused(library[position : body.start + len(kept)]):
                header = bytearray(kept[: IMAGE_HEADER.unpack_from(kept)[0]])
                struct.pack_into("<Q", header, 8, len(kept) - len(header))
                struct.pack_into("<I", header, IMAGE_HEADER.size - 4, INCOMPATIBLE_ARCH)
                library[body] = header.ljust(size, b"\0")
        position = body.stop


def iter_images(body: bytearray) -> Iterator[tuple[int, bytearray]]:
    start = 0
    while start < len(body):
        header_size, code_size, arch = IMAGE_HEADER.unpack_from(body, start)
        yield arch, body[start : start + header_size + code_size]
        start += header_size + code_size
