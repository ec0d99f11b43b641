// 128-bit vectors in the target's baseline instructions: SSE2 on x86-64, NEON on Arm.
#pragma once

#ifdef __aarch64__
#include "cpu/isa/neon_traits.h"
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "cpu/isa/dispatch.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {
namespace {

#ifdef __aarch64__
struct Portable : NeonTraits {};
#else
struct Portable {
  static constexpr int kLanes = 4;
  static constexpr int kMr = 2;  // of 16 registers, 8 hold accumulators and 4 hold B
  static consteval int get_nr_panels(int rows) { return rows == 1 ? 2 : 1; }

#ifdef __SSE2__
  struct DotProduct {
    using Words = VectorOf<uint32_t, kLanes>::Type;
    using Shorts = VectorOf<int16_t, 2 * kLanes>::Type;
    using Halves = VectorOf<uint16_t, 2 * kLanes>::Type;

    template <bool kIsInt8>
    ONNXOPT_INLINE static Words accumulate_dot(Words acc, Words input, Words weights) {
      if constexpr (kIsInt8) {
        acc = accumulate_dot<false>(acc, Words(Shorts(input << 8) >> 8), weights & 0x00ff00ff);
        return accumulate_dot<false>(acc, Words(Shorts(input) >> 8), Words(Halves(weights) >> 8));
      }
      return acc + Words(_mm_madd_epi16(__m128i(input), __m128i(weights)));
    }
  };
#endif
};
#endif

using ThisIsa = Portable;
constexpr IsaId kThisIsaId = IsaId::kPortable;

}  // namespace
}  // namespace onnxopt::cpu
