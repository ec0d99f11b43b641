"""Linear with 4-bit and 8-bit weights, which both GEMMs dequantize in registers."""

import numpy as np
import pytest

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.jit.compiler import compile_fatbin
from onnxopt.custom_ops.cuda.planning.gemm_variants import (
    VARIANTS,
)
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from onnxopt.rewrites.regions.conversion import form_regions
from tests.cuda import jobs
from tests.cuda.harness import (
    ON_HARDWARE,
    assert_no_spills_or_warnings,
    emulator_only,
    get_kernel_symbol,
    round_to_operand_type,
)
from tests.cuda.sass import disassemble, find_instructions
from tests.support.linear import LinearCase, make_block_spec, with_input_norm

GATE = "silu,mul.product.f32,add.tensor.f32"


class RoundedCase(LinearCase):
    """Rounds the dequantized weight as the definition does, and to TF32 if the kernel does."""

    def round_weights(self):
        self.weight, self.second_weight = (
            round_to_operand_type(weight.astype(np.float32), self.spec.weight_type)
            for weight in (self.weight, self.second_weight)
        )
        return self


def make_case(spec):
    case = RoundedCase(spec)
    return case if spec.weight_type == "f32" else case.round_weights()


# Together: both bit counts in each type, blocks shorter than a vector and longer than K, each type
# of scale and zero point, a gate, and sizes that are no multiples of anything.
CASES = {
    "f16_4bit": ("sm_90", make_block_spec(584, 72, GATE, dtype="f16", scales="f16"), 4, "64x64"),
    "f16_4bit_short_blocks": (
        "sm_80",
        make_block_spec(600, 45, block_size=16, dtype="f16", scales="f16", zero_points="u8"),
        16,
        "16x32_split4",
    ),
    "f16_8bit": (
        "sm_90",
        make_block_spec(328, 130, "", 8, 128, "f16", "u8", dtype="f16", layout="nk"),
        128,
        "128x128",
    ),
    "f16_float_zero_points": (
        "sm_80",
        make_block_spec(200, 33, GATE, 4, 256, zero_points="f32", dtype="f16"),
        32,
        "64x32_split2",
    ),
    "bf16_8bit": (
        "sm_90",
        make_block_spec(136, 40, "", 8, 16, "bf16", dtype="bf16"),
        8,
        "32x128",
    ),
    "f32_4bit": (
        "sm_90",
        make_block_spec(1100, 50, GATE, 4, 64, "f16", "u8"),
        64,
        "64x64_exact",
    ),
    "f32_8bit": ("sm_80", make_block_spec(148, 19, bits=8), 8, "16x32_split4_exact"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.sanitize] * ("4bit" in n)) for n in CASES]
)
def test_block_weight_in_decode_and_prefill(gpu_for, name):
    arch, spec, gemv_columns, tile = CASES[name]
    gpu, case, names = gpu_for(arch), make_case(spec), [f"gemv_8x{gemv_columns}", f"mma_{tile}"]
    gpu.route_variants(spec, dict(zip((1, 9), names, strict=True)))
    gpu.check(case, [case.make_feed(rows) for rows in (1, 8, VARIANTS[names[1]].block_m + 1)])
    gpu.assert_launched([get_kernel_symbol(VARIANTS[names[index]]) for index in (0, 0, 1)])


def test_block_weight_in_tf32(gpu):
    case = RoundedCase(make_block_spec(100, 70, zero_points="u8", scales="f16")).round_weights()
    gpu.force_variant(case.spec, "mma_128x64")
    feed = case.make_feed(70)
    gpu.check(case, [{"x": round_to_operand_type(feed["x"], case.spec.weight_type)}])


def test_block_weight_with_input_norm(gpu_for):
    gpu = gpu_for("sm_90")
    case = LinearCase(with_input_norm(make_block_spec(72, 24, GATE), "rms"))
    gpu.route_variants(case.spec, {1: "gemv_8x4", 9: "mma_64x64_exact"})
    gpu.check(case, [case.make_feed(2), case.make_feed(9)])
    gpu.assert_launched(
        ["onnxopt_linear_gemv_8x4", "onnxopt_input_norm", "onnxopt_linear_mma_64x64_exact"]
    )


@emulator_only
def test_block_weight_stays_quantized_on_the_device(gpu_for):
    """A region's first GEMM prefetches all of the second one's device copy."""
    gpu, k = gpu_for("sm_90"), 128
    spec = make_block_spec(k, k, dtype="f16", scales="f16")
    gpu.force_variant(spec, "gemv_8x16")
    case = make_case(spec)
    model = case.make_model()
    nodes = model.graph.node
    for _ in range(3):
        nodes.append(nodes[0])
    for index, node in enumerate(nodes):
        node.name, node.input[spec.DATA_INPUT] = f"linear_{index}", f"x{index or ''}"
        node.output[0] = "y" if index == 3 else f"x{index + 1}"
    gpu.call(jobs.run_each, form_regions(model), [case.make_feed(1)])
    assert gpu.read_launches()[0].prefetched_bytes == k * k // 2 + k * k // 32 * 2


@pytest.mark.skipif(ON_HARDWARE, reason="independent of the GPU")
@pytest.mark.parametrize(
    ("arch", "spec"),
    [
        ("sm_80", make_block_spec(4096, 4096, dtype="f16", scales="f16", zero_points="u8")),
        ("sm_120", with_input_norm(make_block_spec(2048, 8192, GATE), "rms")),
    ],
    ids=["sm_80-f16", "sm_120-f32"],
)
def test_block_weight_kernels_load_vectors_without_spills_or_integer_conversions(arch, spec):
    plan = make_plan(spec, get_gpu_spec(arch))
    fatbin = compile_fatbin(plan.source, arch)
    assert_no_spills_or_warnings(fatbin)
    for route in plan.routes + plan.routes_3xtf32:
        code = disassemble(fatbin)[route.kernel.symbol]
        multiplies = find_instructions(code, "HMMA")
        assert find_instructions(code, r"LDG.*\.128"), route.kernel.name
        assert not find_instructions(code[multiplies[0] : multiplies[-1]], "I2F"), route.kernel.name
