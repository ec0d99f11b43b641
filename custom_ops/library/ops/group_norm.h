// Validates GroupNorm. schema/group_norm.py defines it.
#pragma once

#include "library/ops/pointwise.h"

namespace onnxopt {

struct GroupNormCall : PointwiseCall {
  const float* parameters;  // the scales, then the biases
  const void* addend;       // the first sample's first channel, or null
  int64_t addend_stride;    // between samples, in elements
};

struct GroupNormSpec : GroupNormAttributes {
  using Call = GroupNormCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
