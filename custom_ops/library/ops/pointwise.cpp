#include "library/ops/pointwise.h"

#include <algorithm>

namespace onnxopt {

void PointwiseSpec::validate(const NodeInfo& node) {
  resolve_operand_types(node, epilogue, kDataInput + 1);
  reject_operands(epilogue, OperandKind::kGemm);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  require(input_layout == ImageLayout::kChannelsLast || output_layout == ImageLayout::kChannelsLast,
          "input_layout and output_layout are both channels_first");
}

void PointwiseSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  Shape shape = input.shape;
  const bool is_transpose = input_layout != output_layout;
  const size_t min_rank = is_transpose ? 2 : 1;
  require_shape(shape.size() >= min_rank, input, "the input", "of rank ", min_rank, " or more");
  if (input_layout == ImageLayout::kChannelsFirst) {
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  }
  require_shape(shape.back() == channels, input, "the input", input_layout,
                " with channels=", channels);

  Call call{};
  call.strides = {input.row_stride, context.get_output_row_stride()};
  call.input = input.data;
  call.operands = bind_operands(context, epilogue, kDataInput + 1, shape);
  const int64_t rows = count_elements(shape) / channels;
  call.batch = is_transpose ? shape[0] : 1;
  if (output_layout == ImageLayout::kChannelsFirst) {
    std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  }
  call.output = context.allocate_output(0, shape);
  if (rows == 0) return;
  call.pixels = rows / call.batch;
  kernel.run(context, call);
}

}  // namespace onnxopt
