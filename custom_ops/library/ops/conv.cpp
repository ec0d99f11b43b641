#include "library/ops/conv.h"

namespace onnxopt {
namespace {

// Kernels need a non-empty input, so one pixel of an empty axis's padding becomes its content.
void move_padding_into_axis(int64_t& size, int& pad_before, int& pad_after) {
  if (size > 0) return;
  size = 1;
  --(pad_after > 0 ? pad_after : pad_before);
}

}  // namespace

void ConvSpec::validate(const NodeInfo& node) {
  require(!is_block_format(format), "format=", format, " is not supported by Conv");
  require(in_channels % groups == 0, "in_channels=", in_channels,
          " is not divisible by groups=", groups);
  require(out_channels % groups == 0, "out_channels=", out_channels,
          " is not divisible by groups=", groups);
  require(gemm_k() <= kMaxFeatures, "gemm_k=", gemm_k(), " is over ", kMaxFeatures);
  resolve_operand_types(node, epilogue, get_first_operand_input(*this));
  reject_operands(epilogue, OperandKind::kGemm);
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  const QuantizedLayout layout{format, out_channels, in_channels / groups, window.taps(), groups};
  read_gemm_weight(node, layout, {layout.panel_count(), gemm_k(), kPanelWidth}, *this);
}

void ConvSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  NhwcSizes sizes = get_input_sizes(input, window.spatial_rank, in_channels, input_layout);
  compute_output_sizes(window, padding, sizes, WindowFit::kWhole);
  const bool is_empty = sizes.height == 0 || sizes.width == 0;
  move_padding_into_axis(sizes.height, sizes.pad_top, sizes.pad_bottom);
  move_padding_into_axis(sizes.width, sizes.pad_left, sizes.pad_right);
  const Shape shape = get_output_shape(sizes, window.spatial_rank, out_channels);
  const Call call{sizes,
                  is_empty ? nullptr : input.data,
                  bind_operands(context, epilogue, get_first_operand_input(*this), shape),
                  context.allocate_output(0, shape),
                  {input.row_stride, context.get_output_row_stride()}};
  if (sizes.batch) kernel.run(context, call);
}

}  // namespace onnxopt
