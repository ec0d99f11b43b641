// Validates RotaryTables. schema/rotary_tables.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

struct RotaryTablesCall {
  int64_t position_count;  // at least one
  const void* positions;
  const float* frequencies;
  const void *cos_table, *sin_table;  // for a lookup, whose positions the kernel must bound
  int64_t table_rows;
  void *cos, *sin;
};

struct RotaryTablesSpec : RotaryTablesAttributes {
  using Call = RotaryTablesCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
