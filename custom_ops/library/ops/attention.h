// Validates Attention. schema/attention.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// Rows of head_size adjacent elements. Strides count elements, in multiples of kHeadAlignment.
// An input's batch_stride or row_stride is zero where it broadcasts along that axis.
template <class Data>
struct HeadsView {
  Data* data;
  int64_t batch_stride, head_stride, row_stride;
};

// The position of the heads in the query, key, value or output tensor.
struct HeadGeometry {
  HeadLayout layout;
  int64_t heads, head_size;
  int64_t offset = 0;  // ignored in the split layout

  bool is_merged() const { return layout == HeadLayout::kMerged; }

  int64_t get_length(const Shape& shape) const { return shape[is_merged() ? 1 : 2]; }

  Shape make_shape(int64_t batch, int64_t length) const {
    if (is_merged()) return {batch, length, heads * head_size};
    return {batch, heads, length, head_size};
  }

  template <class Data>
  HeadsView<Data> make_view(Data* data, const Shape& shape) const {
    if (is_merged()) return {data, shape[1] * shape[2], head_size, shape[2]};
    return {data, heads * shape[2] * head_size, shape[2] * head_size, head_size};
  }

  HeadsView<const void> make_input_view(const Tensor& tensor, ElementType type,
                                        const char* name) const;
};

// One element per score. A stride is zero along an axis that broadcasts; key_stride is 0 or 1.
struct ScoreOperand {
  const void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
};

// The inputs of disentangled attention. The indices are not validated.
struct PositionTables {
  HeadsView<const void> rows;  // its batch axis selects the term
  int64_t row_count;
  const int32_t* indices;  // [2, 2 * max_distance + 1]
  int64_t max_distance;
};

struct AttentionCall {
  int64_t batch, queries;  // at least one
  int64_t keys;            // if zero, the output is zeros
  HeadsView<const void> query, key, value;
  HeadsView<void> output;
  ScoreOperand bias, mask;
  PositionTables position_tables;
  // The diagonal of query i is key i + causal_shift. A causal node masks the keys after it.
  int64_t causal_shift;
  int64_t sliding_window;  // the attribute, or a window that holds every key
  bool clamps_diagonal;    // to the last key, for the padding of a CachedAttention's prompt
  // If present, the query, key, value and output are packed. The bias and the mask are not.
  std::optional<RowMap> row_map;
};

// The query, key, value and bias have output_type too.
struct AttentionSpec : AttentionAttributes {
  using Call = AttentionCall;

  size_t mask_input() const { return kBiasInput + has_bias + 2 * is_disentangled; }

  void validate_attributes() const;
  void validate(const NodeInfo& node);
  // Reads the other inputs and allocates output 0. Empty if that has no elements.
  std::optional<Call> make_call(const RunContext& context, const Tensor& key,
                                const Tensor& value) const;
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
