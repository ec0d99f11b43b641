// Validates GatherRows. schema/gather_rows.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// Row i of an output item is row indices[i] of that input item. The indices are not validated.
struct GatherRowsCall {
  int64_t batch, index_count;  // at least one
  int64_t row_count, row_bytes;
  const int32_t* indices;
  const void* input;
  void* output;
};

struct GatherRowsSpec : GatherRowsAttributes {
  using Call = GatherRowsCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
