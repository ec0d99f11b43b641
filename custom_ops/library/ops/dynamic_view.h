// Validates DynamicView. schema/dynamic_view.py defines it.
#pragma once

#include "library/ops/view.h"

namespace onnxopt {

struct DynamicViewSpec : DynamicViewAttributes {
  using Call = CopyCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
