#pragma once

#include <immintrin.h>

#include "cpu/isa/avx512_tile_shape.h"
#include "cpu/isa/dispatch.h"
#include "cpu/isa/x86_dot_product.h"
#include "cpu/isa/x86_fma.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {
namespace {

// The unmasked intrinsics give the same code, but trip GCC 12's check for uninitialized values.
struct Avx512 : Avx512TileShape, X86Fma, X86DotProductTraits {
  static constexpr __mmask16 kAllLanes = 0xffff;
  static __m512i zero_extend_u16(auto halves) {
    return _mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(halves));
  }
  static __m512i load_u8(const void* src) {
    return _mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_loadu_si128(static_cast<const __m128i*>(src)));
  }
  static __m512 upcast_f16(auto halves) {
    return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(halves));
  }
  static __m256i downcast_f16(__m512 x) {
    return _mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT);
  }
  static __m512 max(__m512 x, __m512 bound) { return _mm512_maskz_max_ps(kAllLanes, bound, x); }
  static __m512 min(__m512 x, __m512 bound) { return _mm512_maskz_min_ps(kAllLanes, bound, x); }
};

using ThisIsa = Avx512;
constexpr IsaId kThisIsaId = IsaId::kAvx512;

}  // namespace
}  // namespace onnxopt::cpu
