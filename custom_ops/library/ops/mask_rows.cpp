#include "library/ops/mask_rows.h"

namespace onnxopt {
namespace {

TokenStrides get_token_strides(const Shape& shape) {
  return {shape[0] == 1 ? 0 : shape[1], shape[1] != 1};
}

}  // namespace

void MaskRowsSpec::validate(const NodeInfo& node) {
  node.require_input_count(kMaskInput + 1);
  node.resolve_input_type(kTypeInput, output_type);
}

void MaskRowsSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  require_shape(input.shape.size() == 3 && input.shape[2] == features, input, "the input",
                "[batch, length, ", features, "]");
  const Tensor mask = context.get_input(kMaskInput, mask_type, "the mask");
  require_shape(mask.shape.size() == 2, mask, "the mask", "[batch, length]");
  Shape shape = input.shape;
  broadcast_with(shape, {mask.shape[0], mask.shape[1], 1});
  void* output = context.allocate_output(0, shape);
  if (count_elements(shape) == 0) return;
  const auto row_map = context.get_row_map();
  if (row_map) {
    row_map->require_sizes(input.shape[0], input.shape[1]);
    row_map->require_sizes(shape[0], shape[1]);
  }
  kernel.run(context, {shape[0], shape[1], features * get_element_size(output_type),
                       get_token_strides(input.shape), get_token_strides(mask.shape), input.data,
                       mask.data, output, row_map});
}

}  // namespace onnxopt
