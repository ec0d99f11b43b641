// Validates Norm, except for the values of its indices. schema/norm.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// Output row r reads element r of the term, or the element that `row_broadcast` maps r to. An
// element is a row of `data`, or for a lookup the index of one.
struct TermOperand {
  const void* data;
  const void* indices;
  int64_t table_rows;  // kernels must reject an index outside [-table_rows, table_rows)
  std::optional<StridedLayout> row_broadcast;
};

struct NormCall {
  int64_t rows;  // at least one
  std::array<TermOperand, kMaxTerms> terms;
  const void* scale;  // null if absent, as are `bias` and `sum`
  const void* bias;
  void* output;
  void* sum;  // in the output's type
};

struct NormSpec : NormAttributes {
  using Call = NormCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
