// Quantizes an affine8 GEMM's input to uint8, with the arithmetic of QuantizeLinear and
// DynamicQuantizeLinear. The scale and the zero point stay in device memory.
#pragma once

#include "cuda/kernels/common/affine_arguments.h"
#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

template <class Source, int kChannels, int kThreads>
class AffineQuantizer {
  static constexpr int kVectorSize = kQuantizeVectorSize;
  static constexpr int kVectorCount =
      kCeilDiv<kChannels, kVectorBytes> * kVectorBytes / kVectorSize;  // padded
  static constexpr float kMaxValue = 255;

 public:
  DEVICE explicit AffineQuantizer(const AffineArguments& arguments) : arguments_(arguments) {
    ptx::pdl_wait_and_trigger();
  }

  DEVICE void measure_range() const {
    constexpr int kLength = kVectorBytes / kSizeOf<Source>, kLoads = 4;
    const auto* const input = static_cast<const typename Source::Bits*>(arguments_.input);
    const int64_t end = arguments_.element_count / kLength * kLength;
    const int64_t stride = int64_t{gridDim.x} * kThreads * kLength;
    ValueRange range = {};
    for (int64_t first = (blockIdx.x * kThreads + threadIdx.x) * kLength; first < end;
         first += kLoads * stride) {
      Vector<Source, kLength, true> vectors[kLoads];
      UNROLL for (int i = 0; i < kLoads; ++i) {
        vectors[i].load(input + first + i * stride, first + i * stride < end);
      }
      UNROLL for (const auto& vector : vectors) {
        UNROLL for (int i = 0; i < kLength; ++i) extend(range, {vector[i], vector[i]});
      }
    }
    if (end + threadIdx.x < arguments_.element_count) {
      const float value = load_value<Source>(input, end + threadIdx.x);
      extend(range, {value, value});
    }
    range = reduce_range(range);
    if (threadIdx.x == 0) arguments_.partial_ranges[blockIdx.x] = range;
  }

  // kRowThreads threads share each row. To sum it, they must be a power of 2 within a warp.
  template <int kRowThreads, bool kIsDynamic, bool kSumsRows, bool kIsImage>
  DEVICE void quantize() const {
    const InputQuantization quantization =
        kIsDynamic ? compute_quantization() : arguments_.quantization;
    if (blockIdx.x == 0 && threadIdx.x == 0) *arguments_.gemm_quantization = quantization;
    const auto [row, first] = get_thread_coord<kRowThreads, 1>();
    const bool has_row = row < limit_rows(arguments_.rows, arguments_.row_limit);

    uint32_t source_row = row;
    bool is_padding = false;  // which reads as 0, and so becomes the zero point
    if constexpr (kIsImage) {
      const Geometry& geometry = arguments_.geometry;
      const auto [batch, y, x] = get_output_pixel(geometry, row);
      const Pixel pixel{batch, y - geometry.pad_top, x - geometry.pad_left};
      source_row = get_input_index(geometry, pixel);
      is_padding =
          !is_in_bounds(pixel.y, geometry.height) || !is_in_bounds(pixel.x, geometry.width);
    }

    int32_t sum = 0;
#pragma unroll 2
    for (int vector = first; vector < (has_row ? kVectorCount : 0); vector += kRowThreads) {
      const int channel = vector * kVectorSize;
      const auto values = RowAccessor<Source, kChannels, kVectorSize>::load(
          arguments_.input, source_row, channel, !is_padding && channel < kChannels);
      uint32_t bytes[kVectorSize];
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        const bool is_channel = kChannels % kVectorBytes == 0 || channel + i < kChannels;
        bytes[i] = is_channel ? quantize_value(values[i], quantization) : 0;
        sum += bytes[i];
      }
      static_cast<uint2*>(arguments_.output)[int64_t{row} * kVectorCount + vector] = {
          pack_bytes(bytes), pack_bytes(bytes + 4)};
      if constexpr (kRowThreads >= kVectorCount) break;
    }
    if constexpr (kSumsRows) {
      UNROLL for (int lane_mask = 1; lane_mask < kRowThreads; lane_mask *= 2) {
        sum += __shfl_xor_sync(~0u, sum, lane_mask);
      }
      if (has_row && first == 0) arguments_.row_sums[row] = sum;
    }
  }

 private:
  DEVICE static void extend(ValueRange& range, ValueRange other) {
    range = {fminf(range.min, other.min), fmaxf(range.max, other.max)};
  }

  // Called by the whole block.
  DEVICE static ValueRange reduce_range(ValueRange range) {
    UNROLL for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
      extend(range, {__shfl_xor_sync(~0u, range.min, lane_mask),
                     __shfl_xor_sync(~0u, range.max, lane_mask)});
    }
    __shared__ ValueRange warp_ranges[kThreads / kWarpSize];
    if (threadIdx.x % kWarpSize == 0) warp_ranges[threadIdx.x / kWarpSize] = range;
    __syncthreads();
    UNROLL for (ValueRange other : warp_ranges) extend(range, other);
    return range;
  }

  DEVICE InputQuantization compute_quantization() const {
    const ValueRange range = reduce_range(int(threadIdx.x) < arguments_.partial_count
                                              ? arguments_.partial_ranges[threadIdx.x]
                                              : ValueRange{});
    const float scale = range.max == range.min ? 1 : (range.max - range.min) / kMaxValue;
    return {scale, int32_t(quantize_value(-range.min, {scale, 0}))};
  }

  // The division is IEEE-rounded, since exact ties are common in a quantized model.
  DEVICE static uint32_t quantize_value(float value, InputQuantization quantization) {
    const auto [scale, zero_point] = quantization;
    const float clipped =
        fminf(fmaxf(value, -zero_point * scale), (kMaxValue - zero_point) * scale);
    return (round_to_integer(ptx::div_rounded(clipped, scale)) + zero_point) & 0xff;
  }

  const AffineArguments& arguments_;
};

// Adds the sums of the pixels in each output pixel's window. The image includes its padding.
template <class Window>
DEVICE void sum_windows(const SpatialArguments& arguments) {
  using AxisH = typename Window::AxisH;
  using AxisW = typename Window::AxisW;
  const Geometry& geometry = arguments.geometry;
  const int pixel = get_thread_coord<1, 1>().row;
  const uint32_t origin =
      get_input_index(geometry, Window::get_origin(geometry, get_output_pixel(geometry, pixel)));
  materialize_and_pdl_wait(origin);
  if (pixel >= arguments.out_pixels) return;
  int32_t sum = 0;
  for (int y = 0; y < AxisH::kSize; ++y) {
    for (int x = 0; x < AxisW::kSize; ++x) {
      const uint32_t offset = y * AxisH::kDilation * geometry.width + x * AxisW::kDilation;
      sum += static_cast<const int32_t*>(arguments.input)[origin + offset];
    }
  }
  static_cast<int32_t*>(arguments.output)[pixel] = sum;
}

}  // namespace onnxopt::cuda
