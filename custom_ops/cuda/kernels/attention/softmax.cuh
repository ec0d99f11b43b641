// The online softmax and its output accumulators. Blocks of keys may arrive in any order.
#pragma once

#include <math.h>

#include "cuda/kernels/attention/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"

namespace onnxopt::cuda {

// Holds one warp's rows. Probabilities and their sums are relative to the running maximum.
template <class Problem, class Config>
class OnlineSoftmax {
  using Element = typename Problem::Element;

 public:
  using OutputTile = AccumulatorTile<Config::kWarpM, Config::kHeadDimPadded>;
  static constexpr int kRows = OutputTile::kRows;
  static constexpr int kVectorSize = 8;  // adjacent columns that a thread stores

  // The result for a subset of the keys. The padding avoids bank conflicts between rows.
  struct Partial {
    struct alignas(32) Row {
      float accumulators[Config::kHeadDimPadded];
      float2 max_and_sum;
    } rows[Config::kWarpM];
  };

  OutputTile accumulators = {};  // P * V, not yet normalized

  DEVICE OnlineSoftmax() { UNROLL for (float& row_max : row_max_) row_max = -INFINITY; }

  // Replaces scores, which are not yet multiplied by `scale`, with unnormalized probabilities.
  template <class Scores>
  DEVICE void update(Scores& scores, float scale) {
    float block_max[kRows];
    UNROLL for (int row = 0; row < kRows; ++row) block_max[row] = scores.at(row, 0);
    scores.for_each([&](float score, int row, int i) {
      if (i > 0) block_max[row] = fmaxf(block_max[row], score);
    });
    float offsets[kRows];
    bool can_fuse_scale = true;
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int lane_mask = 1; lane_mask < kQuadSize; lane_mask *= 2) {
        block_max[row] =
            fmaxf(block_max[row], __shfl_xor_sync(kFullWarpMask, block_max[row], lane_mask));
      }
      offsets[row] = update_max(row, __fmul_rn(block_max[row], scale));
      can_fuse_scale &= fabsf(offsets[row]) < kMaxFusedScore;
    }
    if (!__all_sync(kFullWarpMask, can_fuse_scale)) {
      scores.for_each(
          [&](float& score, int row, int) { score = __fmul_rn(score, scale) - offsets[row]; });
      scale = 1;
      UNROLL for (float& offset : offsets) offset = 0;
    }
    scores.for_each([&](float& score, int row, int) {
      score = ptx::ex2_approx(fmaf(score, scale * kLog2E, offsets[row] * -kLog2E));
      row_sum_[row] += score;
    });
  }

  // Returns a bit for each of the warp's rows whose maximum does not exceed `threshold`.
  DEVICE uint32_t get_rows_at_most(float threshold) const {
    uint32_t rows = 0;
    UNROLL for (int row = 0; row < kRows; ++row) {
      rows |= __ballot_sync(kFullWarpMask, !(row_max_[row] > threshold)) & 0x11111111 << row;
    }
    return rows;
  }

  DEVICE void store_partial(Partial& partial) {
    UNROLL for (int row = 0; row < kRows; ++row) {
      auto& destination = partial.rows[OutputTile::get_warp_row(row)];
      const float row_sum = reduce_row_sum(row);
      if (get_lane_index() % kQuadSize == 0) destination.max_and_sum = {row_max_[row], row_sum};
      UNROLL for (int first = 0; first < Config::kHeadDimPadded; first += kQuadSize * kVectorSize) {
        float values[kVectorSize];
        UNROLL for (int i = 0; i < kVectorSize; ++i) values[i] =
            accumulators.at(row, first / kQuadSize + i);
        if constexpr (kIsSame<Element, F32>) {
          store_vector(reinterpret_cast<char*>(destination.accumulators + first +
                                               get_lane_index() % kQuadSize * kVectorSize),
                       values, true);
        } else {
          UNROLL for (int i = 0; i < kVectorSize; i += 2) {
            const int column = first + OutputTile::first_column() + OutputTile::column_offset(i);
            reinterpret_cast<float2&>(destination.accumulators[column]) = {values[i],
                                                                           values[i + 1]};
          }
        }
      }
    }
  }

  // `offsets` has the output offset of each of the warp's rows, or -1 for a row out of bounds.
  template <class Loader>
  DEVICE void store(const AttentionArguments& arguments, const int64_t* offsets,
                    const Loader& loader) {
    uint32_t nan_rows = 0;
    UNROLL for (int row = 0; row < kRows; ++row) {
      const float row_sum = reduce_row_sum(row), inverse_sum = invert_sum(arguments, row_sum);
      const int64_t offset = offsets[OutputTile::get_warp_row(row)];
      nan_rows |= (offset >= 0 && should_zero_weights(arguments, row_sum)) << row;

      UNROLL for (int first = 0; first < Problem::kHeadDim; first += kQuadSize * kVectorSize) {
        float values[kVectorSize];
        UNROLL for (int i = 0; i < kVectorSize; ++i) {
          values[i] = accumulators.at(row, first / kQuadSize + i) * inverse_sum;
        }
        const int column = first + get_lane_index() % kQuadSize * kVectorSize;
        store_vector(arguments.output.data + offset + column * kSizeOf<Element>, values,
                     offset >= 0 && column < Problem::kHeadDim);
      }
    }
    NO_UNROLL for (int row = 0; nan_rows >> row; ++row) {
      NO_UNROLL for (int column = get_lane_index() % kQuadSize * kVectorSize;
                     (nan_rows >> row & 1) && column < Problem::kHeadDim;
                     column += kQuadSize * kVectorSize) {
        store_with_zero_weights(arguments, loader, offsets[OutputTile::get_warp_row(row)], column);
      }
    }
  }

  // `row_sum` is zero if every score is -inf, and the row is then 0 / 0, as in the unfused graph.
  DEVICE static float invert_sum(const AttentionArguments& arguments, float row_sum) {
    return row_sum == 0 && arguments.zeros_masked_rows ? 0 : ptx::rcp_approx(row_sum);
  }

  DEVICE static bool should_zero_weights(const AttentionArguments& arguments, float row_sum) {
    return Problem::kZerosNanRows && arguments.zeros_nan_rows && row_sum != row_sum;
  }

  // Overwrites one vector of a row whose accumulators are NaN: with zero, but NaN in each column
  // where a value is not finite. It is rare, so it is written for few registers and not for speed.
  template <class Loader>
  DEVICE static void store_with_zero_weights(const AttentionArguments& arguments,
                                             const Loader& loader, int64_t output_offset,
                                             int first_column) {
    using Bits = typename Element::Bits;
    constexpr int kAccessSize = kVectorBytes / kSizeOf<Element>;
    using Access = Vector<Element, kAccessSize, true>;
    const int key_count = loader.get_key_count();
    NO_UNROLL for (int column = first_column; column < first_column + kVectorSize;
                   column += kAccessSize) {
      float totals[kAccessSize] = {};
      NO_UNROLL for (int key = 0; key < key_count; ++key) {
        Access values;
        values.load(reinterpret_cast<const Bits*>(loader.get_value_row(key)) + column, kAccessSize);
        UNROLL for (int i = 0; i < kAccessSize; ++i) totals[i] += 0 * values[i];
      }
      Access::store(reinterpret_cast<Bits*>(arguments.output.data + output_offset) + column, totals,
                    kAccessSize);
    }
  }

  DEVICE static float exp(float x) { return ptx::ex2_approx(x * kLog2E); }

  // The value to subtract from a row's scores. Avoids -inf - -inf in a fully masked row.
  DEVICE static float get_safe_max(float row_max) { return row_max == -INFINITY ? 0 : row_max; }

 private:
  static constexpr float kLog2E = 1.44269504f;
  // Up to this magnitude, one FMA can scale a score and subtract the maximum. Beyond it the two
  // would be rounded differently, and near the lowest float the FMA would overflow.
  static constexpr float kMaxFusedScore = Config::kIs3xTf32 ? 16 : 256;

  DEVICE float reduce_row_sum(int row) const {
    float row_sum = row_sum_[row];
    UNROLL for (int lane_mask = 1; lane_mask < kQuadSize; lane_mask *= 2) {
      row_sum += __shfl_xor_sync(kFullWarpMask, row_sum, lane_mask);
    }
    return row_sum;
  }

  // Raises a row's maximum to at least `score`, rescales the row, and returns the new safe maximum.
  DEVICE float update_max(int row, float score) {
    const float row_max = fmaxf(row_max_[row], score);
    const float offset = get_safe_max(row_max);
    const float rescale = exp(row_max_[row] - offset);
    row_max_[row] = row_max;
    row_sum_[row] *= rescale;
    UNROLL for (int i = 0; i < OutputTile::kValuesPerRow; ++i) accumulators.at(row, i) *= rescale;
    return offset;
  }

  DEVICE static void store_vector(char* destination, const float (&values)[kVectorSize],
                                  bool is_valid) {
    if constexpr (kIsSame<Element, F32>) {
      // MmaAttentionGemms permutes V's columns so that these are adjacent.
      if (!is_valid) return;
      reinterpret_cast<float4*>(destination)[0] = {values[0], values[2], values[4], values[6]};
      reinterpret_cast<float4*>(destination)[1] = {values[1], values[3], values[5], values[7]};
    } else {
      uint32_t pairs[kQuadSize];
      UNROLL for (int i = 0; i < kQuadSize; ++i) {
        pairs[i] = ptx::cvt_to_16x2<Element>(values[2 * i], values[2 * i + 1]);
      }
      transpose_in_quad(pairs);
      if (is_valid) {
        *reinterpret_cast<uint4*>(destination) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }

  DEVICE static void transpose_in_quad(uint32_t (&words)[kQuadSize]) {
    UNROLL for (int bit = 1; bit < kQuadSize; bit *= 2) {
      const bool is_upper = get_lane_index() & bit;
      UNROLL for (int i = 0; i < kQuadSize; ++i) {
        if (i & bit) continue;
        const uint32_t low = words[i], high = words[i | bit];
        const uint32_t received = __shfl_xor_sync(kFullWarpMask, is_upper ? low : high, bit);
        words[i] = is_upper ? received : low;
        words[i | bit] = is_upper ? high : received;
      }
    }
  }

  float row_max_[kRows];
  float row_sum_[kRows] = {};  // over this thread's columns only
};

}  // namespace onnxopt::cuda
