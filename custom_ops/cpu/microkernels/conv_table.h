// The microkernels of Conv, Pool and Resize. The table exists once per ISA.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// How a window is reduced, per channel.
enum class Reduction { kWeightedSum, kSum, kMax };

// Computes consecutive pixels of one output row of a depthwise convolution or a pool. Strides and
// offsets count elements.
//
// Channels are processed one panel at a time, and the last panel overlaps the previous one. With
// fewer than kPanelWidth channels, a whole panel is still read and written.
struct DepthwiseArgs {
  const float* input;  // the first input row of the windows that is not padding
  int64_t window_rows, row_stride;
  int64_t row_length;    // taps outside [0, row_length) are skipped
  int64_t first_offset;  // of the first window within the input row
  int64_t pixel_count, pixel_stride;
  int64_t window_columns, tap_stride;
  int64_t channels;

  // Laid out as [panel][pass][window row][window column][kPanelWidth]. Points at the weights for
  // the row at `input`.
  const float* weights;
  int64_t weight_pass_stride;
  // One pass over the window per input channel of a group. If `input_pass_stride` is 0, a group is
  // a power of two of lanes within one vector, and between passes each accumulator rotates to the
  // previous lane of its group. Otherwise each pass reads `input_pass_stride` channels further on.
  int pass_count;
  int64_t input_pass_stride;
  const float* zeros;           // one pixel of padding, for an unrolled kernel
  const float* average_scales;  // per pixel, the scale that turns a kSum into an average

  RegisterEpilogue epilogue;
  float* dst;
  int64_t dst_stride;
  // The next call's output address, which may be invalid. Each panel of each pixel prefetches from
  // it and advances it by `prefetch_increment` bytes.
  uintptr_t next_output;
  int64_t prefetch_increment;
};

// The square windows that have an unrolled depthwise kernel, with their stride along the width.
struct UnrolledWindow {
  int size, stride;
};
inline constexpr int kUnrolledWindowCount = 4;
inline constexpr UnrolledWindow kUnrolledWindows[kUnrolledWindowCount] = {
    {3, 1}, {3, 2}, {5, 1}, {5, 2}};

// Winograd F(m x m, 3x3) computes an output tile from (m + 2)^2 multiplications, one per point.
// Along each axis the interpolation points are 0, plus and minus each of kWinogradPoints, and
// infinity. For m = 4 they give less than half the rounding error of the usual points 1 and 2.
inline constexpr int kWinogradTileSizes[] = {2, 4};
inline constexpr float kWinogradPoints[][2] = {{1}, {0.625f, 1.5f}};
inline constexpr int kWinogradVariantCount = 2, kMaxWinogradTileSize = 4, kMaxWinogradPoints = 36;

// Requires channels >= kPanelWidth. The last panel overlaps the previous one.
struct WinogradInputArgs {
  const float* pixels[kMaxWinogradPoints];
  int64_t channels;
  float* transformed;
  int64_t point_stride;
};

// Requires `channels` to be a multiple of kPanelWidth.
struct WinogradOutputArgs {
  const float* transformed;
  int64_t point_stride;
  int64_t channels;
  int valid_height, valid_width;  // the part of the tile inside the output
  RegisterEpilogue epilogue;
  int64_t m_stride_x, m_stride_y;  // addend rows between adjacent pixels of the tile
  float* dst;
  int64_t dst_stride_x, dst_stride_y;
  const float* scales;  // of integer sums, by channel
};

struct WinogradTransformKernels {
  void (*transform_input)(const WinogradInputArgs&);
  bool (*transform_output)(const WinogradOutputArgs&);  // returns whether all results were finite
};

struct ConvKernels {
  int depthwise_tile_width;                    // pixels per register tile
  void (*depthwise[3])(const DepthwiseArgs&);  // indexed by Reduction
  void (*unrolled_depthwise[kUnrolledWindowCount])(const DepthwiseArgs&);
  // Writes each column's max, or its sum times `scale`.
  void (*reduce_rows)(Reduction, const MatrixView&, float scale, float* dst);
  // dst = first * (1 - fraction) + second * fraction
  void (*lerp)(const float* first, const float* second, float fraction, int64_t count, float* dst);
  WinogradTransformKernels winograd[kWinogradVariantCount];
};

}  // namespace onnxopt::cpu
