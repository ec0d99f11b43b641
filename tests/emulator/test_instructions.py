"""Scalar instructions against NumPy and exact arithmetic, on edge cases and seeded random bits."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from tests.emulator import driver

SAMPLE_COUNT = 2048
FLOAT_TYPES = {"f32": np.float32, "f16": np.float16, "bf16": bfloat16}
INTEGER_TYPES = {f"{k}{n}": np.dtype(f"{c}{n // 8}") for k, c in ("si", "uu") for n in (16, 32, 64)}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def make_elementwise_ptx(statement, arrays):
    """Return a kernel in which each thread runs `statement` on its d, a, b and c."""
    parameters, body = [], []
    for name, array in zip("dabc", arrays, strict=False):
        parameters.append(f".param .u64 {name}_data")
        body.append(f"""
            .reg .b{8 * array.itemsize} {name};
            .reg .u64 {name}_address;
            ld.param.u64 {name}_address, [{name}_data];
            mad.wide.u32 {name}_address, index, {array.itemsize}, {name}_address;
            ld.global.b{8 * array.itemsize} {name}, [{name}_address];""")
    return f"""
        .version 8.0
        .target sm_90
        .address_size 64
        .entry main({", ".join(parameters)}) {{
            .reg .pred p, q;
            .reg .u32 index, thread;
            mov.u32 index, %ctaid.x;
            mov.u32 thread, %tid.x;
            mad.lo.u32 index, index, 32, thread;
            {"".join(body)}
            {statement};
            st.global.b{8 * arrays[0].itemsize} [d_address], d;
        }}"""


@pytest.fixture
def check_instruction(run_emulated):
    def compare(statement, expected, *inputs, is_packed=False, rtol=0):
        if " " not in statement:
            statement += " " + ", ".join("dabc"[: len(inputs) + 1])
        arrays = [np.zeros_like(expected), *inputs]
        if is_packed:
            arrays = [x.view(np.uint32) if x.itemsize == 2 else x for x in arrays]
        ptx = make_elementwise_ptx(statement, arrays)
        actual = run_emulated(driver.run_kernel, ptx, "main", *arrays, grid=len(arrays[0]) // 32)[0]
        actual = actual.view(expected.dtype)
        if expected.dtype.kind in "iu":
            np.testing.assert_array_equal(actual, expected, statement)
        else:
            np.testing.assert_allclose(
                to_float64(actual), to_float64(expected), rtol, err_msg=statement
            )

    return compare


def to_float64(values):
    return values.astype(np.float64)


def make_samples(dtype, count=1):
    """Mix edge cases, random bits and typical values, with edge cases at the same indices."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind in "iu":
        edge_cases = np.array([0, 1, 2, -1, -2], np.int64).astype(dtype)
        edge_cases = np.append(
            edge_cases, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        )
        typical = rng.integers(0, 70, (count, SAMPLE_COUNT)).astype(dtype)
    else:
        edge_cases = [
            0,
            -0.0,
            1,
            -1,
            0.5,
            2.5,
            np.inf,
            -np.inf,
            np.nan,
            65504,
            65520,
            6e-8,
            3e-8,
            1e-40,
        ]
        edge_cases = np.array(edge_cases).astype(dtype)
        typical = rng.standard_normal((count, SAMPLE_COUNT)).astype(dtype)
    bits = np.frombuffer(rng.bytes(typical.nbytes), dtype).reshape(typical.shape)
    category = np.arange(SAMPLE_COUNT) % 3
    return np.where(
        category == 0, rng.choice(edge_cases, bits.shape), np.where(category == 1, bits, typical)
    )


def compute_exact(function, dtype, *inputs):
    """Apply `function` to Python integers, and wrap the results to `dtype`."""
    results = [function(*row) % 2**64 for row in zip(*(x.tolist() for x in inputs), strict=True)]
    return np.array(results, np.uint64).astype(dtype)


def divide_truncating(a, b):
    return math.trunc(Fraction(a, b))


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_integer_arithmetic(check_instruction, name):
    dtype, bits = INTEGER_TYPES[name], int(name[1:])
    a, b, c = make_samples(dtype, 3)
    for opcode, function in {
        "add": operator.add,
        "sub": operator.sub,
        "min": min,
        "max": max,
        "mul.lo": operator.mul,
        "mul.hi": lambda x, y: x * y >> bits,
    }.items():
        check_instruction(f"{opcode}.{name}", compute_exact(function, dtype, a, b), a, b)
    check_instruction(
        f"mad.lo.{name}", compute_exact(lambda x, y, z: x * y + z, dtype, a, b, c), a, b, c
    )
    if bits < 64:
        check_instruction(
            f"mul.wide.{name}",
            compute_exact(operator.mul, INTEGER_TYPES[f"{name[0]}{2 * bits}"], a, b),
            a,
            b,
        )
    b[b == 0] = 3
    check_instruction(f"div.{name}", compute_exact(divide_truncating, dtype, a, b), a, b)
    check_instruction(
        f"rem.{name}",
        compute_exact(lambda x, y: x - divide_truncating(x, y) * y, dtype, a, b),
        a,
        b,
    )
    shift = make_samples(np.uint32, 2)[1]
    check_instruction(
        f"shr.{name}", compute_exact(lambda x, n: x >> min(n, 64), dtype, a, shift), a, shift
    )
    check_instruction(
        f"shl.b{bits}", compute_exact(lambda x, n: x << min(n, 64), dtype, a, shift), a, shift
    )


def test_bit_fields(check_instruction):
    a, b, c = make_samples(np.uint32, 3)
    for statement, function in {
        "popc.b32 d, a": lambda x, y, z: x.bit_count(),
        "clz.b32 d, a": lambda x, y, z: 32 - x.bit_length(),
        "bfind.u32 d, a": lambda x, y, z: x.bit_length() - 1,
        "brev.b32 d, a": lambda x, y, z: int(f"{x:032b}"[::-1], 2),
        "bfe.u32 d, a, b, c": lambda x, y, z: x >> (y & 255) & (1 << (z & 255)) - 1,
        "bfe.s32 d, a, 4, 8": lambda x, y, z: (x >> 4 & 255 ^ 128) - 128,
        "bfi.b32 d, a, b, 8, 12": lambda x, y, z: y & ~0xFFF00 | x << 8 & 0xFFF00,
        "prmt.b32 d, a, b, 0x5410": lambda x, y, z: x & 0xFFFF | y << 16,
        "lop3.b32 d, a, b, c, 0xEA": lambda x, y, z: x & y | z,
        "shf.l.wrap.b32 d, a, b, c": lambda x, y, z: (y << 32 | x) << z % 32 >> 32,
        "shf.r.clamp.b32 d, a, b, c": lambda x, y, z: (y << 32 | x) >> min(z, 32),
        "{ .reg .b16 x, y; mov.b32 {x, y}, a; mov.b32 d, {y, x}; }": lambda x, y, z: (
            x >> 16 | x << 16
        ),
    }.items():
        check_instruction(statement, compute_exact(function, np.uint32, a, b, c), a, b, c)


@pytest.mark.parametrize("name", [*INTEGER_TYPES, "f32"])
def test_comparisons(check_instruction, name):
    a, b = make_samples((INTEGER_TYPES | FLOAT_TYPES)[name], 2)
    unordered = np.isnan(to_float64(a)) | np.isnan(to_float64(b))
    for relation in "lt", "le", "eq", "ne", "ge", "gt":
        is_true = getattr(operator, relation)(a, b) & ~unordered
        for suffix, expected in [("", is_true), ("u", is_true | unordered)][: 1 + (name == "f32")]:
            statement = (
                f"setp.{relation}{suffix}.{name} p|q, a, b; @p mov.u32 d, 1; @q mov.u32 d, 2"
            )
            check_instruction(statement, np.where(expected, 1, 2).astype(np.uint32), a, b)


@pytest.mark.parametrize("name", ["f32", "f16", "f16x2", "bf16", "bf16x2"])
def test_float_arithmetic(check_instruction, name):
    dtype, is_packed = FLOAT_TYPES[name.removesuffix("x2")], name.endswith("x2")
    a, b = make_samples(dtype, 2)
    for opcode, function in {
        "add.rn": np.add,
        "sub.rn": np.subtract,
        "mul.rn": np.multiply,
        "min": np.fmin,
        "max": np.fmax,
        "min.NaN": np.minimum,
        "max.NaN": np.maximum,
    }.items():
        # Adding 0 quiets a NaN.
        expected = function(to_float64(a) + 0, to_float64(b) + 0).astype(dtype)
        check_instruction(f"{opcode}.{name}", expected, a, b, is_packed=is_packed)
    check_instruction(f"neg.{name}", -a, a, is_packed=is_packed)
    check_instruction(f"abs.{name}", abs(a), a, is_packed=is_packed)


def round_to_digits(value, digits, to_integer):
    ulp = Fraction(2) ** (math.frexp(value)[1] - digits)
    return float(to_integer(value / ulp) * ulp)


@pytest.mark.parametrize(
    ("opcode", "digits", "to_integer"),
    [
        ("fma.rn.f32", 24, round),
        ("fma.rz.f32", 24, math.trunc),
        ("fma.rm.f32", 24, math.floor),
        ("fma.rp.f32", 24, math.ceil),
        ("fma.rn.f16", 11, round),
        ("fma.rn.bf16", 8, round),
    ],
)
def test_fma_rounds_once(check_instruction, opcode, digits, to_integer):
    rng, dtype = np.random.default_rng(0), FLOAT_TYPES[opcode.split(".")[-1]]
    a, b, c = rng.uniform(1, 2, (3, SAMPLE_COUNT)) * rng.choice([-1, 1], (3, SAMPLE_COUNT))
    a, b, c = (x.astype(dtype) for x in (a, b, c * 2.0 ** rng.integers(-70, 0, SAMPLE_COUNT)))
    exact = (
        Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in to_float64(np.stack([a, b, c])).T
    )
    check_instruction(
        opcode,
        np.array([round_to_digits(x, digits, to_integer) for x in exact]).astype(dtype),
        a,
        b,
        c,
    )


def test_approximations_are_within_their_documented_error(check_instruction):
    a, b = np.random.default_rng(0).uniform(0.1, 9, (2, SAMPLE_COUNT)).astype(np.float32)
    for opcode, expected in {
        "ex2.approx.ftz": np.exp2(to_float64(a)),
        "lg2.approx": np.log2(to_float64(a)),
        "rcp.approx.ftz": 1 / to_float64(a),
        "rsqrt.approx": to_float64(a) ** -0.5,
        "sqrt.rn": to_float64(a) ** 0.5,
    }.items():
        check_instruction(f"{opcode}.f32", expected.astype(np.float32), a, rtol=2**-22)
    check_instruction("div.approx.f32", a / b, a, b, rtol=2**-22)
    check_instruction("div.rn.f32", a / b, a, b)
    check_instruction("tanh.approx.f32", np.tanh(a), a, rtol=2**-11)
    check_instruction("ex2.approx.ftz.f32", np.zeros_like(a), -127 - a)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_16_bit_float_conversions(check_instruction, name):
    dtype = FLOAT_TYPES[name]
    all_values = np.arange(2**16, dtype=np.uint16).view(dtype)
    check_instruction(f"cvt.f32.{name}", all_values.astype(np.float32), all_values)
    ties = ((to_float64(all_values) + to_float64(np.roll(all_values, 1))) / 2).astype(np.float32)
    for x in ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), make_samples(np.float32)[0]:
        check_instruction(f"cvt.rn.{name}.f32", x.astype(dtype), x)
    a, b = make_samples(np.float32, 2)
    pair = np.stack([b, a], axis=1).ravel()
    check_instruction(f"cvt.rn.{name}x2.f32", pair.astype(dtype), a, b, is_packed=True)
    check_instruction(
        f"cvt.rn.relu.{name}x2.f32", np.maximum(pair, 0).astype(dtype), a, b, is_packed=True
    )


def test_e4m3_conversions(check_instruction):
    all_values = np.arange(256, dtype=np.uint8).view(float8_e4m3fn)
    halves = np.where(np.isnan(all_values), 0x7FFF, all_values.astype(np.float16).view(np.uint16))
    check_instruction("cvt.rn.f16x2.e4m3x2", halves.view(np.uint32), all_values.view(np.uint16))
    ties = ((to_float64(all_values) + to_float64(np.roll(all_values, 1))) / 2).astype(np.float32)
    for x in ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), make_samples(np.float32)[0]:
        x = np.where(np.isnan(x), np.float32("nan"), x)
        expected = x.clip(-448, 448).astype(float8_e4m3fn).view(np.uint16)
        check_instruction("cvt.rn.satfinite.e4m3x2.f32", expected, x[1::2].copy(), x[::2].copy())


def test_tf32_conversion_rounds_ties_away(check_instruction):
    a = (1 + np.arange(SAMPLE_COUNT, dtype=np.float32) * 2**-12) * np.resize(
        np.float32([1, 1, -1]), SAMPLE_COUNT
    )
    check_instruction("cvt.rna.tf32.f32", np.sign(a) * np.floor(abs(a) * 1024 + 0.5) / 1024, a)


@pytest.mark.parametrize("name", INTEGER_TYPES)
def test_integer_conversions(check_instruction, name):
    dtype = INTEGER_TYPES[name]
    [a], [x], limits = make_samples(dtype), make_samples(np.float32), np.iinfo(dtype)
    for dst_name, dst_dtype in INTEGER_TYPES.items():
        check_instruction(f"cvt.{dst_name}.{name}", a.astype(dst_dtype), a)
    check_instruction(f"cvt.rn.f32.{name}", a.astype(np.float32), a)
    x[np.isnan(x)] = 0
    for mode, to_integer in {
        "rni": np.rint,
        "rzi": np.trunc,
        "rmi": np.floor,
        "rpi": np.ceil,
    }.items():
        saturated = compute_exact(
            lambda v: int(min(max(v, limits.min), limits.max)), dtype, to_integer(x)
        )
        check_instruction(f"cvt.{mode}.{name}.f32", saturated, x)


@pytest.mark.parametrize(
    ("statement", "expected_error"),
    [
        ("dp4a.u32.u32 d, d, d, d", "unsupported instruction in: dp4a"),
        ("add.sat.s32 d, d, d", "unsupported modifier .sat"),
        ("add.f64 d, d, d", "unsupported type"),
        ("add.s32 d, d, d, d", "too many operands"),
        ("add.s32 d, d", "too few operands"),
        ("mov.u32 d, %clock", "unsupported name %clock"),
        ("ld.global.v2.u32 d, [d_address]", "unsupported form"),
        ("bra NOWHERE", "unknown label"),
        ("wgmma.fence.sync.aligned", "needs sm_90a"),
        ("mov.u32 d, 0d3FF0000000000000", "cannot parse line"),
        ("@q trap; {", "unexpected end of input"),
    ],
)
def test_module_load_rejects_unsupported_unreachable_code(
    check_instruction, statement, expected_error
):
    with pytest.raises(driver.CudaError, match=f"INVALID_PTX.*{expected_error}"):
        check_instruction(f"ret; {statement}", np.zeros(32, np.uint32))


@pytest.mark.parametrize(
    "statement",
    [
        "cp.async.cg.shared.global [d], [d_address], 16",
        "cp.async.commit_group",
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {d,d,d,d}, {d,d,d,d}, {d,d}, {d,d,d,d}",
        "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {d,d,d,d}, {d,d}, {d}, {d,d,d,d}",
        "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {d,d,d,d}, {d,d}, {d}, {d,d,d,d}",
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {d,d,d,d}, {d,d}, {d}, {d,d,d,d}",
        "cvt.rn.f16x2.f32 d, d, d",
        "cvt.rna.tf32.f32 d, d",
        "max.NaN.f32 d, d, d",
        "min.f16x2 d, d, d",
        "redux.sync.add.u32 d, d, -1",
        "mbarrier.init.shared.b64 [d], 1",
        "ld.global.L2::256B.b32 d, [d_address]",
    ],
)
def test_sm_75_rejects_instructions_of_sm_80(run_emulated, statement):
    output = np.zeros(32, np.uint32)
    ptx = make_elementwise_ptx(f"ret; {statement}", [output])
    run_emulated(driver.run_kernel, ptx.replace("sm_90", "sm_80"), "main", output)
    with pytest.raises(driver.CudaError, match=r"INVALID_PTX.*needs sm_80"):
        run_emulated(driver.run_kernel, ptx.replace("sm_90", "sm_75"), "main", output)
