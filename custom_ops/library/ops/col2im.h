// Validates Col2Im. schema/col2im.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// The output is not empty, but the input may be.
struct Col2ImCall : SpatialCall {
  EpilogueOperands operands;  // as for Linear, with a row for each output pixel
};

struct Col2ImSpec : Col2ImAttributes {
  using Call = Col2ImCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;

  int64_t patch_size() const { return window.taps() * channels; }
};

}  // namespace onnxopt
