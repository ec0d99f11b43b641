#include "library/ops/lstm.h"

namespace onnxopt {
namespace {

size_t get_first_state_input(const LstmSpec& spec) {
  return LstmSpec::kLengthsInput + spec.has_lengths;
}

int64_t count_weight_rows(const LstmSpec& spec) {
  const int64_t total_k =
      spec.in_features + (spec.layers - 1) * spec.out_features() + spec.layers * spec.hidden_size;
  const int64_t rows =
      count_elements({spec.direction_count(), total_k, spec.columns() / kPanelWidth});
  require(rows <= kMaxFeatures, "the weight is too large: weight_rows=", rows, " is over ",
          kMaxFeatures);
  return rows;
}

std::vector<QuantizedWeight> read_quantized_matrices(const NodeInfo& node, const LstmSpec& spec,
                                                     size_t scales_input) {
  std::vector<QuantizedLayout> layouts;
  int64_t words = 0, blocks = 0, features = 0;
  for (int64_t index = 0; index < 2 * spec.layers * spec.direction_count(); ++index) {
    const int64_t layer = index / 2 / spec.direction_count();
    layouts.push_back(
        {spec.format, spec.columns(), index % 2 ? spec.hidden_size : spec.get_input_k(layer)});
    words += layouts.back().words_per_column();
    blocks += layouts.back().blocks_per_column();
    features += layouts.back().features;
  }
  const int64_t panel_count = layouts[0].panel_count();
  QuantizedWeight next = read_quantized_tensors(
      node, layouts[0],
      {LstmSpec::kWeightInput, {panel_count * words, kPanelWidth, layouts[0].elements_per_word()}},
      {scales_input, {panel_count * blocks, kPanelWidth}}, {scales_input + 1, {features}});

  std::vector<QuantizedWeight> matrices;
  for (const QuantizedLayout& layout : layouts) {
    next.layout = layout;
    require_overflow_bounds(matrices.emplace_back(next));
    next.values =
        static_cast<const uint32_t*>(next.values) + layout.words_per_column() * spec.columns();
    next.scales += layout.blocks_per_column() * spec.columns();
    next.smoothing_scales += layout.features;
  }
  return matrices;
}

RowStrides get_row_strides(SequenceLayout layout, const LstmCall& call) {
  return layout == SequenceLayout::kTimeMajor ? RowStrides{call.batch, 1}
                                              : RowStrides{1, call.steps};
}

const int32_t* read_lengths(const RunContext& context, const LstmCall& call) {
  const Tensor tensor = context.get_input(LstmSpec::kLengthsInput, IndexType::kI32, "lengths");
  require_shape(tensor.shape == Shape{call.batch}, tensor, "lengths", "[batch] = [", call.batch,
                "]");
  return static_cast<const int32_t*>(tensor.data);
}

}  // namespace

void LstmSpec::validate(const NodeInfo& node) {
  require(layers <= kMaxLayers, "layers=", layers, " is not between 1 and ", kMaxLayers);
  require(format != Format::kFp8 && format != Format::kAffine8 && !is_block_format(format),
          "format=", format, " is not supported by LSTM");
  const size_t scales_input = get_first_state_input(*this) + state_count() * has_initial_states;
  node.require_input_count(scales_input + (is_quantized(*this) ? 2 : 0));
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  const Shape shape{count_weight_rows(*this), kPanelWidth};
  if (is_quantized(*this)) {
    quantized_weight = read_quantized_matrices(node, *this, scales_input);
  } else {
    node.resolve_input_type(kWeightInput, weight_type);
    weight = node.require_constant(kWeightInput, weight_type, shape, "the weight");
  }
  node.require_constant(kBiasInput, ElementType::kF32, {layers * direction_count(), bias_columns()},
                        "the bias");
}

void LstmSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  require_shape(input.shape.size() == 3 && input.shape[2] == in_features, input, "the input",
                "of three axes, the last of size in_features=", in_features);
  Call call{};
  const bool is_batch_major = input_layout == SequenceLayout::kBatchMajor;
  call.steps = input.shape[is_batch_major];
  call.batch = input.shape[!is_batch_major];
  call.bias = static_cast<const float*>(context.get_input(kBiasInput).data);
  call.input = input.data;
  call.input_strides = get_row_strides(input_layout, call);
  call.output_strides = get_row_strides(output_layout, call);
  if (has_lengths) call.lengths = read_lengths(context, call);

  const Shape state_shape{layers * direction_count(), call.batch, hidden_size};
  const auto read_state = [&](size_t index) {
    const Tensor state = context.get_input(index, output_type, "an initial state");
    require_shape(state.shape == state_shape, state, "an initial state",
                  "[layers * directions, batch, hidden_size] = ", state_shape);
    return state.data;
  };
  if (has_initial_states) {
    call.initial_hidden = read_state(get_first_state_input(*this));
    if (!is_gru()) call.initial_cell = read_state(get_first_state_input(*this) + 1);
  }
  Shape shape{call.steps, call.batch, out_features()};
  if (output_layout == SequenceLayout::kBatchMajor) std::swap(shape[0], shape[1]);
  call.output = context.allocate_output(0, shape);
  if (outputs_states) {
    call.final_hidden = context.allocate_output(1, state_shape);
    if (!is_gru()) call.final_cell = context.allocate_output(2, state_shape);
  }
  if (call.batch > 0 && (call.steps > 0 || outputs_states)) kernel.run(context, call);
}

}  // namespace onnxopt
