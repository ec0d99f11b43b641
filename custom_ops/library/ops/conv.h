// Validates Conv. schema/conv.py defines it.
#pragma once

#include "library/ops/formats.h"
#include "schema_attributes.h"

namespace onnxopt {

struct ConvCall {
  NhwcSizes sizes;            // the batch is not empty
  const void* input;          // null stands for zeros
  EpilogueOperands operands;  // as for Linear, with a row for each output pixel
  void* output;
  CallStrides strides = {};
};

// The weight is gemm_k() x out_channels, in panels.
struct ConvSpec : ConvAttributes, GemmWeight {
  using Call = ConvCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;

  int64_t gemm_k() const { return window.taps() * (in_channels / groups); }
};

}  // namespace onnxopt
