// Tensor core arithmetic: D = A * B + C on a 16x8 tile, with 32 bytes of K.
//
// Operands are fragments. A fragment is a warp register viewed as a matrix of 8 rows of 16 bytes,
// which is also ldmatrix's layout. A has four (rows 0-7 then 8-15, for each half of K) and B has
// two. Both mma and wgmma decompose into this tile.
#pragma once

#include <cstring>

#include "instructions/float_formats.h"

namespace emulator {

using FloatVector = float __attribute__((vector_size(32)));
using IntVector = int32_t __attribute__((vector_size(32)));
using WordVector = uint32_t __attribute__((vector_size(32)));

inline void transpose_fragment(WarpRegister& fragment) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  Halves rows[8], interleaved[8];
  std::memcpy(rows, &fragment, sizeof rows);
  for (int pass = 0; pass < 3; ++pass) {
    for (int i = 0; i < 4; ++i) {
      interleaved[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      interleaved[2 * i + 1] =
          __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    std::memcpy(rows, interleaved, sizeof rows);
  }
  std::memcpy(&fragment, rows, sizeof rows);
}

// Integer operands have 8 bits, and only they may differ in kind. Their dot products are below
// 2^24, so float32 computes them exactly.
template <Type::Kind kind, Type::Kind b_kind = kind>
class MmaTile {
 public:
  static constexpr bool kIsInteger = kind == Type::kSigned || kind == Type::kUnsigned;

 private:
  static constexpr int kElementsPerWord = kind == Type::kTf32                 ? 1
                                          : kind == Type::kE4m3 || kIsInteger ? 4
                                                                              : 2;
  // With e4m3 operands, hardware keeps only 13 bits of the accumulator's fraction.
  static constexpr uint32_t kAccumulatorMask = kind == Type::kE4m3 ? ~0u << 10 : ~0u;

 public:
  struct A {
    float values[4][kElementsPerWord][kWarpSize];

    void set_fragment(int index, const WarpRegister& fragment) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        FloatVector elements[kElementsPerWord];
        upcast<kind>(load_words(fragment, i), elements);
        for (int element = 0; element < kElementsPerWord; ++element) {
          std::memcpy(&values[index][element][8 * i], &elements[element], sizeof(FloatVector));
        }
      }
    }
  };

  // For each k, the columns in the order 0 2 4 6 1 3 5 7, which is how accumulators hold them.
  struct B {
    FloatVector values[2][4][kElementsPerWord];

    void set_fragment(int index, const WarpRegister& fragment) {
      // Each vector holds an even column and the odd one after it: a 4x4 transpose in each half.
      const WordVector a = load_words(fragment, 0), b = load_words(fragment, 1);
      const WordVector c = load_words(fragment, 2), d = load_words(fragment, 3);
      const WordVector ab_low = __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
      const WordVector ab_high = __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
      const WordVector cd_low = __builtin_shufflevector(c, d, 0, 8, 1, 9, 4, 12, 5, 13);
      const WordVector cd_high = __builtin_shufflevector(c, d, 2, 10, 3, 11, 6, 14, 7, 15);
      upcast<b_kind>(__builtin_shufflevector(ab_low, cd_low, 0, 1, 8, 9, 4, 5, 12, 13),
                     values[index][0]);
      upcast<b_kind>(__builtin_shufflevector(ab_low, cd_low, 2, 3, 10, 11, 6, 7, 14, 15),
                     values[index][1]);
      upcast<b_kind>(__builtin_shufflevector(ab_high, cd_high, 0, 1, 8, 9, 4, 5, 12, 13),
                     values[index][2]);
      upcast<b_kind>(__builtin_shufflevector(ab_high, cd_high, 2, 3, 10, 11, 6, 7, 14, 15),
                     values[index][3]);
    }
  };

  // d = c + sign * a b, for four accumulator registers.
  static void accumulate(const A& a, const B& b, float sign, WarpRegister* registers,
                         const Operand* c, const Operand* d) {
    WarpRegister results[4];
    for (int half = 0; half < 2; ++half) {
      FloatVector dot_products[8] = {};
      for (int k_half = 0; k_half < 2; ++k_half) {
#pragma GCC unroll 4
        for (int word = 0; word < 4; ++word) {
#pragma GCC unroll 2
          for (int element = 0; element < kElementsPerWord; ++element) {
            const float* column = &a.values[2 * k_half + half][element][word];
#pragma GCC unroll 8
            for (int row = 0; row < 8; ++row)
              dot_products[row] += column[4 * row] * b.values[k_half][word][element];
          }
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const FloatVector upper = dot_products[2 * i], lower = dot_products[2 * i + 1];
        const FloatVector products[] = {
            __builtin_shufflevector(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11),
            __builtin_shufflevector(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15)};
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; ++odd) {
          const WordVector sum =
              add(load_words(registers[c[2 * half + odd].low], i), sign * products[odd]);
          std::memcpy(&results[2 * half + odd].lane[8 * i], &sum, sizeof sum);
        }
      }
    }
    for (int i = 0; i < 4; ++i) registers[d[i].low] = results[i];
  }

 private:
  static WordVector load_words(const WarpRegister& fragment, int quarter) {
    WordVector words;
    std::memcpy(&words, &fragment.lane[8 * quarter], sizeof words);
    return words;
  }

  static WordVector add(WordVector accumulator, FloatVector products) {
    if (kIsInteger) return accumulator + WordVector(__builtin_convertvector(products, IntVector));
    return WordVector(add_toward_zero(FloatVector(accumulator), products)) & kAccumulatorMask;
  }

  template <Type::Kind operand_kind>
  static void upcast(WordVector words, FloatVector (&elements)[kElementsPerWord]) {
    if constexpr (kIsInteger) {
      for (int element = 0; element < kElementsPerWord; ++element) {
        const WordVector top = words << (24 - 8 * element);
        elements[element] = __builtin_convertvector(
            operand_kind == Type::kSigned ? IntVector(top) >> 24 : IntVector(top >> 24),
            FloatVector);
      }
    } else if constexpr (kind == Type::kTf32) {
      elements[0] = FloatVector(words & kTf32Mask);  // hardware ignores the low bits
    } else if constexpr (kind == Type::kE4m3) {
      static const auto kValues = [] {
        std::array<float, 256> values;
        for (uint32_t byte = 0; byte < values.size(); ++byte) values[byte] = from_e4m3(byte);
        return values;
      }();
      for (int element = 0; element < kElementsPerWord; ++element) {
        for (int i = 0; i < 8; ++i) elements[element][i] = kValues[words[i] >> 8 * element & 0xff];
      }
    } else if constexpr (kind == Type::kBf16) {
      elements[0] = FloatVector(words << 16);
      elements[1] = FloatVector(words & 0xffff0000);
    } else {
#ifdef __F16C__
      using Halves = short __attribute__((vector_size(32)));
      const Halves deinterleaved = __builtin_shufflevector(
          Halves(words), Halves(words), 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
      elements[0] = __builtin_ia32_vcvtph2ps256(
          __builtin_shufflevector(deinterleaved, deinterleaved, 0, 1, 2, 3, 4, 5, 6, 7));
      elements[1] = __builtin_ia32_vcvtph2ps256(
          __builtin_shufflevector(deinterleaved, deinterleaved, 8, 9, 10, 11, 12, 13, 14, 15));
#else
      for (int i = 0; i < 8; ++i) {
        elements[0][i] = from_half(words[i]);
        elements[1][i] = from_half(words[i] >> 16);
      }
#endif
    }
  }

  // Tensor cores truncate when they accumulate, so error grows with K faster than on a CPU.
  static FloatVector add_toward_zero(FloatVector a, FloatVector b) {
    const FloatVector sum = a + b, b_part = sum - a;
    const FloatVector error = (a - (sum - b_part)) + (b - b_part);
    const auto is_rounded_away = FloatVector(WordVector(error) ^ (WordVector(sum) & kSignBit)) < 0;
    return FloatVector(WordVector(sum) + WordVector(is_rounded_away));  // true is -1
  }
};

}  // namespace emulator
