// Validates LSTM. schema/lstm.py defines it.
#pragma once

#include "library/ops/formats.h"
#include "schema_attributes.h"

namespace onnxopt {

// Step t of sequence b is row t * step + b * sequence.
struct RowStrides {
  int64_t step, sequence;
};

struct LstmCall {
  int64_t steps;      // 0 only if the node outputs its states, which are then zero
  int64_t batch;      // at least one
  const float* bias;  // layers x directions x bias_columns, a load-time constant
  const void* input;  // rows of in_features
  void* output;       // rows of out_features
  RowStrides input_strides, output_strides;
  // Null, or one for each sequence. For a length outside [0, steps], the CPU kernel throws and the
  // CUDA kernel outputs NaN.
  const int32_t* lengths;
  // Null, or each layers x directions x batch x hidden_size in the output's type. A GRU has no cell
  // state.
  const void *initial_hidden, *initial_cell;
  void *final_hidden, *final_cell;
};

struct LstmSpec : LstmAttributes {
  using Call = LstmCall;

  // As in GemmWeight, but with a QuantizedWeight for each matrix, in the stored order.
  const void* weight;
  std::vector<QuantizedWeight> quantized_weight;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;

  bool is_gru() const { return cell == CellType::kGru; }
  int gate_count() const { return is_gru() ? kGruGates : kLstmGates; }
  int state_count() const { return is_gru() ? 1 : 2; }
  int direction_count() const { return direction == Direction::kBidirectional ? 2 : 1; }
  bool is_reverse(int direction_index) const {
    return direction_index == 1 || direction == Direction::kReverse;
  }
  int64_t out_features() const { return direction_count() * hidden_size; }
  int64_t get_input_k(int64_t layer) const { return layer == 0 ? in_features : out_features(); }

  // A group is kPanelWidth hidden units, and has one panel for each gate.
  int64_t group_count() const { return (hidden_size + kPanelWidth - 1) / kPanelWidth; }
  int64_t group_columns() const { return gate_count() * kPanelWidth; }
  int64_t columns() const { return group_count() * group_columns(); }
  int64_t bias_columns() const { return (is_gru() ? 2 : 1) * columns(); }
  int64_t get_gate_column(int gate, int64_t unit) const {
    return (unit / kPanelWidth * gate_count() + gate) * kPanelWidth + unit % kPanelWidth;
  }

  // Offsets into the weight, in elements.
  int64_t get_input_matrix_offset(int64_t layer, int direction_index) const {
    const int64_t earlier_input_k = layer == 0 ? 0 : in_features + (layer - 1) * out_features();
    const int64_t layer_start = direction_count() * (earlier_input_k + layer * hidden_size);
    return (layer_start + direction_index * (get_input_k(layer) + hidden_size)) * columns();
  }
  int64_t get_hidden_matrix_offset(int64_t layer, int direction_index) const {
    return get_input_matrix_offset(layer, direction_index) + get_input_k(layer) * columns();
  }
  static int64_t get_matrix_index(int64_t gemm_k, int64_t k, int64_t column) {
    return (column / kPanelWidth * gemm_k + k) * kPanelWidth + column % kPanelWidth;
  }
};

}  // namespace onnxopt
