// Validates TokenPool, except for the values of its index. schema/token_pool.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// Strides are in elements, and 0 along an axis that broadcasts.
struct TokenPoolCall {
  int64_t batch;  // at least one
  int64_t length;
  const void* input;
  int64_t position;      // for kPosition, from the start
  const int64_t* index;  // for kIndex, [batch]; otherwise null
  int64_t batch_stride, row_stride;
  const void* mask;  // null if absent
  MaskType mask_type;
  int64_t mask_batch_stride, mask_column_stride;
  int64_t counted_columns;  // the number of mask columns whose sum is the count
  void* output;
  // If present, the input is packed. Position p of sequence b is then row `offsets[b] + p -
  // starts[b]` from `input`, and only kept positions may be read.
  std::optional<RowMap> row_map;
};

struct TokenPoolSpec : TokenPoolAttributes {
  using Call = TokenPoolCall;

  bool has_index() const { return kind == TokenPoolKind::kIndex; }
  bool reads_one_token() const { return kind == TokenPoolKind::kPosition || has_index(); }
  bool has_mask() const { return !reads_one_token() && kind != TokenPoolKind::kMean; }
  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
