// Arguments of GroupNorm's kernels, shared with the launcher. A change here requires a new plan
// version.
#pragma once

#include "cuda/kernels/common/nhwc_arguments.h"

namespace onnxopt::cuda {

struct GroupNormArguments {
  PointwiseArguments pointwise;
  const float* parameters;
  const void* addend;  // may be null
  int64_t addend_stride;
  // [batch, split_count, 3, channels]: a split's rounded mean, and the sums of the deviations from
  // that and of their squares.
  float* moments;
  float* transforms;  // [batch, 3, channels], for (x - center) * scale + bias
  int32_t split_count;
  float epsilon;
};

}  // namespace onnxopt::cuda
