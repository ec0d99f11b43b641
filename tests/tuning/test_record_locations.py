"""Where tuning records are stored, and the import of those that were in the cache."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from onnxopt.custom_ops.support import tuning_records
from onnxopt.custom_ops.support.cache import VARIANT_VARIABLE
from onnxopt.custom_ops.support.tuning_records import (
    find_records,
    get_bucket,
    read_directory,
    save_record,
)

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "data/records_1"
KERNEL, FUSION = read_directory(SAMPLE_DIRECTORY)


@pytest.fixture(autouse=True)
def legacy_directory(records_directory, tmp_path, monkeypatch):
    monkeypatch.delenv(tuning_records.DIRECTORY_VARIABLE)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("ONNXOPT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning_records, "SHIPPED_DIRECTORY", tmp_path / "absent")
    return shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "cache/tuning")


def find_kernel_records():
    return find_records("kernel", KERNEL.device)


def test_records_survive_deleting_the_cache(tmp_path):
    assert find_kernel_records() == [KERNEL]
    shutil.rmtree(tmp_path / "cache")
    assert read_directory(tmp_path / "data/onnxopt/tuning") == [KERNEL, FUSION]
    assert find_kernel_records() == [KERNEL]


def test_import_keeps_the_originals_and_does_not_restore_deleted_records(legacy_directory):
    find_kernel_records()
    (tuning_records.get_user_directory() / "sample.jsonl").unlink()
    assert find_kernel_records() == []
    assert read_directory(legacy_directory) == [KERNEL, FUSION]


def test_records_that_an_earlier_release_adds_are_merged(legacy_directory):
    find_kernel_records()
    added = replace(KERNEL, sizes=get_bucket(2**20))
    (legacy_directory / "sample.jsonl").write_text(added.json_line)
    assert sorted(find_kernel_records(), key=lambda record: record.sizes) == [KERNEL, added]


def test_unwritable_data_directory_reads_records_from_the_cache(tmp_path):
    (tmp_path / "data").touch()  # unlike a permission, this stops root too
    assert find_kernel_records() == [KERNEL]


def test_tuning_directory_variable_disables_the_import(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning_records.DIRECTORY_VARIABLE, str(tmp_path / "project"))
    assert find_kernel_records() == [] and not (tmp_path / "project").exists()


def test_concurrent_imports_and_saves_lose_nothing(legacy_directory):
    (legacy_directory / "sample.jsonl").rename(legacy_directory / "sm-90-132-multiprocessors.jsonl")
    added = [replace(KERNEL, sizes=get_bucket(2**exponent)) for exponent in range(20, 36)]
    with ProcessPoolExecutor(4, multiprocessing.get_context("fork")) as pool:
        [path] = set(pool.map(save_record, added))
    assert sorted(path.read_text().splitlines()) == sorted(
        r.json_line for r in (KERNEL, FUSION, *added)
    )


def test_records_of_a_forced_variant_stay_separate(monkeypatch):
    forced = replace(KERNEL, measured_at="2999-01-01T00:00:00+00:00")
    monkeypatch.setenv(VARIANT_VARIABLE, "mma_64x64")
    save_record(forced)
    assert find_kernel_records() == [forced]
    monkeypatch.delenv(VARIANT_VARIABLE)
    assert find_kernel_records() == [KERNEL]
