#pragma once

#include <immintrin.h>

#include "cpu/isa/dispatch.h"
#include "cpu/isa/x86_dot_product.h"
#include "cpu/isa/x86_fma.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {
namespace {

struct Avx2 : X86Fma, X86DotProductTraits {
  static constexpr int kLanes = 8;
  // Of 16 registers, 12 hold accumulators, 2 hold B and 1 holds A.
  static constexpr int kMr = 6;
  static constexpr int kPairedMr = 5;  // 10 accumulators, 4 vectors of B and 2 of A
  static consteval int get_nr_panels(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

  static __m256i zero_extend_u16(auto halves) { return _mm256_cvtepu16_epi32(__m128i(halves)); }
  static __m256i load_u8(const void* src) {
    return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(src)));
  }
  static __m256 upcast_f16(auto halves) { return _mm256_cvtph_ps(__m128i(halves)); }
  static __m128i downcast_f16(__m256 x) { return _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
  static __m256 max(__m256 x, __m256 bound) { return _mm256_max_ps(bound, x); }
  static __m256 min(__m256 x, __m256 bound) { return _mm256_min_ps(bound, x); }

  // The pack instructions work within 128-bit lanes, so one final permute restores the order.
  static __m256i pack_low_bytes(auto a, auto b, auto c, auto d) {
    const __m256i first = _mm256_packus_epi32(__m256i(a & 0xff), __m256i(b & 0xff));
    const __m256i second = _mm256_packus_epi32(__m256i(c & 0xff), __m256i(d & 0xff));
    return _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second),
                                       _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  }
};

using ThisIsa = Avx2;
constexpr IsaId kThisIsaId = IsaId::kAvx2;

}  // namespace
}  // namespace onnxopt::cpu
