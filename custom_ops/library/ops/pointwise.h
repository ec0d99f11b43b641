// Validates Pointwise. schema/pointwise.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// A channels-first input or output is batch x channels x pixels.
struct PointwiseCall {
  int64_t batch, pixels;  // at least one
  const void* input;
  EpilogueOperands operands;  // as for Linear, with a row for each pixel
  void* output;
  CallStrides strides = {};
};

struct PointwiseSpec : PointwiseAttributes {
  using Call = PointwiseCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
