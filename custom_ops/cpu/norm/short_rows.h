// Softmax and L2 normalization of many short rows, where a microkernel call per row would dominate.
#pragma once

#include "library/ops/norm.h"

namespace onnxopt::cpu {

bool has_short_rows(const NormSpec& spec);
KernelPtr<NormSpec> make_short_row_norm(const NormSpec& spec);

}  // namespace onnxopt::cpu
