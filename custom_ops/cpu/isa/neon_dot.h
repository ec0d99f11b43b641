// NEON with Armv8.2's int8 dot products. See microkernels/dot_product.h.
#pragma once

#include "cpu/isa/dispatch.h"
#include "cpu/isa/neon_traits.h"

// I8MM is enabled only in the assembler, so that the compiler emits none of its instructions.
#define ONNXOPT_DOT_LANE(mnemonic)                                             \
  asm volatile(".arch_extension i8mm\n\t" mnemonic " %0.4s, %1.16b, %2.4b[%3]" \
               : "+w"(acc)                                                     \
               : "w"(weights), "w"(input), "n"(kLane))

namespace onnxopt::cpu {
namespace {

// SDOT multiplies signed bytes only. With I8MM either operand may be unsigned, as with VNNI.
template <bool kHasI8mm>
struct LaneDotProduct : NeonDotProduct {
  static constexpr bool kIsSignedOnly = !kHasI8mm;

  template <bool kIsInputUnsigned>
  ONNXOPT_INLINE static Words accumulate_dot_lane(Words acc, Words input, int lane, Words weights) {
    NeonTraits::dispatch_lane(lane, [&]<int kLane>() ONNXOPT_INLINE_LAMBDA {
      if constexpr (kIsSignedOnly) {
        ONNXOPT_DOT_LANE("sdot");
      } else if constexpr (kIsInputUnsigned) {
        ONNXOPT_DOT_LANE("sudot");
      } else {
        ONNXOPT_DOT_LANE("usdot");
      }
    });
    return acc;
  }
};

struct NeonDot : NeonTraits {
  using DotProduct = LaneDotProduct<false>;
  using VnniDotProduct = LaneDotProduct<true>;
};

using ThisIsa = NeonDot;
constexpr IsaId kThisIsaId = IsaId::kNeonDot;

}  // namespace
}  // namespace onnxopt::cpu
