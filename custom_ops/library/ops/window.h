// What the NHWC ops share: the windows of convolutions and pools, and a run's spatial sizes.
#pragma once

#include <array>

#include "library/ort/api.h"

namespace onnxopt {

struct WindowAxis {
  int size = 1, stride = 1, dilation = 1, pad_before = 0, pad_after = 0;

  int64_t dilated_size() const { return int64_t{size - 1} * dilation + 1; }
};

// Height, then width. With one spatial axis, the height axis has size 1.
struct Window {
  std::array<WindowAxis, 2> axes;
  int spatial_rank;

  int64_t taps() const { return int64_t{axes[0].size} * axes[1].size; }
};

// One run's sizes. Output (y, x) starts at input (y * stride - pad_top, x * stride - pad_left).
struct NhwcSizes {
  int64_t batch, height, width, out_height, out_width;
  int pad_top, pad_left, pad_bottom, pad_right;

  int64_t out_pixels() const { return batch * out_height * out_width; }
};

// The arguments of a Pool or a Resize. The output is not empty.
struct SpatialCall {
  NhwcSizes sizes;
  const void* input;
  void* output;
  CallStrides strides = {};
};

Window read_window(const NodeInfo& node);

// Sets the batch, height and width. Throws unless `input` has that rank and those channels.
NhwcSizes get_input_sizes(const Tensor& input, int spatial_rank, int64_t channels,
                          ImageLayout layout = ImageLayout::kChannelsLast);

// Which windows have an output, as in onnxruntime.
enum class WindowFit {
  kWhole,     // Conv: those inside the padded input
  kTruncate,  // Pool: also a first window that overhangs by less than the stride
  kCeil,      // Pool with ceil_mode: also a last window that does so
};

// Sets the output sizes, which may be zero for a pool, and the pads. Throws where onnxruntime does.
void compute_output_sizes(const Window& window, Padding padding, NhwcSizes& sizes, WindowFit fit);

Shape get_output_shape(const NhwcSizes& sizes, int spatial_rank, int64_t channels);

}  // namespace onnxopt
