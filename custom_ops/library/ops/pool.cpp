#include "library/ops/pool.h"

#include <algorithm>

namespace onnxopt {

void PoolSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  for (const WindowAxis& axis : window.axes) {
    require(axis.dilation == 1, "dilation=", axis.dilation, " is not supported");
    const int pad = std::max(axis.pad_before, axis.pad_after);
    require(pad < axis.size, "pad=", pad, " is not smaller than kernel size ", axis.size);
  }
}

void PoolSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  NhwcSizes sizes = get_input_sizes(input, window.spatial_rank, channels);
  if (is_global()) {
    sizes.out_height = sizes.out_width = 1;
  } else {
    compute_output_sizes(window, padding, sizes,
                         ceil_mode ? WindowFit::kCeil : WindowFit::kTruncate);
  }
  void* output = context.allocate_output(0, get_output_shape(sizes, window.spatial_rank, channels));
  const CallStrides strides{input.row_stride, context.get_output_row_stride()};
  if (sizes.out_pixels()) kernel.run(context, {sizes, input.data, output, strides});
}

}  // namespace onnxopt
