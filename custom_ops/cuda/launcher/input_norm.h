// Linear's `input_norm` on CUDA: its parameters on the device, and the kernel for many rows.
#pragma once

#include "cuda/launcher/program.h"
#include "library/ops/linear.h"

namespace onnxopt::cuda {

class InputNormalizer {
 public:
  InputNormalizer(const Program& program, const LinearSpec& spec, const NodeInfo& node);

  // Sets the arguments with which the few-row kernel normalizes its own input.
  void bind(GemmArguments& gemm) const;
  // Replaces the dense input of `gemm` with normalized rows of the weight's type. `pitch_bytes` is
  // as for Staging.
  void normalize_rows(KernelLauncher& launcher, int64_t pitch_bytes, GemmArguments& gemm) const;

 private:
  const int64_t features_;
  const ElementType output_type_;
  const float epsilon_;
  const size_t kernel_;
  const int block_rows_;
  Buffer parameters_;  // a copy, which is aligned and safe to read before the PDL wait
};

}  // namespace onnxopt::cuda
