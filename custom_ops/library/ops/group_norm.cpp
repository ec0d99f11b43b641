#include "library/ops/group_norm.h"

namespace onnxopt {

void GroupNormSpec::validate(const NodeInfo& node) {
  require(channels % groups == 0, "channels=", channels, " is not divisible by groups=", groups);
  resolve_operand_types(node, epilogue, kAddendInput + has_addend);
  reject_operands(epilogue, OperandKind::kGemm);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  if (has_addend) node.resolve_input_type(kAddendInput, addend_type);
}

void GroupNormSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  const Shape& shape = input.shape;
  require_shape(shape.size() >= 2 && shape.back() == channels, input, "the input", "[batch, ..., ",
                channels, "]");
  const Tensor parameters =
      context.get_input(kParametersInput, ElementType::kF32, "the parameters input");
  require_shape(parameters.shape == Shape{2, channels}, parameters, "the parameters input",
                Shape{2, channels});

  Call call{};
  call.batch = shape[0];
  call.input = input.data;
  call.strides = {input.row_stride, context.get_output_row_stride()};
  call.parameters = static_cast<const float*>(parameters.data);
  Tensor addend;
  if (has_addend) {
    addend = context.get_input(kAddendInput, addend_type, "the addend");
    const int64_t min_width = addend_offset + channels;
    require_shape(addend.shape.size() == 2 && addend.shape[1] >= min_width &&
                      (addend.shape[0] == 1 || addend.shape[0] == call.batch),
                  addend, "the addend", "[", call.batch, " or 1, ", min_width, " or more]");
    call.addend_stride =
        addend.shape[0] == 1 ? 0 : resolve_stride(addend.row_stride, addend.shape[1]);
  }
  call.operands = bind_operands(context, epilogue, kAddendInput + has_addend, shape);
  call.output = context.allocate_output(0, shape);
  const int64_t rows = count_elements(shape) / channels;
  if (rows == 0) return;
  call.pixels = rows / call.batch;
  if (has_addend) {
    call.addend =
        static_cast<const std::byte*>(addend.data) + addend_offset * get_element_size(addend_type);
  }
  kernel.run(context, call);
}

}  // namespace onnxopt
