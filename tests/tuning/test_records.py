import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxopt
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit import compiler
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.custom_ops.cuda.planning.launch_plan import apply_tuned_choices
from onnxopt.custom_ops.cuda.planning.tuned_choices import (
    PREFETCH_OFF,
    PREFETCH_ON,
    get_gpu_key,
    get_kernel_version,
    get_prefetch_version,
    get_tuned_choices,
    make_candidate_plan,
    override_prefetch,
)
from onnxopt.custom_ops.support import tuning_records
from onnxopt.custom_ops.support.errors import OnnxoptError
from onnxopt.custom_ops.support.tuning_records import (
    get_bucket,
    join_signatures,
    read_directory,
    save_record,
)
from onnxopt.tuning.decisions import get_fusion_version
from tests.support.builder import Builder
from tests.support.linear import make_linear_spec
from tests.support.tuning import make_kernel_record

GPU = get_gpu_spec("sm_90")
SPEC = make_linear_spec(256, 512, "", dtype="f16")
# Never modelled for few rows.
TILE_128X192, TILE_128X256 = (
    "wgmma_128x192_cooperative",
    "wgmma_128x256_cooperative",
)


def get_kernel_name(size):
    return [r.kernel.name for r in make_plan(SPEC, GPU).routes if r.first_size <= size][-1]


def write_records(path, *records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(record.json_line + "\n" for record in records))


def list_stale_records(directory):
    """The records that today's planners would not use."""

    def is_current(record):
        arch, sm_count = re.fullmatch(r"(sm_\d+), (\d+) \w+", record.device).groups()
        gpu, specs = (
            replace(get_gpu_spec(arch), sm_count=int(sm_count)),
            record.specs,
        )
        if record.kind == "kernel":
            version = get_kernel_version(specs[0], gpu, record.choice)
        else:
            version = get_fusion_version(specs, gpu)
        return (record.device, record.op, record.version) == (
            get_gpu_key(gpu),
            join_signatures(specs),
            version,
        )

    return [record for record in read_directory(directory) if not is_current(record)]


@pytest.fixture
def header(tmp_path, monkeypatch):
    """A GEMM header, in a copy of the kernel sources that planning now reads."""
    for name in "cuda/kernels", "common":
        shutil.copytree(compiler.INCLUDE_ROOT / name, tmp_path / "include" / name)
    monkeypatch.setattr(compiler, "INCLUDE_ROOT", tmp_path / "include")
    return tmp_path / "include/cuda/kernels/common/ptx.cuh"


@pytest.mark.skipif(
    not tuning_records.SHIPPED_DIRECTORY.is_dir(), reason="no tuning records ship yet"
)
def test_shipped_records_are_current():
    assert read_directory(tuning_records.SHIPPED_DIRECTORY)
    assert not list_stale_records(tuning_records.SHIPPED_DIRECTORY), (
        "Tune these again on their GPU, or remove them."
    )


def test_record_goes_stale_on_code_change_but_not_on_comment(records_directory, header):
    kernel = make_kernel_record(SPEC, GPU, 8, TILE_128X192)
    fusion = replace(kernel, kind="fusion", version=get_fusion_version([SPEC], GPU))
    write_records(records_directory / "shipped.jsonl", kernel, fusion)
    header.write_text(header.read_text() + "\n// A comment.\n")
    assert not list_stale_records(records_directory)
    header.write_text(header.read_text() + "constexpr int kChanged = 1;\n")
    assert list_stale_records(records_directory) == [kernel, fusion]


@pytest.mark.parametrize(
    "change", [{"op": "linear-spelled-otherwise"}, {"choice": "gone", "microseconds": {"gone": 1}}]
)
def test_record_goes_stale_on_renamed_op_or_variant(records_directory, change):
    write_records(
        records_directory / "shipped.jsonl",
        record := replace(make_kernel_record(SPEC, GPU, 8, TILE_128X192), **change),
    )
    assert list_stale_records(records_directory) == [record]


def test_records_version_1_open():
    kernel, fusion = read_directory(Path(__file__).parent.parent / "data/records_1")
    assert (kernel.kind, kernel.sizes, kernel.choice) == ("kernel", (97, 128), "wgmma_64x64")
    assert (fusion.kind, fusion.threads, fusion.choice) == ("fusion", 2, "unfused")
    assert kernel.specs[0].in_features == fusion.specs[0].in_features == 256


def test_records_version_2_open():
    (record,) = read_directory(Path(__file__).parent.parent / "data/records_2")
    assert (record.kind, record.sizes, record.choice) == ("prefetch", (97, 128), PREFETCH_OFF)
    assert record.specs[0].in_features == 256


def make_prefetch_record(size, choice, **changes):
    fields = {"kind": "prefetch", "version": get_prefetch_version(SPEC, GPU)} | changes
    return make_kernel_record(SPEC, GPU, size, choice, **fields)


def test_only_prefetch_records_need_format_2():
    records = make_kernel_record(SPEC, GPU, 8, TILE_128X192), make_prefetch_record(8, PREFETCH_ON)
    assert [json.loads(record.json_line)["format"] for record in records] == [1, 2]


def test_prefetch_record_disables_only_its_bucket_and_keeps_kernel_source(records_directory):
    untuned = make_plan(SPEC, GPU)
    save_record(make_prefetch_record(128, PREFETCH_OFF))
    save_record(make_prefetch_record(8, PREFETCH_ON))
    save_record(make_prefetch_record(16, PREFETCH_OFF, version="old"))
    save_record(make_prefetch_record(2048, "unknown"))
    plan = make_plan(SPEC, GPU)
    assert plan.describe()[-1] == "L2 prefetch: 1-96, 129-1024 rows"
    assert plan.source == untuned.source


@given(st.dictionaries(st.integers(1, 2000).map(get_bucket), st.booleans()))
def test_override_prefetch_matches_set_of_sizes(enabled_by_bucket):
    expected, choices = set(range(1, 1025)), {}
    for (first, last), is_enabled in enabled_by_bucket.items():
        sizes = range(first, last + 1)
        choices[sizes] = PREFETCH_ON if is_enabled else PREFETCH_OFF
        expected = expected.union(sizes) if is_enabled else expected.difference(sizes)
    plan = override_prefetch(make_candidate_plan(SPEC, GPU, TILE_128X192), choices)
    assert [size for sizes in plan.prefetch_sizes for size in sizes] == sorted(expected)


@given(st.integers(1, 2**40))
def test_buckets_partition_sizes_with_bounded_width(size):
    first, last = get_bucket(size)
    assert first <= size <= last < 1.5 * first + 1
    assert get_bucket(first) == get_bucket(last) == (first, last)
    assert get_bucket(last + 1)[0] == last + 1


@given(st.sets(st.integers(2, 60)), st.dictionaries(st.integers(1, 60), st.integers(0, 2)))
def test_tuned_ranges_overlay_the_modelled_routes(boundaries, tuned_variants):
    variants = [type("Variant", (), {"name": str(number)})() for number in range(3)]
    modelled = {first: variants[first % 3] for first in (1, *boundaries)}
    tuned = {
        range(get_bucket(n)[0], get_bucket(n)[1] + 1): str(variant_index)
        for n, variant_index in tuned_variants.items()
    }
    routes = apply_tuned_choices(modelled, variants, tuned)
    for size in range(1, 70):
        modelled_name = modelled[max(first for first in modelled if first <= size)].name
        expected = next((name for sizes, name in tuned.items() if size in sizes), modelled_name)
        assert routes[max(first for first in routes if first <= size)].name == expected


def test_record_affects_only_its_bucket_and_gpu():
    before = [get_kernel_name(size) for size in (6, 9)]
    save_record(make_kernel_record(SPEC, GPU, 8, TILE_128X192))
    save_record(make_kernel_record(SPEC, replace(GPU, sm_count=114), 6, TILE_128X256))
    assert [get_kernel_name(size) for size in (6, 7, 8, 9)] == [
        before[0],
        TILE_128X192,
        TILE_128X192,
        before[1],
    ]


def test_explain_says_modelled_then_tuned_then_stale_then_tuned(header):
    b = Builder(17, "float16", sizes=[{"rows": 1}])
    model = b.build_case(b.op("MatMul", b.input("rows", 256), b.weight(256, 512))).model

    def get_explained_state():
        (node,) = onnxopt.explain(model, arch="sm_90").fused
        return node.tuning, f"{TILE_128X192}: 7-8" in " ".join(node.kernels)

    assert get_explained_state() == ("modelled", False)
    save_record(make_kernel_record(SPEC, GPU, 8, TILE_128X192))
    assert get_explained_state() == ("tuned", True)
    header.write_text(header.read_text() + "constexpr int kChanged = 1;\n")
    assert get_explained_state() == ("stale", False)
    save_record(make_kernel_record(SPEC, GPU, 8, TILE_128X192))
    assert get_explained_state() == ("tuned", True)


def test_record_cannot_inject_kernel_source():
    save_record(make_kernel_record(SPEC, GPU, 8, "x(); evil"))
    assert get_tuned_choices(SPEC, GPU) == ({}, "stale")
    assert "evil" not in make_plan(SPEC, GPU).source


def test_record_files_merge_in_any_order_and_user_records_win(
    records_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(tuning_records, "SHIPPED_DIRECTORY", tmp_path / "shipped")
    old, new = (
        make_kernel_record(SPEC, GPU, 8, TILE_128X256),
        make_kernel_record(SPEC, GPU, 8, TILE_128X192, measured_at="2001"),
    )
    newest_but_stale = replace(old, measured_at="2003", version="other")
    write_records(tmp_path / "shipped/h100.jsonl", replace(old, measured_at="2002"))
    assert get_kernel_name(8) == TILE_128X256
    for first, second in (old, new), (new, old):
        write_records(records_directory / "a.jsonl", first, newest_but_stale, first)
        write_records(records_directory / "b.jsonl", second)
        assert get_tuned_choices(SPEC, GPU) == ({range(7, 9): TILE_128X192}, "tuned")


def test_concurrent_saves_replace_records_without_loss(records_directory):
    record = make_kernel_record(SPEC, GPU, 1, TILE_128X192)
    bucket_records = [replace(record, sizes=get_bucket(2**power)) for power in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_record, [replace(each, version="old") for each in bucket_records]))
        list(pool.map(save_record, bucket_records))
    assert sorted(read_directory(records_directory), key=lambda each: each.sizes) == bucket_records


def test_newer_record_format_is_kept_with_warning(records_directory):
    path = save_record(make_kernel_record(SPEC, GPU, 8, TILE_128X192))
    path.write_text(path.read_text() + '{"format": 3}\n')
    with pytest.warns(UserWarning, match="need a newer onnxopt"):
        save_record(make_kernel_record(SPEC, GPU, 16, TILE_128X192))
        assert len(read_directory(records_directory)) == 2
    assert '{"format": 3}' in path.read_text()


@pytest.mark.parametrize(
    "corruption",
    ["<<<<<<< HEAD", "[]", {"sizes": [1, 9]}, {"sizes": [7.0, 8]}, {"op": 1}, {"microseconds": {}}],
)
def test_malformed_record_error_names_line(records_directory, corruption):
    path = save_record(record := make_kernel_record(SPEC, GPU, 8, TILE_128X192))
    line = (
        corruption
        if isinstance(corruption, str)
        else json.dumps(json.loads(record.json_line) | corruption)
    )
    path.write_text(f"{record.json_line}\n{line}\n")
    with pytest.raises(OnnxoptError, match=f"Line 2 of {path} is not a tuning record"):
        make_plan(SPEC, GPU)
    with pytest.raises(OnnxoptError, match="Line 2"):
        save_record(record)
