// Linear's `input_norm` on the CPU.
#pragma once

#include "library/ops/linear.h"

namespace onnxopt::cpu {

// Normalizes the input into a float32 workspace, and runs the node's kernel without a norm on that.
KernelPtr<LinearSpec> make_normalized_linear(const LinearSpec& spec, const NodeInfo& node);

}  // namespace onnxopt::cpu
