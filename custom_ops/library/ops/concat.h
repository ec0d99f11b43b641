// Validates Concat. schema/concat.py defines it.
#pragma once

#include "library/op.h"
#include "library/ops/row_copy.h"
#include "schema_attributes.h"

namespace onnxopt {

struct ConcatSpec : ConcatAttributes {
  using Call = CopyCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
  AxisCopy get_axis_copy() const { return {AxisCopy::kConcat, size_t(axis), 0}; }
};

}  // namespace onnxopt
