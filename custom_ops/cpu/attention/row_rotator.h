// Applies a rotary embedding to the heads of one token at a time.
#pragma once

#include "cpu/parallel.h"
#include "library/ops/rotary.h"

namespace onnxopt::cpu {

// For one thread. `scale` is null without a norm.
class RowRotator {
 public:
  RowRotator(const RotarySpec& spec, const BaseKernels& kernels, const float* scale,
             const RunContext& context, const Arena& arena);

  // `input` points at the first head. The output's heads are `head_stride` elements apart.
  void rotate(const void* input, const void* cos, const void* sin, void* output,
              int64_t head_stride) const;

 private:
  const RotarySpec& spec_;
  const BaseKernels& kernels_;
  const float* scale_;
  const FloatWorkspace workspace_;  // empty if everything is float32 and there is no norm
};

}  // namespace onnxopt::cpu
