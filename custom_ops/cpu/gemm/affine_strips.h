// A GEMM in Format::kAffine8 with many rows, which each task computes from its float32 input on.
#pragma once

#include <functional>

#include "cpu/gemm/gemm.h"
#include "cpu/microkernels/affine_table.h"

namespace onnxopt::cpu {

struct StripInput {
  int64_t rows, features;
  AffineInput parameters;
  // Returns the address of a row. If this is empty, the rows are contiguous from `data` on.
  std::function<const float*(int64_t)> get_row;
  const float* data = nullptr;
};

// Returns false, having done nothing, if the rows are too few to keep every thread busy.
bool try_run_in_strips(const RunContext& context, const Arena& arena, const BaseKernels& kernels,
                       const StripInput& input, const PackedWeight& weight,
                       const Epilogue& epilogue);

}  // namespace onnxopt::cpu
