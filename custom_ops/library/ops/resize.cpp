#include "library/ops/resize.h"

namespace onnxopt {
namespace {

int64_t compute_output_size(int64_t input_size, int64_t requested, bool is_scale) {
  if (input_size == 0 && (is_scale || requested == 0)) return 0;
  const int64_t multiplier = is_scale ? input_size : 1;
  require(input_size >= 1 && requested >= 1 && requested <= kMaxFeatures / multiplier,
          "cannot resize ", input_size, " pixels with ", is_scale ? "scale=" : "size=", requested);
  return multiplier * requested;
}

}  // namespace

void ResizeSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
}

void ResizeSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  NhwcSizes sizes = get_input_sizes(input, 2, channels);
  const Tensor sizes_tensor = context.get_input(kSizesInput, IndexType::kI64, "the sizes input");
  require_shape(sizes_tensor.shape == Shape{2}, sizes_tensor, "the sizes input", "[2]");
  const auto* requested = static_cast<const int64_t*>(sizes_tensor.data);
  sizes.out_height = compute_output_size(sizes.height, requested[0], uses_scales);
  sizes.out_width = compute_output_size(sizes.width, requested[1], uses_scales);
  void* output = context.allocate_output(0, get_output_shape(sizes, 2, channels));
  const CallStrides strides{input.row_stride, context.get_output_row_stride()};
  if (sizes.out_pixels()) kernel.run(context, {sizes, input.data, output, strides});
}

}  // namespace onnxopt
