// Validates Rotary. schema/rotary.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// A dense [batch, length, width] input. Strides are in elements, and 0 along an axis of size 1.
struct RotaryOperand {
  const void* data;
  int64_t batch_stride, row_stride;
  int64_t row_count, width;

  int64_t get_index(int64_t sequence, int64_t row) const {
    return sequence * batch_stride + row * row_stride;
  }
};

RotaryOperand make_rotary_operand(const Tensor& tensor);

struct RotaryCall {
  int64_t batch, length;  // at least one
  RotaryOperand input, cos, sin;
  const float* scale;  // null without a norm
  void* output;
  // If present, the input and the output are packed. cos and sin never are.
  std::optional<RowMap> row_map;
};

struct RotarySpec : RotaryAttributes {
  using Call = RotaryCall;

  int64_t output_width() const { return heads * head_size; }
  int64_t table_width() const { return has_half_tables ? rotary_size / 2 : rotary_size; }
  void validate_attributes() const;
  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
