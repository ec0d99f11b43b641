// Quantizes a GEMM's input to e4m3. Each row, or each image of a convolution, is multiplied by the
// smoothing scales and then scaled so that its absmax is e4m3's maximum.
#pragma once

#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

template <class Source, int kChannels, int kThreads>
class Quantizer {
  static constexpr int kVectorSize = kQuantizeVectorSize;
  static constexpr int kVectorCount =
      kCeilDiv<kChannels, kVectorBytes> * kVectorBytes / kVectorSize;  // padded
  static constexpr float kE4m3Max = 448, kMinAbsmax = 0x1p-100f;

 public:
  DEVICE explicit Quantizer(const QuantizeArguments& arguments) : arguments_(arguments) {
    ptx::pdl_wait_and_trigger();
  }

  // kRowThreads threads share each row. Vectors that do not fit in their registers are read twice.
  template <int kRowThreads>
  DEVICE void quantize_rows() const {
    constexpr int kVectorsPerThread = kCeilDiv<kVectorCount, kRowThreads>,
                  kCachedVectors = kVectorsPerThread < 4 ? kVectorsPerThread : 4;
    const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
    const int rows = limit_rows(arguments_.rows, arguments_.row_limit);
    if (int(blockIdx.x * (kThreads / kRowThreads)) >= rows) return;
    const int first = threadIdx.x % kRowThreads, end = row < rows ? kVectorCount : 0;
    SmoothedVector cached[kCachedVectors];
    float absmax = 0;
    UNROLL for (int i = 0; i < kCachedVectors; ++i) cached[i] =
        load(row, first + i * kRowThreads, end);
    UNROLL for (const SmoothedVector& values : cached) absmax = values.update_absmax(absmax);
    for (int vector = first + kCachedVectors * kRowThreads; vector < end; vector += kRowThreads) {
      absmax = load(row, vector, end).update_absmax(absmax);
    }
    absmax = reduce_absmax<kRowThreads>(absmax);
    if (first == 0 && end) arguments_.scales[row] = compute_scale(absmax);
    UNROLL for (int i = 0; i < kCachedVectors; ++i) {
      if (first + i * kRowThreads < end) store(row, first + i * kRowThreads, cached[i], absmax);
    }
    for (int vector = first + kCachedVectors * kRowThreads; vector < end; vector += kRowThreads) {
      store(row, vector, load(row, vector, end), absmax);
    }
  }

  // An image takes two kernels of `split_count` blocks. The first stores each block's absmax.
  DEVICE void compute_image_absmax() const {
    float absmax = 0;
    for_each_thread_vector([&](int row, int vector) {
      absmax = load(row, vector, kVectorCount).update_absmax(absmax);
    });
    absmax = reduce_absmax<kThreads>(absmax);
    if (threadIdx.x == 0) arguments_.partial_absmax[blockIdx.x] = absmax;
  }

  DEVICE void quantize_image() const {
    const uint32_t split_count = arguments_.split_count, image = blockIdx.x / split_count;
    const float absmax = reduce_absmax<kThreads>(
        threadIdx.x < split_count ? arguments_.partial_absmax[image * split_count + threadIdx.x]
                                  : 0);
    if (blockIdx.x % split_count == 0 && threadIdx.x == 0) {
      arguments_.scales[image] = compute_scale(absmax);
    }
    for_each_thread_vector(
        [&](int row, int vector) { store(row, vector, load(row, vector, kVectorCount), absmax); });
  }

 private:
  struct SmoothedVector {
    float values[kVectorSize];

    DEVICE float update_absmax(float absmax) const {
      UNROLL for (float value : values) absmax = ptx::max_nan(absmax, fabsf(value));
      return absmax;
    }
  };

  DEVICE SmoothedVector load(int row, int vector, int end) const {
    const int channel = vector * kVectorSize;
    const bool is_valid = vector < end && channel < kChannels;
    const auto input =
        RowAccessor<Source, kChannels, kVectorSize>::load(arguments_.input, row, channel, is_valid);
    const auto smoothing_scales = RowAccessor<F32, kChannels, kVectorSize>::load(
        arguments_.smoothing_scales, 0, channel, is_valid);
    SmoothedVector result;
    UNROLL for (int i = 0; i < kVectorSize; ++i) result.values[i] = input[i] * smoothing_scales[i];
    return result;
  }

  DEVICE void store(int row, int vector, SmoothedVector smoothed, float absmax) const {
    const float inverse_scale = ptx::div_full(kE4m3Max, absmax);
    UNROLL for (float& value : smoothed.values) value *= inverse_scale;
    static_cast<uint2*>(arguments_.output)[int64_t{row} * kVectorCount + vector] = {
        ptx::cvt_to_e4m3x4(smoothed.values), ptx::cvt_to_e4m3x4(smoothed.values + 4)};
  }

  // The conversion would saturate an infinity. A NaN scale propagates to every output instead.
  DEVICE static float compute_scale(float absmax) {
    return absmax < INFINITY ? absmax * (1 / kE4m3Max) : NAN;
  }

  // Called by the whole block. Reduces over each group of kGroupThreads adjacent threads.
  template <int kGroupThreads>
  DEVICE static float reduce_absmax(float absmax) {
    UNROLL for (int lane_mask = 1; lane_mask < kGroupThreads && lane_mask < kWarpSize;
                lane_mask *= 2) {
      absmax = ptx::max_nan(absmax, __shfl_xor_sync(~0u, absmax, lane_mask));
    }
    if constexpr (kGroupThreads > kWarpSize) {
      __shared__ float warp_results[kThreads / kGroupThreads][kGroupThreads / kWarpSize];
      auto& group_results = warp_results[threadIdx.x / kGroupThreads];
      if (threadIdx.x % kWarpSize == 0) {
        group_results[threadIdx.x % kGroupThreads / kWarpSize] = absmax;
      }
      __syncthreads();
      UNROLL for (float other : group_results) absmax = ptx::max_nan(absmax, other);
    }
    return ptx::max_nan(absmax, kMinAbsmax);  // keeps the inverse scale of an all-zero row finite
  }

  template <class Function>
  DEVICE void for_each_thread_vector(Function function) const {
    const uint32_t split_count = arguments_.split_count,
                   first_row = blockIdx.x / split_count * arguments_.rows;
    const uint64_t end = uint64_t(arguments_.rows) * kVectorCount;
    for (uint64_t i = blockIdx.x % split_count * kThreads + threadIdx.x; i < end;
         i += split_count * kThreads) {
      function(first_row + i / kVectorCount, i % kVectorCount);
    }
  }

  const QuantizeArguments& arguments_;
};

}  // namespace onnxopt::cuda
