#include "library/ops/window.h"

#include <algorithm>
#include <charconv>

namespace onnxopt {
namespace {

WindowAxis parse_window_axis(std::string_view text) {
  WindowAxis axis;
  int* const fields[] = {&axis.size, &axis.stride, &axis.dilation, &axis.pad_before,
                         &axis.pad_after};
  const auto parts = split(text, '.');
  bool is_valid = parts.size() == std::size(fields);
  for (size_t i = 0; is_valid && i < parts.size(); ++i) {
    const char* end = parts[i].data() + parts[i].size();
    const auto parsed = std::from_chars(parts[i].data(), end, *fields[i]);
    const int min_value = i < 3 ? 1 : 0;
    is_valid = parsed.ec == std::errc{} && parsed.ptr == end && *fields[i] >= min_value &&
               *fields[i] <= kMaxWindow;
  }
  require(is_valid, "malformed window axis '", text, "'");
  return axis;
}

int64_t compute_output_size(const WindowAxis& axis, Padding padding, WindowFit fit,
                            int64_t input_size, int& pad_before, int& pad_after) {
  pad_before = axis.pad_before;
  pad_after = axis.pad_after;
  if (padding != Padding::kExplicit) {
    const int64_t output_size = (input_size + axis.stride - 1) / axis.stride;
    const int64_t total_pad =
        std::max<int64_t>(0, (output_size - 1) * axis.stride + axis.dilated_size() - input_size);
    pad_before = padding == Padding::kSameUpper ? total_pad / 2 : total_pad - total_pad / 2;
    pad_after = total_pad - pad_before;
  }
  // Division truncates, as in onnxruntime, so a pool's first window may overhang.
  const int64_t margin = input_size + pad_before + pad_after - axis.dilated_size();
  const bool is_ceil = fit == WindowFit::kCeil;
  const int64_t last_index =
      (is_ceil && margin > 0 ? margin + axis.stride - 1 : margin) / axis.stride;
  require(fit == WindowFit::kWhole ? margin >= 0 : input_size > 0 && last_index >= -1,
          "input size ", input_size, " with pads ", pad_before, " and ", pad_after,
          " is empty or smaller than the window of ", axis.dilated_size());
  if (margin < 0 && !is_ceil) pad_after -= margin;  // a padded average counts the whole window
  const bool starts_in_padding = is_ceil && last_index * axis.stride >= input_size + pad_before;
  return starts_in_padding ? last_index : last_index + 1;
}

}  // namespace

Window read_window(const NodeInfo& node) {
  const std::string text = node.get_string("window");
  const auto axis_texts = split(text, ',');
  require(axis_texts.size() <= 2, "the window has ", axis_texts.size(), " axes, not 1 or 2");
  Window window{{}, static_cast<int>(axis_texts.size())};
  window.axes[1] = parse_window_axis(axis_texts.back());
  if (axis_texts.size() == 2) window.axes[0] = parse_window_axis(axis_texts[0]);
  return window;
}

NhwcSizes get_input_sizes(const Tensor& input, int spatial_rank, int64_t channels,
                          ImageLayout layout) {
  const Shape& shape = input.shape;
  const bool is_nchw = layout == ImageLayout::kChannelsFirst;
  require_shape(
      std::ssize(shape) == spatial_rank + 2 && (is_nchw ? shape[1] : shape.back()) == channels,
      input, "the input", "of rank ", spatial_rank + 2, " with ", channels, " channels");
  NhwcSizes sizes{};
  sizes.batch = shape[0];
  sizes.height = spatial_rank == 2 ? shape[1 + is_nchw] : 1;
  sizes.width = shape[spatial_rank + is_nchw];
  require_shape(std::max(sizes.height, sizes.width) <= kMaxFeatures, input, "the input", "at most ",
                kMaxFeatures, " in height and width");
  return sizes;
}

void compute_output_sizes(const Window& window, Padding padding, NhwcSizes& sizes, WindowFit fit) {
  sizes.out_height = compute_output_size(window.axes[0], padding, fit, sizes.height, sizes.pad_top,
                                         sizes.pad_bottom);
  sizes.out_width = compute_output_size(window.axes[1], padding, fit, sizes.width, sizes.pad_left,
                                        sizes.pad_right);
}

Shape get_output_shape(const NhwcSizes& sizes, int spatial_rank, int64_t channels) {
  if (spatial_rank == 1) return {sizes.batch, sizes.out_width, channels};
  return {sizes.batch, sizes.out_height, sizes.out_width, channels};
}

}  // namespace onnxopt
