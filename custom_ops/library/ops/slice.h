// Validates Slice. schema/slice.py defines it.
#pragma once

#include "library/op.h"
#include "library/ops/row_copy.h"
#include "schema_attributes.h"

namespace onnxopt {

struct SliceSpec : SliceAttributes {
  using Call = CopyCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
  AxisCopy get_axis_copy() const { return {AxisCopy::kSlice, size_t(axis), start}; }
};

}  // namespace onnxopt
