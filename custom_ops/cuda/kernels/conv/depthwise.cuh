// Depthwise convolution. A thread computes one vector of channels for kTileWidth horizontally
// adjacent pixels, whose windows share their loads.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

template <class WeightType, class WindowShape, int kChannels>
struct DepthwiseExtents : Extents<WeightType, 1, kChannels, 1> {
  using Weight = WeightType;  // as [tap][channel]
  using Window = WindowShape;
};

template <class Problem, int kTileWidth>
DEVICE void depthwise_conv(const ConvArguments& arguments) {
  using AxisH = typename Problem::Window::AxisH;
  using AxisW = typename Problem::Window::AxisW;
  constexpr int kVectorSize = Problem::kVectorSize, kChannels = Problem::kColumns;
  using InputAccessor = RowAccessor<typename Problem::Input, kChannels, kVectorSize>;
  using WeightAccessor = RowAccessor<typename Problem::Weight, kChannels, kVectorSize>;
  constexpr int kInputWidth = (kTileWidth - 1) * AxisW::kStride + AxisW::kSize;
  constexpr int kUnrollH = Problem::Window::kTaps <= 9 ? AxisH::kSize : 1;
  constexpr int kUnrollW = kInputWidth <= 16 ? kInputWidth : 4;
  static_assert(kTileWidth == 1 || (AxisW::kDilation == 1 && kUnrollW == kInputWidth),
                "kTileWidth > 1 requires a dilation of 1 and a fully unrolled row");

  const Geometry& geometry = arguments.geometry;
  const GemmArguments& gemm = arguments.gemm;
  const auto [tile, channel] = get_thread_coord<kChannels, kVectorSize>();
  const auto [image_row, tile_x] = fast_divmod(tile, arguments.tiles_per_row);
  const auto [batch, y] = fast_divmod(image_row, geometry.out_height);
  const Pixel origin = Problem::Window::get_origin(geometry, {batch, y, tile_x * kTileWidth});
  // Out-of-bounds threads do not exit, because the epilogue requires whole warps.
  const uint64_t row_start = uint64_t(image_row) * geometry.out_width.value;
  const bool is_valid = row_start < gemm.rows;

  materialize_and_pdl_wait(get_input_index(geometry, origin), channel);
  Epilogue<Problem, ColumnLayout<kTileWidth, kVectorSize>, kVectorSize, 16> epilogue(
      gemm, {is_valid ? int(row_start) + tile_x * kTileWidth : 0, channel},
      is_valid ? row_start + geometry.out_width.value : 0);
  float accumulators[kTileWidth][kVectorSize] = {};
#pragma unroll kUnrollH
  for (int tap_y = 0; tap_y < AxisH::kSize; ++tap_y) {
#pragma unroll kUnrollW
    for (int input_x = 0; input_x < kInputWidth; ++input_x) {
      const Pixel pixel{batch, origin.y + tap_y * AxisH::kDilation,
                        origin.x + input_x * AxisW::kDilation};
      const auto values = InputAccessor::load(gemm.input, get_input_index(geometry, pixel), channel,
                                              is_valid && is_in_bounds(pixel.y, geometry.height) &&
                                                  is_in_bounds(pixel.x, geometry.width),
                                              gemm.gaps.input);
      UNROLL for (int output = 0; output < kTileWidth; ++output) {
        const int tap_x = input_x - output * AxisW::kStride;
        if (!is_in_bounds(tap_x, AxisW::kSize)) continue;
        const auto weights =
            WeightAccessor::load(gemm.weight, tap_y * AxisW::kSize + tap_x, channel);
        UNROLL for (int i = 0; i < kVectorSize; ++i) accumulators[output][i] +=
            values[i] * weights[i];
      }
    }
  }
  epilogue.apply([&](int row, int, float (&values)[kVectorSize]) {
    UNROLL for (int i = 0; i < kVectorSize; ++i) values[i] = accumulators[row][i];
  });
}

}  // namespace onnxopt::cuda
