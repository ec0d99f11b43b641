// Pooling of NHWC tensors. Max pooling propagates NaN.
#pragma once

#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

enum class PoolMode { kMax, kAverage, kPaddedAverage };

template <PoolMode kMode, int kVectorSize>
struct PoolAccumulator {
  float values[kVectorSize];

  DEVICE PoolAccumulator() {
    UNROLL for (float& value : values) value = kMode == PoolMode::kMax ? -INFINITY : 0;
  }

  template <class Operand>
  DEVICE void accumulate(const Operand& operand) {
    UNROLL for (int i = 0; i < kVectorSize; ++i) {
      values[i] =
          kMode == PoolMode::kMax ? ptx::max_nan(values[i], operand[i]) : values[i] + operand[i];
    }
  }

  DEVICE void finalize(float count) {
    if constexpr (kMode != PoolMode::kMax) {
      UNROLL for (float& value : values) value = ptx::div_full(value, count);
    }
  }
};

// The number of window elements along one axis that count towards an average.
template <PoolMode kMode, class Axis>
DEVICE int count_window_elements(int begin, int size, int pad_after) {
  return kMode == PoolMode::kPaddedAverage ? min(Axis::kSize, size + pad_after - begin)
                                           : min(begin + Axis::kSize, size) - max(begin, 0);
}

// One thread per vector of each output pixel.
template <PoolMode kMode, class Window, class Input, class Output, int kChannels, int kVectorSize>
DEVICE void pool(const SpatialArguments& arguments) {
  using AxisH = typename Window::AxisH;
  using AxisW = typename Window::AxisW;
  constexpr int kUnrollH = Window::kTaps <= 16 ? AxisH::kSize : 1;
  const Geometry& geometry = arguments.geometry;
  const auto [output_index, channel] = get_thread_coord<kChannels, kVectorSize>();
  const Pixel origin = Window::get_origin(geometry, get_output_pixel(geometry, output_index));
  materialize_and_pdl_wait(origin.batch, origin.y, origin.x, channel);
  if (output_index >= arguments.out_pixels) return;

  PoolAccumulator<kMode, kVectorSize> accumulator;
#pragma unroll kUnrollH
  for (int tap_y = 0; tap_y < AxisH::kSize; ++tap_y) {
#pragma unroll 8
    for (int tap_x = 0; tap_x < AxisW::kSize; ++tap_x) {
      Pixel pixel{origin.batch, origin.y + tap_y, origin.x + tap_x};
      bool is_valid =
          is_in_bounds(pixel.y, geometry.height) && is_in_bounds(pixel.x, geometry.width);
      if constexpr (kMode == PoolMode::kMax) {  // the clamped pixel is also in the window
        pixel.y = min(max(pixel.y, 0), geometry.height - 1);
        pixel.x = min(max(pixel.x, 0), geometry.width - 1);
        is_valid = true;
      }
      accumulator.accumulate(RowAccessor<Input, kChannels, kVectorSize>::load(
          arguments.input, get_input_index(geometry, pixel), channel, is_valid,
          arguments.input_gap));
    }
  }
  accumulator.finalize(
      count_window_elements<kMode, AxisH>(origin.y, geometry.height, geometry.pad_bottom) *
      count_window_elements<kMode, AxisW>(origin.x, geometry.width, geometry.pad_right));
  RowAccessor<Output, kChannels, kVectorSize>::store(arguments.output, output_index, channel,
                                                     accumulator.values, arguments.output_gap);
}

// One block per kBlockVectors vectors of each split of each image. Its threads stride over the
// pixels.
template <PoolMode kMode, class Input, class Output, int kChannels, int kVectorSize,
          int kBlockVectors, int kThreads>
DEVICE void global_pool(const GlobalPoolArguments& arguments) {
  constexpr int kChannelSplits = kCeilDiv<kChannels, kBlockVectors * kVectorSize>,
                kWarps = kThreads / kWarpSize;
  __shared__ float warp_results[kWarps][kBlockVectors][kVectorSize];
  const uint32_t split = blockIdx.x / kChannelSplits, vector = threadIdx.x % kBlockVectors;
  const int channel = (blockIdx.x % kChannelSplits * kBlockVectors + vector) * kVectorSize;
  const int image_start = split / arguments.split_count * arguments.pixels;
  const int begin = split % arguments.split_count * arguments.pixels_per_split;
  const int end =
      channel < kChannels ? min(begin + arguments.pixels_per_split, arguments.pixels) : 0;
  materialize_and_pdl_wait(image_start, begin, end);

  PoolAccumulator<kMode, kVectorSize> accumulator;
  // Four loads are in flight at a time. Past the end, max pooling repeats the first of them.
  constexpr int kStride = kThreads / kBlockVectors;
  for (int pixel = begin + threadIdx.x / kBlockVectors; pixel < end; pixel += 4 * kStride) {
    UNROLL for (int load_pixel = pixel; load_pixel < pixel + 4 * kStride; load_pixel += kStride) {
      accumulator.accumulate(RowAccessor<Input, kChannels, kVectorSize>::load(
          arguments.input, image_start + (load_pixel < end ? load_pixel : pixel), channel,
          load_pixel < end || kMode == PoolMode::kMax));
    }
  }
  UNROLL for (int lane_mask = kBlockVectors; lane_mask < kWarpSize; lane_mask *= 2) {
    float other_values[kVectorSize];
    UNROLL for (int i = 0; i < kVectorSize; ++i) other_values[i] =
        __shfl_xor_sync(~0u, accumulator.values[i], lane_mask);
    accumulator.accumulate(other_values);
  }
  if (threadIdx.x % kWarpSize < kBlockVectors) {
    UNROLL for (int i = 0; i < kVectorSize; ++i) warp_results[threadIdx.x / kWarpSize][vector][i] =
        accumulator.values[i];
  }
  __syncthreads();
  if (threadIdx.x >= kBlockVectors || channel >= kChannels) return;
  UNROLL for (int warp = 1; warp < kWarps; ++warp)
      accumulator.accumulate(warp_results[warp][vector]);
  accumulator.finalize(arguments.divisor);
  RowAccessor<Output, kChannels, kVectorSize>::store(arguments.output, split, channel,
                                                     accumulator.values);
}

}  // namespace onnxopt::cuda
