"""What both ends know of the bundle. The host reads this before onnxopt is installed there."""

import hashlib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent.parent
BUNDLE = CHECKOUT / ".gpu-bundle"
HOST_PYTHON = "3.12"

ONNXRUNTIME_ARCHIVE, WHEEL_ARCHIVE = "onnxruntime.tar.xz", "wheels.tar.xz"
SKELETONS, TINY_SKELETONS = "skeletons", "tiny-skeletons"  # directories
SKELETON_SUFFIX = ".skeleton.xz"
SOURCE_DIGEST = "sources.sha256"

WHEEL_SOURCES = ("onnxopt", "rewrites", "custom_ops", "CMakeLists.txt", "pyproject.toml")


def hash_sources(checkout: Path = CHECKOUT) -> str:
    """Changes whenever the packed wheel goes out of date."""
    digest = hashlib.sha256()
    for top in (checkout / name for name in WHEEL_SOURCES):
        for path in sorted([top, *top.rglob("*")]):
            name = path.relative_to(checkout)
            generated = any(part.startswith((".", "__pycache__")) for part in name.parts)
            if path.is_file() and not generated:
                digest.update(bytes(name) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
