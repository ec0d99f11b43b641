// Validates PrependTokens. schema/prepend_tokens.py defines it.
#pragma once

#include "library/ops/row_copy.h"
#include "schema_attributes.h"

namespace onnxopt {

struct PrependTokensSpec : PrependTokensAttributes {
  using Call = CopyCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
