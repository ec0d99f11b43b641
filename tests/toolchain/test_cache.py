import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from onnxopt.custom_ops.support.cache import get_cache_root, get_or_build
from onnxopt.custom_ops.support.errors import OnnxoptError


def build_directory(directory):
    """Sleeps so that processes overlap. Each build appends to a log in the cache."""
    directory.mkdir()
    for name in "ab":
        (directory / name).write_text(name * 100)
        time.sleep(0.02)
    with (get_cache_root() / "builds").open("a") as build_log:
        build_log.write("x")


def read_entry(_=None):
    return {
        path.name: path.read_text()
        for path in get_or_build("kind", "entry", build_directory).iterdir()
    }


CONTENT = {"a": "a" * 100, "b": "b" * 100}


def test_cache_builds_and_repairs_entry_once_across_processes(empty_cache):
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as processes:
        for builds in "x", "xx":
            assert list(processes.map(read_entry, range(9))) == [CONTENT] * 9
            assert (empty_cache / "builds").read_text() == builds
            (empty_cache / "kind/entry/a").write_text("corrupt")


CORRUPTIONS = {
    "changed": lambda entry: (entry / "a").write_text("A" * 100),
    "cut short": lambda entry: os.truncate(entry / "b", 7),
    "file gone": lambda entry: (entry / "a").unlink(),
    "file renamed": lambda entry: (entry / "b").rename(entry / "c"),
    "now a file": lambda entry: (shutil.rmtree(entry), entry.touch()),
    "now a broken link": lambda entry: (shutil.rmtree(entry), entry.symlink_to("nowhere")),
    "seal gone": lambda entry: entry.with_suffix(".seal").unlink(),
    "seal corrupt": lambda entry: entry.with_suffix(".seal").write_bytes(b"\xff"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_cache_rebuilds_corrupt_entry(empty_cache, corruption):
    read_entry()
    CORRUPTIONS[corruption](empty_cache / "kind/entry")
    assert read_entry() == read_entry() == CONTENT
    assert (empty_cache / "builds").read_text() == "xx"


def test_cache_discards_interrupted_build(empty_cache):
    def interrupt_build(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_or_build("kind", "entry", interrupt_build)
    assert [path for path in (empty_cache / "kind").iterdir() if path.suffix != ".lock"] == []
    assert read_entry() == CONTENT


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "/x", "a/b", "a\n", "a\0", "a" * 201])
def test_cache_rejects_key_outside_its_directory(empty_cache, name):
    for key in ("kind", name), (name, "entry"):
        with pytest.raises(ValueError, match="not a valid cache entry name"):
            get_or_build(*key, build_directory)
    assert not empty_cache.exists()


def test_cache_write_error_names_variable(empty_cache):
    empty_cache.touch()
    with pytest.raises(OnnxoptError, match="Set ONNXOPT_CACHE_DIR"):
        read_entry()
