#include "library/ops/col2im.h"

namespace onnxopt {
namespace {

int64_t compute_output_size(const WindowAxis& axis, int64_t input_size) {
  const int64_t uncropped_size = (input_size - 1) * axis.stride + axis.dilated_size();
  const int64_t size = uncropped_size - axis.pad_before - axis.pad_after;
  require(size >= 1 && uncropped_size <= kMaxFeatures, "input size ", input_size, " with stride ",
          axis.stride, " gives output size ", size, ", which is not between 1 and ", kMaxFeatures);
  return size;
}

}  // namespace

void Col2ImSpec::validate(const NodeInfo& node) {
  require(patch_size() <= kMaxFeatures, "patch_size=", patch_size(), " is over ", kMaxFeatures);
  resolve_operand_types(node, epilogue, kDataInput + 1);
  reject_operands(epilogue, OperandKind::kGemm);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
}

void Col2ImSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  NhwcSizes sizes = get_input_sizes(input, window.spatial_rank, patch_size());
  sizes.out_height = compute_output_size(window.axes[0], sizes.height);
  sizes.out_width = compute_output_size(window.axes[1], sizes.width);
  sizes.pad_top = window.axes[0].pad_before;
  sizes.pad_left = window.axes[1].pad_before;
  const Shape shape = get_output_shape(sizes, window.spatial_rank, channels);
  const EpilogueOperands operands = bind_operands(context, epilogue, kDataInput + 1, shape);
  void* output = context.allocate_output(0, shape);
  const CallStrides strides{.output = context.get_output_row_stride()};
  if (sizes.batch) kernel.run(context, {{sizes, input.data, output, strides}, operands});
}

}  // namespace onnxopt
