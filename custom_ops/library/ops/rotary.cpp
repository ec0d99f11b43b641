#include "library/ops/rotary.h"

namespace onnxopt {

RotaryOperand make_rotary_operand(const Tensor& tensor) {
  const int64_t batch = tensor.shape[0], length = tensor.shape[1], width = tensor.shape[2];
  return {tensor.data, batch == 1 ? 0 : count_elements({length, width}), length == 1 ? 0 : width,
          count_elements({batch, length}), width};
}

void RotarySpec::validate_attributes() const {
  require(heads > 0 && head_size > 0 && heads <= kMaxFeatures / head_size, "heads=", heads,
          " times head_size=", head_size, " is not between 1 and ", kMaxFeatures);
  require(head_size % kHeadAlignment == 0, "head_size=", head_size, " is not a multiple of ",
          kHeadAlignment);
  require(offset >= 0 && offset <= kMaxFeatures && offset % kHeadAlignment == 0, "offset=", offset,
          " is not a multiple of ", kHeadAlignment, " up to ", kMaxFeatures);
  require(rotary_size > 0 && rotary_size <= head_size && rotary_size % 4 == 0,
          "rotary_size=", rotary_size,
          " is not a positive multiple of 4 up to head_size=", head_size);
  require(!has_norm || (head_size >= 16 && head_size <= 256 && (head_size & (head_size - 1)) == 0 &&
                        rotary_size % 16 == 0),
          "with a norm, head_size=", head_size,
          " must be a power of 2 from 16 to 256, and rotary_size=", rotary_size,
          " a multiple of 16");
}

void RotarySpec::validate(const NodeInfo& node) {
  validate_attributes();
  node.require_input_count(kScaleInput + has_norm);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kCosInput, table_type);
  node.resolve_input_type(kTypeInput, output_type);
}

void RotarySpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  const int64_t min_width = offset + output_width();
  require_shape(input.shape.size() == 3 && input.shape[2] >= min_width &&
                    input.shape[2] % kHeadAlignment == 0,
                input, "the input", "[batch, length, width], with a width of at least ", min_width,
                " that is a multiple of ", kHeadAlignment);
  Shape rows{1, 1};
  const auto bind_operand = [&](const Tensor& tensor) {
    broadcast_with(rows, {tensor.shape[0], tensor.shape[1]});
    return make_rotary_operand(tensor);
  };
  const auto bind_table = [&](size_t index, const char* name) {
    const Tensor table = context.get_input(index, table_type, name);
    require_shape(table.shape.size() == 3 && table.shape[2] == table_width(), table, name,
                  "[batch, length, ", table_width(), "]");
    return bind_operand(table);
  };
  Call call{};
  call.input = bind_operand(input);
  call.cos = bind_table(kCosInput, "cos");
  call.sin = bind_table(kSinInput, "sin");
  if (has_norm) {
    const Tensor scale = context.get_input(kScaleInput, ElementType::kF32, "the scale");
    const Shape expected{heads, head_size};
    require_shape(scale.shape == expected, scale, "the scale", expected);
    call.scale = static_cast<const float*>(scale.data);
  }
  call.batch = rows[0];
  call.length = rows[1];
  call.output = context.allocate_output(0, {call.batch, call.length, output_width()});
  if (call.batch == 0 || call.length == 0) return;
  if ((call.row_map = context.get_row_map())) {
    call.row_map->require_sizes(input.shape[0], input.shape[1]);
    call.row_map->require_sizes(call.batch, call.length);
  }
  kernel.run(context, call);
}

}  // namespace onnxopt
