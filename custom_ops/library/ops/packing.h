// Validates RowMap and PackRows. schema/packing.py defines them.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// Neither kernel runs in a plan that is not packed.
struct RowMapCall {
  int64_t batch, length;  // at least one, with a product of at most kMaxFeatures
  const void* mask;
  const int64_t* index;       // [batch], or null
  int32_t *offsets, *starts;  // as in RowMap
};

struct RowMapSpec : RowMapAttributes {
  using Call = RowMapCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

struct PackRowsCall {
  RowMap map;
  int64_t row_bytes;  // at least one
  const void* input;
  void* output;
};

struct PackRowsSpec : PackRowsAttributes {
  using Call = PackRowsCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
