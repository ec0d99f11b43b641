"""The parser of launch plans on corrupt text, under AddressSanitizer and UBSan."""

import subprocess
import sys
from pathlib import Path

from onnxopt.custom_ops.cuda.gpu_spec import get_gpu_spec
from onnxopt.custom_ops.cuda.planning.kernel_cache import make_plan
from tests.support.linear import make_linear_spec

OPS_DIRECTORY = Path(__file__).parents[2] / "custom_ops"
TRIAL_COUNT = 5000


def test_parse_plan_rejects_mutations_or_keeps_invariants(tmp_path):
    header_command = [OPS_DIRECTORY / "library/write_schema_header.py", tmp_path / "schema.h"]
    subprocess.run([sys.executable, "-B", *header_command], check=True)
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-D_GLIBCXX_ASSERTIONS"]
    source, fuzzer = Path(__file__).with_name("plan_fuzzer.cpp"), tmp_path / "fuzzer"
    includes = [f"-I{OPS_DIRECTORY}", f"-I{tmp_path}"]
    subprocess.run(["c++", "-std=c++20", *flags, *includes, source, "-o", fuzzer], check=True)

    plan = make_plan(make_linear_spec(16, 16), get_gpu_spec("sm_90"))
    command = [fuzzer, plan.signature, "sm_90", str(TRIAL_COUNT)]
    result = subprocess.run(
        command, input=plan.serialize("a.fatbin", 9), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert 0 < int(result.stdout) < TRIAL_COUNT / 2
