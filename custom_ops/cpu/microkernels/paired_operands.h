// Computes the paired GEMM's terms for both operands, and rejects those that would lose accuracy.
//
// A result's error is proportional to the norms of its row and column, where a plain GEMM's is
// proportional to the sum of |a * b|. The two are comparable if the row's large elements cannot all
// meet small weights. So a row must have more large elements than a column may have small ones.
#pragma once

#include "cpu/microkernels/paired_table.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

template <class Isa>
class PairedOperands {
 public:
  static void scale_tile(const GemmArgs& args, int rows, float weight_rms, float* dst) {
    auto& terms =
        *reinterpret_cast<PairedTileTerms*>(dst + rows * args.segment_count * args.k_size);
    // All scales first, so that their latencies overlap.
    float rms[kMaxMr];
    for (int row = 0; row < rows; ++row) rms[row] = compute_rms(args, row);
    bool is_accepted = true;
    for (int row = 0; row < rows && is_accepted; ++row) {
      is_accepted = is_in_range(rms[row]) &&
                    scale_row(args, row, rms[row], weight_rms, dst + row * kPairPeriod,
                              rows * kPairPeriod, terms.rows[row]);
    }
    terms.is_accepted = is_accepted;
  }

  static PairedPanelTerms analyze_panel(const float* panel, int64_t k_size) {
    PairedPanelTerms terms{{}, kMaxRms, 0};
    for (int half = 0; half < 2; ++half) {
      const auto load = [&](int64_t k) { return V::load(panel + k * kPanelWidth + half * kLanes); };
      Value squares = {}, added = {}, subtracted = {};
      for (int64_t k = 0; k < k_size; k += kPairPeriod) {
        ONNXOPT_UNROLL for (int i = 0; i < kPairPeriod; ++i) squares += load(k + i) * load(k + i);
        const int64_t pair = k + 2 * half, negated_pair = pair + kPairPeriod / 2;
        added += load(pair) * load(pair + 1);
        subtracted += load(negated_pair) * load(negated_pair + 1);
      }
      V::store(terms.products + half * kLanes, added - subtracted);

      Value rms;
      for (int i = 0; i < kLanes; ++i) rms[i] = __builtin_sqrtf(squares[i] / k_size);
      Counts small_counts = {}, has_fraction = {};
      for (int64_t k = 0; k < k_size; ++k) {
        const Value magnitude = V::abs(load(k));
        small_counts -= magnitude < kSmallWeight * rms;
        has_fraction |= magnitude + 0x1p23f - 0x1p23f != magnitude;
      }
      for (int i = 0; i < kLanes; ++i) {
        if (!is_in_range(rms[i]) || small_counts[i] > k_size * kMaxSmallShare) return {};
        if (!has_fraction[i]) return {};  // a plain GEMM multiplies integers exactly
        if (rms[i] < terms.min_rms) terms.min_rms = rms[i];
        if (rms[i] > terms.max_rms) terms.max_rms = rms[i];
      }
    }
    return terms;
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kLanes = V::kLanes;
  static_assert(kLanes == kPairPeriod, "one vector of a row must be one period");
  using Counts = typename VectorOf<int32_t, kLanes>::Type;

  // The thresholds are relative to the RMS of the row or column.
  static constexpr float kLargeInput = 1.f / 8, kMinLargeShare = 1.f / 8;
  static constexpr float kSmallWeight = 1.f / 64, kMaxSmallShare = kMinLargeShare / 2;
  // Two adjacent outliers would put a product into the accumulators that dwarfs a typical result.
  static constexpr float kMaxProductRatio = 3;
  // Keeps squares and scales far from overflow and underflow.
  static constexpr float kMaxRms = 0x1p40f;

  static bool is_in_range(float rms) { return rms > 1 / kMaxRms && rms < kMaxRms; }  // not a NaN

  ONNXOPT_INLINE static auto sum_lanes(auto x) {
    x += __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3);
    x += __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5);
    return x[0] + x[1];
  }

  // Calls visit(vector, chain) along a row, with several chains to hide the FMA latency.
  static constexpr int kChainCount = 4;
  ONNXOPT_INLINE static void for_each_vector(const GemmArgs& args, int row, auto visit) {
    for (int64_t segment = 0; segment < args.segment_count; ++segment) {
      const float* src =
          args.indirection ? args.indirection[segment * args.lda + row] : args.a + row * args.lda;
      const float* const end = src + args.k_size;
      for (; end - src >= kChainCount * kLanes; src += kChainCount * kLanes) {
        ONNXOPT_UNROLL for (int i = 0; i < kChainCount; ++i) visit(V::load(src + i * kLanes), i);
      }
      for (; src < end; src += kLanes) visit(V::load(src), 0);
    }
  }
  ONNXOPT_INLINE static Value sum_chains(const Value (&x)[kChainCount]) {
    return (x[0] + x[1]) + (x[2] + x[3]);
  }

  // A power of two scales exactly.
  static float round_to_power_of_two(float x) {
    constexpr uint32_t kExponentMask = 0x7f800000;
    return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, x * 1.4142f) & kExponentMask);
  }

  ONNXOPT_INLINE static float compute_rms(const GemmArgs& args, int row) {
    Value squares[kChainCount] = {};
    for_each_vector(args, row,
                    [&](Value x, int chain) ONNXOPT_INLINE_LAMBDA { squares[chain] += x * x; });
    return __builtin_sqrtf(sum_lanes(sum_chains(squares)) / (args.segment_count * args.k_size));
  }

  // Returns whether the row is accepted.
  ONNXOPT_INLINE static bool scale_row(const GemmArgs& args, int row, float rms, float weight_rms,
                                       float* dst, int dst_stride, PairedTileTerms::Row& terms) {
    const float scale = round_to_power_of_two(weight_rms / rms), scaled_rms = rms * scale;
    Value products[kChainCount] = {};
    Counts large_counts = {};
    for_each_vector(args, row, [&](Value x, int chain) ONNXOPT_INLINE_LAMBDA {
      x *= scale;
      V::store(dst, x);
      dst += dst_stride;
      products[chain] += x * __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6);
      large_counts -= V::abs(x) >= kLargeInput * scaled_rms;
    });
    const Value sums = sum_chains(products);
    terms = {1 / scale, {sums[0] - sums[4], sums[2] - sums[6]}};

    const float count = args.segment_count * args.k_size;
    const float limit = kMaxProductRatio * __builtin_sqrtf(count) * scaled_rms * scaled_rms;
    return sum_lanes(large_counts) >= count * kMinLargeShare &&
           __builtin_fabsf(terms.products[0]) <= limit &&
           __builtin_fabsf(terms.products[1]) <= limit;
  }
};

}  // namespace onnxopt::cpu
