"""CUTLASS is correct on hardware, so it tests the emulator's interpretation of the PTX ISA."""

import ctypes
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from onnxopt.custom_ops import emulator
from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.gemm_variants import VARIANTS, MmaVariant
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from tests.cuda import (
    attention_builds,
    batched_matmul_builds,
    conv_builds,
    fp8_builds,
    integer_builds,
    lstm_builds,
)
from tests.cuda.harness import PARTIAL_TILE_SPECS, compile_family, get_default_arch, round_to_tf32
from tests.emulator import driver
from tests.emulator.cutlass import TARGETS, build_oracle_library

DTYPES = {"f16": np.float16, "bf16": bfloat16, "tf32": np.float32, "e4m3": float8_e4m3fn}
SIZES = {"hopper_layouts": (128, 768, 208), "hopper_primitives": (32, 24, 96)}
ORACLES = [
    (library, name, SIZES.get(library, (200, 136, 328)))
    for library, names in {
        "ampere": ["f16", "f16_k8", "bf16_transposed_b", "tf32"],
        "hopper_layouts": [
            "f16",
            "bf16",
            "tf32",
            "f16_from_registers_transposed_b",
            "bf16_from_registers_transposed_b",
            "f16_transposed_b",
            "bf16_transposed_b",
            "f16_transposed_a",
            "e4m3",
        ],
        "hopper_primitives": ["e4m3_mma_sync"],
        "hopper_pipeline": ["f16_ping_pong"],
    }.items()
    for name in names
]

# Tensor-core, asynchronous and synchronizing instructions, whose semantics are easy to misread.
ORACLE_OPCODES = (
    "mma|wgmma|ldmatrix|stmatrix|cp|mbarrier|bar|barrier|mapa|elect|setmaxnreg|griddepcontrol"
)
# Cache hints, explicit defaults, and sizes.
IGNORED_MODIFIERS = (
    r"\.L2::\w+|\.tile\b|(?<=wait)\.acquire|(?<=arrive)\.release"
    r"|(?<=shared)::cta|\.m8n8\b|(?<=m64n)\d+|\.[1-5]d\b"
)


def call_oracle(library, name, arrays, sizes=()):
    """Run an oracle and return its last array, which is the output."""
    pointers = [driver.upload(array) for array in arrays]
    loaded = ctypes.CDLL(library)
    status = getattr(loaded, name)(*pointers, *sizes)
    driver.check_status(loaded.cudaGetLastError() or status)
    return driver.download(pointers[-1], arrays[-1])


def test_cutlass_exchanges_words_across_a_cluster(run_emulated):
    words = np.arange(64, dtype=np.uint32)
    actual = run_emulated(call_oracle, build_oracle_library("hopper_barriers"), "exchange", [words])
    np.testing.assert_array_equal(actual, words[::-1] + np.repeat([0, 100], 32))


@pytest.mark.parametrize(("library", "name", "sizes"), ORACLES, ids=lambda value: str(value)[:32])
def test_cutlass_gemm_matches_numpy(get_gpu_worker, library, name, sizes):
    (m, n, k), rng, dtype = sizes, np.random.default_rng(0), DTYPES[name.split("_")[0]]
    a = rng.standard_normal((m, k)).astype(dtype)
    b = (rng.standard_normal((k, n)) / k**0.5).astype(dtype)
    if dtype is np.float32:
        # CUTLASS relies on TMA to round, or adds half an ULP and relies on mma to truncate. Odd
        # values are never ties, on which those two differ.
        a, b = ((x.view(np.uint32) | 1).view(np.float32) for x in (a, b))
    c = np.full((m, n), np.nan, np.float16 if library == "hopper_pipeline" else np.float32)

    worker = get_gpu_worker("sm_80" if library == "ampere" else "sm_90")
    arrays = [a.T if "transposed_a" in name else a, b if "transposed_b" in name else b.T, c]
    actual = worker(call_oracle, build_oracle_library(library), name, arrays, sizes)

    a, b = (round_to_tf32(a), round_to_tf32(b)) if dtype is np.float32 else (a, b)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    if dtype is float8_e4m3fn:  # each instruction truncates sums below 8 to 13 bits of fraction
        assert 2e-5 < abs(actual - expected).max() < -(-k // 32) * 2**-11
    else:
        np.testing.assert_allclose(actual, expected, rtol=np.finfo(c.dtype).eps / 2, atol=2e-5)


@pytest.mark.parametrize("name", ["u8_m16", "s8_m16", "u8_m8", "s8_m8", "u8_wgmma"])
def test_cute_integer_gemm_is_exact(run_emulated, name):
    library = "hopper_layouts" if "wgmma" in name else "hopper_primitives"
    (m, n, k), rng = SIZES[library], np.random.default_rng(0)
    a = rng.integers(0, 256, (m, k), np.uint8).view(np.uint8 if "u8" in name else np.int8)
    b = rng.integers(-128, 128, (n, k), np.int8)
    arrays = [a, b, np.zeros((m, n), np.int32)]
    actual = run_emulated(call_oracle, build_oracle_library(library), name, arrays, (m, n, k))
    np.testing.assert_array_equal(actual, a.astype(np.int64) @ b.T.astype(np.int64))


@pytest.mark.parametrize("seed", range(8))
def test_cute_im2col_matches_numpy(run_emulated, seed):
    rng, batch, channels, tile = np.random.default_rng(seed), 3, 72, 64
    size, kernel_shape = rng.integers(8, 13, 2), rng.integers(1, 4, 2)
    stride, dilation, pad_begin, pad_end = rng.integers([1, 1, 0, 0], 4, (2, 4)).T
    images = rng.standard_normal((batch, *size, channels)).astype(np.float16)

    padded = np.pad(images, [(0, 0), *zip(pad_begin, pad_end, strict=True), (0, -channels % tile)])
    windows = np.lib.stride_tricks.sliding_window_view(
        padded, (kernel_shape - 1) * dilation + 1, (1, 2)
    )
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    patches = np.moveaxis(windows, 3, -1).reshape(-1, kernel_shape.prod() * padded.shape[-1])
    expected = np.pad(patches, [(0, -len(patches) % tile), (0, 0)])

    axes = np.concatenate(
        [x[::-1] for x in (size, kernel_shape, stride, dilation, pad_begin, pad_end)]
    )
    arrays, sizes = [images, np.full_like(expected, np.nan)], [batch, channels, *axes.tolist()]
    actual = run_emulated(
        call_oracle, build_oracle_library("hopper_primitives"), "im2col", arrays, sizes
    )
    np.testing.assert_array_equal(actual, expected)


def test_cutlass_word_copy_zero_fills(get_gpu_worker):
    words, library = np.arange(1, 33, dtype=np.int32), build_oracle_library("ampere")
    actual = get_gpu_worker("sm_80")(call_oracle, library, "copy_even_words", [words])
    np.testing.assert_array_equal(actual, words * (words % 2))


def test_cutlass_barrier_serializes_blocks(run_emulated):
    arrays = [np.int32(0), np.arange(64, dtype=np.int32)]
    actual = run_emulated(
        call_oracle, build_oracle_library("hopper_primitives"), "accumulate_serially", arrays
    )
    np.testing.assert_array_equal(actual, np.arange(64)[::-1] + 10)


def test_cute_bulk_prefetch_is_counted_in_launch_log(get_gpu_worker, tmp_path):
    worker = get_gpu_worker("sm_90", **{emulator.LOG_VARIABLE: str(tmp_path / "log")})
    library = build_oracle_library("hopper_primitives")
    worker(call_oracle, library, "bulk_prefetch", [np.zeros(256, np.uint8)], (16, 240))
    assert [launch.prefetched_bytes for launch in emulator.read_launches(tmp_path / "log")] == [240]


@pytest.mark.parametrize(
    ("offset", "size", "expected_error"),
    [(16, 256, "out of bounds"), (8, 16, "misaligned bulk prefetch"), (0, 24, "multiple of 16")],
)
def test_invalid_bulk_prefetch_faults(get_gpu_worker, tmp_path, offset, size, expected_error):
    # A log of its own gives the test a new process, which the fault leaves unusable.
    worker = get_gpu_worker("sm_90", **{emulator.LOG_VARIABLE: str(tmp_path / "log")})
    library = build_oracle_library("hopper_primitives")
    with pytest.raises(driver.CudaError, match=expected_error):
        worker(call_oracle, library, "bulk_prefetch", [np.zeros(256, np.uint8)], (offset, size))


def collect_instruction_forms(binary):
    """Return the opcodes with their modifiers, and each wgmma's operand locations."""
    ptx = b"".join(re.findall(rb"\.version \d[^\0]*", binary.read_bytes())).decode()
    forms = set()
    for opcode, operands in re.findall(
        rf"(?<![\w.%$])((?:{ORACLE_OPCODES})\.[\w.:]+)([^;]*);", ptx
    ):
        form = re.sub(IGNORED_MODIFIERS, "", opcode)
        if "mma_async" in form:
            form += " A in registers" if operands.count("{") == 2 else " A in shared memory"
            if "f16" in form:
                transpose_flag_count = 1 if "registers" in form else 2
                form += f", transposes {re.findall(r'[^, ]+', operands)[-transpose_flag_count:]}"
        forms.add(form)
    return forms


def test_oracles_cover_every_instruction_form_of_onnxopt_kernels():
    families = {(get_default_arch(variant), type(variant)) for variant in VARIANTS.values()}
    fatbins = [
        compile_family(spec, *family) for family in families for spec in PARTIAL_TILE_SPECS.values()
    ]
    fatbins += [
        compile_fatbin(make_plan(spec, get_gpu_spec(arch)).source, arch)
        for arch, spec in (
            *batched_matmul_builds.BUILDS.values(),
            *attention_builds.BUILDS.values(),
        )
    ]
    fatbins += map(batched_matmul_builds.compile_wgmma_build, batched_matmul_builds.WGMMA_BUILDS)
    fatbins += [
        compile_fatbin(lstm_builds.make_build_plan(build).source, arch)
        for build, (arch, _) in lstm_builds.BUILDS.items()
    ]
    fatbins += [build.compile() for build in conv_builds.BUILDS.values()]
    fatbins += map(fp8_builds.compile_large_k_variants, fp8_builds.LARGE_K_VARIANTS)
    fatbins += [build.compile() for build in integer_builds.LINEAR_BUILDS.values()]
    fatbins.append(compile_family(PARTIAL_TILE_SPECS["f16"], "sm_75", MmaVariant))
    onnxopt_forms = set().union(*map(collect_instruction_forms, fatbins))
    oracle_forms = set().union(
        *(collect_instruction_forms(build_oracle_library(name)) for name in TARGETS)
    )
    assert {"mma", "wgmma", "cp", "mbarrier"} <= {form.split(".")[0] for form in onnxopt_forms}
    assert onnxopt_forms - oracle_forms == set()
