// Validates MaskRows. schema/mask_rows.py defines it.
#pragma once

#include "common/token_strides.h"
#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

struct MaskRowsCall {
  int64_t batch, length, row_bytes;  // of the output; each is at least one
  TokenStrides input_strides, mask_strides;
  const void* input;
  const void* mask;
  void* output;
  std::optional<RowMap> row_map;  // if present, the input is packed
};

struct MaskRowsSpec : MaskRowsAttributes {
  using Call = MaskRowsCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
