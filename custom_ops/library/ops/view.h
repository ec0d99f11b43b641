// Validates View. schema/view.py defines it.
#pragma once

#include "library/ops/row_copy.h"
#include "schema_attributes.h"

namespace onnxopt {

// Allocates the output and runs the kernel. Throws unless `shape` has the input's element count.
void dispatch_view(const RunContext& context, const Kernel<CopyCall>& kernel, const Tensor& input,
                   const Shape& shape, ElementType type);

struct ViewSpec : ViewAttributes {
  using Call = CopyCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
