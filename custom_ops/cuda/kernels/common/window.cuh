// NHWC indexing: sliding windows, and vectorized access to a pixel's channels.
#pragma once

#include "cuda/kernels/common/nhwc_arguments.h"
#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"

namespace onnxopt::cuda {

template <int kSizeValue, int kStrideValue, int kDilationValue>
struct Axis {
  static constexpr int kSize = kSizeValue, kStride = kStrideValue, kDilation = kDilationValue;
};

struct Pixel {
  int batch, y, x;
};

DEVICE bool is_in_bounds(int index, int size) { return uint32_t(index) < uint32_t(size); }

DEVICE Pixel get_output_pixel(const Geometry& geometry, uint32_t index) {
  const auto [image_row, x] = fast_divmod(index, geometry.out_width);
  const auto [batch, y] = fast_divmod(image_row, geometry.out_height);
  return {batch, y, x};
}

// The flat pixel index over the batch. For a pixel in the padding it wraps around, so that adding a
// tap's offset still gives the right index.
DEVICE uint32_t get_input_index(const Geometry& geometry, Pixel pixel) {
  return (uint32_t(pixel.batch) * geometry.height + pixel.y) * geometry.width + pixel.x;
}

template <class HeightAxis, class WidthAxis>
struct Window {
  using AxisH = HeightAxis;
  using AxisW = WidthAxis;
  static constexpr int64_t kTaps = int64_t{AxisH::kSize} * AxisW::kSize;

  // The window's top left input pixel, which may lie in the padding.
  DEVICE static Pixel get_origin(const Geometry& geometry, Pixel output) {
    return {output.batch, output.y * AxisH::kStride - geometry.pad_top,
            output.x * AxisW::kStride - geometry.pad_left};
  }
};

// Forces the compiler to compute `values` before the PDL wait. It would otherwise sink them below
// the wait, where every cycle adds to the model's latency.
template <class... Values>
DEVICE void materialize_and_pdl_wait(Values... values) {
  for (uint32_t value : {uint32_t(values)...}) ptx::fence_operand(value);
  ptx::pdl_wait_and_trigger();
}

// Assigns each thread of the grid one vector of one row. Adjacent threads get adjacent vectors.
template <int kChannels, int kVectorSize>
DEVICE Coord get_thread_coord() {
  constexpr int kVectorCount = kCeilDiv<kChannels, kVectorSize>;
  const uint64_t thread = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  return {int(thread / kVectorCount), int(thread % kVectorCount) * kVectorSize};
}

// Vector loads and stores in a [pixels, kChannels] matrix. `gap` is as in RowGaps.
template <class Type, int kChannels, int kVectorSize>
struct RowAccessor {
  using VectorType = Vector<Type, kVectorSize, kChannels % kVectorSize == 0>;

  // Returns zeros if `is_valid` is false.
  DEVICE static VectorType load(const void* data, uint32_t pixel, int channel, bool is_valid = true,
                                int gap = 0) {
    VectorType values;
    values.load(static_cast<const typename Type::Bits*>(data) + channel + get_offset(pixel, gap),
                is_valid ? count_valid(channel) : 0);
    return values;
  }

  DEVICE static void store(void* data, uint32_t pixel, int channel,
                           const float (&values)[kVectorSize], int gap = 0) {
    VectorType::template store<true>(
        static_cast<typename Type::Bits*>(data) + channel + get_offset(pixel, gap), values,
        count_valid(channel));
  }

 private:
  DEVICE static uint64_t get_offset(uint32_t pixel, int gap) {
    return uint64_t{pixel} * uint32_t(kChannels + gap);
  }
  DEVICE static int count_valid(int channel) {
    return kChannels % kVectorSize == 0 ? kVectorSize : kChannels - channel;
  }
};

}  // namespace onnxopt::cuda
