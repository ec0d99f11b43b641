// GroupNorm in three kernels: moments per split of the pixels, their merge per group, and the
// normalization with its epilogue. Every sum has a fixed order.
#pragma once

#include "cuda/kernels/common/pointwise.cuh"
#include "cuda/kernels/norm/group_norm_arguments.h"

namespace onnxopt::cuda {

// Sums kCount values over the block's threads whose indices are equal modulo kColumns. It lives in
// shared memory and serves one sum. A barrier must separate `store` from `load`.
template <int kWarps, int kColumns, int kCount>
struct alignas(16) BlockSum {
  float warp_sums[kWarps][kColumns][kCount];

  DEVICE void store(float (&values)[kCount]) {
    UNROLL for (int lane_mask = kColumns; lane_mask < kWarpSize; lane_mask *= 2) {
      UNROLL for (float& value : values) value += __shfl_xor_sync(~0u, value, lane_mask);
    }
    if (threadIdx.x % kWarpSize >= kColumns) return;
    UNROLL for (int i = 0; i < kCount; ++i) {
      warp_sums[threadIdx.x / kWarpSize][threadIdx.x % kColumns][i] = values[i];
    }
  }

  DEVICE void load(float (&values)[kCount]) const {
    const uint32_t column = threadIdx.x % kColumns;
    UNROLL for (int i = 0; i < kCount; ++i) {
      values[i] = warp_sums[0][column][i];
      UNROLL for (int warp = 1; warp < kWarps; ++warp) values[i] += warp_sums[warp][column][i];
    }
  }
};

template <class Problem, class Config>
class GroupNorm {
  static constexpr int kChannels = Problem::kChannels, kVectorSize = Problem::kVectorSize;
  static constexpr int kThreads = Config::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kSplitPixels = Config::kSplitPixels;
  using InputRows = RowAccessor<typename Problem::Input, kChannels, kVectorSize>;
  using FloatRows = RowAccessor<F32, kChannels, kVectorSize>;

 public:
  // One block per kBlockVectors vectors of each split. It keeps them in registers for both passes.
  DEVICE static void compute_moments(const GroupNormArguments& arguments) {
    constexpr int kBlockVectors = Config::kBlockVectors, kStride = kThreads / kBlockVectors;
    constexpr int kLoads = kSplitPixels / kStride;
    constexpr int kChannelSplits = kCeilDiv<kChannels, kBlockVectors * kVectorSize>;
    __shared__ BlockSum<kWarps, kBlockVectors, kVectorSize> block_sums[3];
    const uint32_t split = blockIdx.x / kChannelSplits;
    const int channel =
        (blockIdx.x % kChannelSplits * kBlockVectors + threadIdx.x % kBlockVectors) * kVectorSize;
    const int pixels = arguments.pointwise.pixels.value, pixel = threadIdx.x / kBlockVectors;
    const int begin = split % arguments.split_count * kSplitPixels;
    const int count = min(kSplitPixels, pixels - begin);
    const uint32_t row = split / arguments.split_count * pixels + begin + pixel;
    const int remaining = channel < kChannels ? count - pixel : 0;
    materialize_and_pdl_wait(row, remaining, channel);

    typename InputRows::VectorType values[kLoads];
    UNROLL for (int load = 0; load < kLoads; ++load) {
      values[load] = InputRows::load(arguments.pointwise.input, row + load * kStride, channel,
                                     load * kStride < remaining, arguments.pointwise.gaps.input);
    }
    float centers[kVectorSize] = {}, sums[kVectorSize] = {}, square_sums[kVectorSize] = {};
    UNROLL for (const auto& vector : values) {
      UNROLL for (int i = 0; i < kVectorSize; ++i) centers[i] += vector[i];
    }
    block_sums[0].store(centers);
    __syncthreads();
    block_sums[0].load(centers);
    const float inverse_count = ptx::div_full(1, count);
    UNROLL for (int i = 0; i < kVectorSize; ++i) {
      centers[i] = __fmul_rn(centers[i], inverse_count);  // an FMA below would not round it
      UNROLL for (int load = 0; load < kLoads; ++load) {
        const float deviation = load * kStride < remaining ? values[load][i] - centers[i] : 0;
        sums[i] += deviation;
        square_sums[i] = fmaf(deviation, deviation, square_sums[i]);
      }
    }
    block_sums[1].store(sums);
    block_sums[2].store(square_sums);
    __syncthreads();
    if (pixel > 0 || channel >= kChannels) return;
    block_sums[1].load(sums);
    block_sums[2].load(square_sums);
    FloatRows::store(arguments.moments, 3 * split, channel, centers);
    FloatRows::store(arguments.moments, 3 * split + 1, channel, sums);
    FloatRows::store(arguments.moments, 3 * split + 2, channel, square_sums);
  }

  // One block per group of each sample. Means are relative to the group's first center and addend,
  // so that they keep their precision far from zero.
  template <class Addend>
  DEVICE static void merge_moments(const GroupNormArguments& arguments) {
    constexpr int kGroupSize = kChannels / Config::kGroups;
    __shared__ BlockSum<kWarps, 1, 1> block_sums[2];
    const int64_t sample = blockIdx.x / Config::kGroups;
    const int first = blockIdx.x % Config::kGroups * kGroupSize;
    const int pixels = arguments.pointwise.pixels.value;
    const float* moments = arguments.moments + sample * arguments.split_count * 3 * kChannels;
    ptx::pdl_wait_and_trigger();

    const auto load_addend = [&](int channel) {
      const int64_t index = sample * arguments.addend_stride + channel;
      return arguments.addend ? load_value<Addend>(arguments.addend, index) : 0;
    };
    const float pivot = moments[first], first_addend = load_addend(first);
    // The mean over the group of term(pixel count, center, sum, square sum).
    const auto average = [&](int pass, auto term) {
      float total[1] = {};
      for (int64_t i = threadIdx.x; i < int64_t{kGroupSize} * arguments.split_count;
           i += kThreads) {
        const int split = i / kGroupSize, channel = first + i % kGroupSize;
        const float* entry = moments + int64_t{split} * 3 * kChannels + channel;
        total[0] += term(float(min(kSplitPixels, pixels - split * kSplitPixels)),
                         (entry[0] - pivot) + (load_addend(channel) - first_addend),
                         entry[kChannels], entry[2 * int64_t{kChannels}]);
      }
      block_sums[pass].store(total);
      __syncthreads();
      block_sums[pass].load(total);
      return ptx::div_full(total[0], float(pixels) * kGroupSize);
    };
    const float mean = average(
        0, [](float count, float center, float sum, float) { return fmaf(count, center, sum); });
    const float variance = average(1, [=](float count, float center, float sum, float square_sum) {
      const float shift = center - mean;
      return fmaf(shift, fmaf(count, shift, 2 * sum), square_sum);
    });
    const float factor = rsqrtf(ptx::max_nan(variance, 0) + arguments.epsilon);

    float* transform = arguments.transforms + sample * 3 * kChannels;
    for (int channel = first + threadIdx.x; channel < first + kGroupSize; channel += kThreads) {
      const float offset = mean - (load_addend(channel) - first_addend), center = pivot + offset;
      const float scale = factor * arguments.parameters[channel];
      transform[channel] = center;
      transform[kChannels + channel] = scale;
      // The bias corrects the center's rounding error.
      transform[2 * int64_t{kChannels} + channel] =
          fmaf((center - pivot) - offset, scale, arguments.parameters[kChannels + channel]);
    }
  }

  DEVICE static void normalize(const GroupNormArguments& arguments) {
    const PointwiseArguments& pointwise = arguments.pointwise;
    Pointwise<Problem, kThreads>(pointwise).run([&](Coord coord) {
      const uint32_t row = 3u * fast_divmod(coord.row, pointwise.pixels).quotient;
      const auto x =
          InputRows::load(pointwise.input, coord.row, coord.column, true, pointwise.gaps.input);
      const auto centers = FloatRows::load(arguments.transforms, row, coord.column),
                 scales = FloatRows::load(arguments.transforms, row + 1, coord.column),
                 biases = FloatRows::load(arguments.transforms, row + 2, coord.column);
      FloatVector<kVectorSize> result;
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        result.values[i] = fmaf(x[i] - centers[i], scales[i], biases[i]);
      }
      return result;
    });
  }
};

}  // namespace onnxopt::cuda
