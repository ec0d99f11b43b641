"""The library's declaration of onnxruntime's C ABI, against the real header from conda-forge."""

import re
import subprocess
from pathlib import Path

from tests.support.c_api import get_c_api_header, needs_header

ORT_DIRECTORY = Path(__file__).parents[2] / "custom_ops" / "library" / "ort"

CHECKS = """
#include <cstddef>
#include <onnxruntime_c_api.h>
#include "abi.h"
namespace declared = onnxopt::abi;

// Pointers are interchangeable in a call; integers must have the same width.
template <class T> constexpr int encode_type() {
  if constexpr (std::is_void_v<T>) return 0; else return sizeof(T) * 2 + std::is_pointer_v<T>;
}
template <class R, class... A> constexpr unsigned long long encode_signature(R (*)(A...)) {
  unsigned long long value = encode_type<R>() + 1;
  ((value = value * 32 + encode_type<A>()), ...);
  return value;
}
#define CHECK(name, index, Result, ...) \\
  static_assert(offsetof(OrtApi, name) == index * sizeof(void*), #name); \\
  static_assert(encode_signature(decltype(OrtApi::name){}) == \\
                encode_signature((Result (*)(__VA_ARGS__)){}), #name);
namespace onnxopt::abi { ONNXOPT_ORT_FUNCTIONS(CHECK) }

static_assert(sizeof(declared::CustomOp) == sizeof(OrtCustomOp), "CustomOp's size");
static_assert(offsetof(declared::Allocator, Reserve) == offsetof(OrtAllocator, Reserve), "Reserve");
static_assert(int{declared::kFail} == ORT_FAIL, "kFail");
static_assert(int{declared::kCpuInput} == OrtMemTypeCPUInput, "kCpuInput");
static_assert(int{declared::kRequired} == INPUT_OUTPUT_REQUIRED, "kRequired");
static_assert(int{declared::kVariadic} == INPUT_OUTPUT_VARIADIC, "kVariadic");
"""


@needs_header
def test_abi_declarations_match_c_api_header():
    header = get_c_api_header()
    declaration = (ORT_DIRECTORY / "abi.h").read_text().split("struct CustomOp {")[1].split("};")[0]
    fields = re.findall(r"(?:\(\*|void\* |uint32_t )(\w+)[);]", declaration)
    assert len(fields) == 26
    offsets = "".join(
        f"static_assert(offsetof(declared::CustomOp, {field}) == offsetof(OrtCustomOp, {field}), "
        f'"{field}");\n'
        for field in fields
    )
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        f"-I{header.parent}",
        f"-I{ORT_DIRECTORY}",
        "-xc++",
        "-",
    ]
    source = f"#include <type_traits>\n{CHECKS}{offsets}"
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
