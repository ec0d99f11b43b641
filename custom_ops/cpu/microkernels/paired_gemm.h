// The paired GEMM's register tile. See paired_table.h.
#pragma once

#include "cpu/microkernels/gemm.h"
#include "cpu/microkernels/paired_table.h"

namespace onnxopt::cpu {

// Each pair of K steps takes three FMAs and two additions per row, instead of four FMAs. The second
// half of a period uses (a0 - b1) * (b0 - a1), which flips the sign of both extra products, so that
// they do not pile up in the accumulators for operands of one sign.
template <class Isa, int kTileM>
class PairedGemmTile {
 public:
  static void run(const GemmArgs& args) {
    Value acc[kTileM][2] = {};
    const float *a = args.a, *b = reinterpret_cast<const float*>(args.b);
    // The loop has no issue slots to spare for prefetch_weights' streams.
    uintptr_t prefetch_address = args.prefetch.address;
    const int64_t prefetch_increment = args.prefetch.increment;
    for (const float* end = a + args.k_size * kTileM; a != end; a += kPairPeriod * kTileM) {
      ONNXOPT_UNROLL for (int k = 0; k < kPairPeriod; k += 2) {
        if (k % kPrefetchInterval == 0) {
          __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 0, 2);
          prefetch_address += prefetch_increment;
        }
        accumulate_pair(acc, a, b, k);
      }
      b += kPairPeriod * kPanelWidth;
    }

    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
      const auto& terms = reinterpret_cast<const PairedTileTerms*>(a)->rows[row];
      ONNXOPT_UNROLL for (int half = 0; half < 2; ++half) {
        const Value products = V::load(args.b_scales + half * V::kLanes) + terms.products[half];
        acc[row][half] = (acc[row][half] - products) * terms.inverse_scale;
      }
    }
    store_tile<Isa>(args, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int i = 0; i < 2 * kTileM; ++i) {
        visit(acc[i / 2][i % 2], i / 2, i % 2 * V::kLanes);
      }
    });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static_assert(V::kVectorsPerPanel == 2, "each half of a panel must be one vector");

  // The additions overwrite a0 and a1, so that only six registers hold operands.
  ONNXOPT_INLINE static void accumulate_pair(Value (&acc)[kTileM][2], const float* a,
                                             const float* b, int k) {
    const int paired = k / 2 % 2, plain = 1 - paired;
    const bool is_negated = k >= kPairPeriod / 2;
    Value b0[2], b1[2];
    ONNXOPT_UNROLL for (int half = 0; half < 2; ++half) {
      b0[half] = V::load(b + k * kPanelWidth + half * V::kLanes);
      b1[half] = V::load(b + (k + 1) * kPanelWidth + half * V::kLanes);
    }
    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
      Value a0 = V::splat(a[row * kPairPeriod + k]);
      acc[row][plain] = V::multiply_add(acc[row][plain], a0, b0[plain]);
      a0 = is_negated ? a0 - b1[paired] : a0 + b1[paired];
      Value a1 = V::splat(a[row * kPairPeriod + k + 1]);
      acc[row][plain] = V::multiply_add(acc[row][plain], a1, b1[plain]);
      a1 = is_negated ? b0[paired] - a1 : b0[paired] + a1;
      acc[row][paired] = V::multiply_add(acc[row][paired], a0, a1);
    }
  }
};

}  // namespace onnxopt::cpu
