// Arguments of the Conv, Pool, Resize and Pointwise kernels, shared with the launcher. A change
// here requires a new plan version.
#pragma once

#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda {

// The input and output pixels of a whole batch are indexed with 32 bits.
inline constexpr int64_t kMaxPixels = 1 << 30;

struct Geometry {
  int32_t height, width;
  FastDivisor out_height, out_width;
  int32_t pad_top, pad_left, pad_bottom, pad_right;
};

struct ConvArguments {
  GemmArguments gemm;  // one row per output pixel
  Geometry geometry;
  FastDivisor tiles_per_row;  // depthwise only: thread tiles in one output row
};

// For pooling, resizing and explicit im2col.
struct SpatialArguments {
  const void* input;
  void* output;
  Geometry geometry;
  int32_t out_pixels;
  int32_t input_gap = 0, output_gap = 0;  // as in RowGaps
};

// Reduces each image to `split_count` values per channel, each from up to `pixels_per_split`
// pixels.
struct GlobalPoolArguments {
  const void* input;
  void* output;
  int32_t pixels, split_count, pixels_per_split;
  float divisor;  // for an average
};

// Row i of the output reads row i / repeats % rows.
struct BroadcastRows {
  const void* data;
  FastDivisor repeats, rows;
};

struct PointwiseArguments {
  const void* input;
  void* output;
  BroadcastRows operands[kMaxEpilogueOps];
  float parameters[kMaxEpilogueOps][2];
  RowGaps gaps;
  int32_t rows;
  FastDivisor pixels;  // per image, if the input or output is NCHW
  RowLimit row_limit;
};

struct Col2ImArguments {
  PointwiseArguments pointwise;
  Geometry geometry;
};

// Pixels per block in a kernel that transposes between NCHW and NHWC.
inline constexpr int kTransposePixels = 64;

// A grouped convolution is split into bands of `band_n` output channels, each a dense convolution
// of a range of input channels. Returns the start of that range, rounded down to `alignment`.
HOST_AND_DEVICE constexpr int get_first_input_channel(int column, int band_n, int group_outputs,
                                                      int group_inputs, int alignment) {
  return column / band_n * band_n / group_outputs * group_inputs / alignment * alignment;
}

}  // namespace onnxopt::cuda
