// Creates the CPU kernel of each op.
#pragma once

#include "library/region/executor.h"
#include "schema_ops.h"

namespace onnxopt {

#define ONNXOPT_DECLARE(Spec) KernelPtr<Spec> make_cpu_kernel(const Spec&, const NodeInfo&);
ONNXOPT_FOR_EACH_SPEC(ONNXOPT_DECLARE)
#undef ONNXOPT_DECLARE

ExecutorFactory make_cpu_executor;

namespace cpu {

// Whether the kernels multiply in `format` directly. Otherwise a weight must be dequantized.
bool has_integer_gemm(Format format);

// For a LinearSpec or a ConvSpec whose kernel cannot read its quantized weight. It dequantizes the
// weight and, for FP8, also rounds the input as a GPU would.
template <class Spec>
KernelPtr<Spec> make_float_fallback(const Spec& spec, const NodeInfo& node);

}  // namespace cpu
}  // namespace onnxopt
