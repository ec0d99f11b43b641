// Arm64's baseline vectors and register tile, which portable.h and neon_dot.h share.
#pragma once

#include <arm_neon.h>

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {
namespace {

// Armv8.0 has no dot product, and these are no faster than float32 FMAs.
struct NeonDotProduct {
  using Words = VectorOf<uint32_t, 4>::Type;

  template <bool kIsInt8>
  ONNXOPT_INLINE static Words accumulate_dot(Words acc, Words input, Words weights) {
    if constexpr (kIsInt8) {
      // A signed byte times an unsigned one fits int16.
      const int16x8_t even = (int16x8_t(input << 8) >> 8) * int16x8_t(weights & 0x00ff00ff),
                      odd = (int16x8_t(input) >> 8) * int16x8_t(uint16x8_t(weights) >> 8);
      return Words(vpadalq_s16(vpadalq_s16(int32x4_t(acc), even), odd));
    } else {
      return acc + Words(multiply_int16_pairs(int16x8_t(input), int16x8_t(weights)));
    }
  }

  // Not inlined, which keeps the int16 tiles small: dispatch.cpp never selects them.
  [[gnu::noinline]] static int32x4_t multiply_int16_pairs(int16x8_t a, int16x8_t b) {
    return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
  }
};

struct NeonTraits {
  using DotProduct = NeonDotProduct;
  static constexpr int kLanes = 4;
  // Of 32 registers, 24 hold accumulators, 6 hold four K steps of A, and 2 stream B.
  static constexpr int kMr = 6;
  static consteval int get_nr_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

  ONNXOPT_INLINE static float32x4_t multiply_add_lane(float32x4_t acc, float32x4_t a, int lane,
                                                      float32x4_t b) {
    dispatch_lane(lane, [&]<int kLane>() ONNXOPT_INLINE_LAMBDA {
      asm volatile("fmla %0.4s, %1.4s, %2.s[%3]" : "+w"(acc) : "w"(b), "w"(a), "n"(kLane));
    });
    return acc;
  }

  ONNXOPT_INLINE static uint32x4_t zero_extend_u16(auto halves) {
    return vmovl_u16(uint16x4_t(halves));
  }
  ONNXOPT_INLINE static uint32x4_t load_u8(const void* src) {
    uint32_t bytes;
    __builtin_memcpy(&bytes, src, sizeof bytes);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
  }
  ONNXOPT_INLINE static float32x4_t upcast_f16(auto halves) {
    return vcvt_f32_f16(float16x4_t(halves));
  }
  ONNXOPT_INLINE static float16x4_t downcast_f16(float32x4_t x) { return vcvt_f16_f32(x); }

  // Calls body.operator()<lane>(), since an instruction takes its lane as an immediate. The
  // branches fold away once the caller's loop is unrolled.
  ONNXOPT_INLINE static void dispatch_lane(int lane, auto body) {
    if (lane == 0) body.template operator()<0>();
    if (lane == 1) body.template operator()<1>();
    if (lane == 2) body.template operator()<2>();
    if (lane == 3) body.template operator()<3>();
  }
};

}  // namespace
}  // namespace onnxopt::cpu
