// How a word of block-quantized weights is multiplied by an input of each type.
//
// A word has kParts parts, each of which multiplies one 32-bit word of the input.
#pragma once

#include "cpu/microkernels/block_table.h"
#include "cpu/microkernels/dot_product.h"

namespace onnxopt::cpu {

// The position in a stored word of its feature `index`.
template <class Isa, int kBits>
constexpr int get_bit_offset(int index) {
  return kBits == 8 ? 8 * index : index % 4 * 8 + index / 4 * 4;
}

// A weight is masked where it lies in its half of the word, which saves shifting it to bit 0. The
// input is multiplied by a power of two that makes up for that.
template <class Isa, int kWeightBits>
struct FloatBlockOps {
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename V::Bits;
  using Accumulator = Value;
  static constexpr int kBits = kWeightBits, kParts = 32 / kBits, kValueBytes = 4;
  static constexpr bool kHasResiduals = false, kMultipliesByLane = V::kMultipliesByLane;
  static constexpr int kMinChainCount = 8;  // FMA latency times FMA ports
  static constexpr float kMaxMultiplier = 1 << 12;

  static constexpr float get_multiplier(int feature) {
    return kMaxMultiplier / (1 << get_bit_offset<Isa, kBits>(feature % kParts) % 16);
  }

  ONNXOPT_INLINE static Value extract(Words words, int part) {
    using Signed = typename VectorOf<int32_t, Isa::kLanes>::Type;
    const int offset = get_bit_offset<Isa, kBits>(part);
    const Words masked = (words >> (offset & 16)) & (((1u << kBits) - 1) << offset % 16);
    return __builtin_convertvector(Signed(masked), Value);
  }

  ONNXOPT_INLINE static Value broadcast(const float* input) { return V::splat(*input); }
  ONNXOPT_INLINE static Value multiply(Value input, Value weights) { return input * weights; }
  ONNXOPT_INLINE static Value accumulate(Value acc, Value input, Value weights) {
    return V::multiply_add(acc, input, weights);
  }
  ONNXOPT_INLINE static Value accumulate_lane(Value acc, Value input, int lane, Value weights) {
    return Isa::multiply_add_lane(acc, input, lane, weights);
  }
  ONNXOPT_INLINE static Value convert_to_float(Value acc) { return acc; }
};

// With 4 bits, a part is four features. A 16-bit accumulator gets 16 products per chunk, each at
// most 15 * 127. With 8 bits, a part is the even or the odd features.
template <class Isa, class IntOps, int kWeightBits>
struct IntegerBlockOps {
  using Words = typename IntOps::Words;
  using Accumulator = Words;
  static constexpr int kBits = kWeightBits, kParts = 2, kValueBytes = IntOps::kIsInt8 ? 1 : 2;
  static constexpr bool kHasResiduals = IntOps::kIsInt8;
  static constexpr bool kMultipliesByLane = IntOps::kMultipliesByLane;
  static constexpr int kMinChainCount = IntOps::kHasSeparateAdd ? 1 : 8;
  static_assert(kMaxChunkSize / 2 * 15 * 127 < 1 << 15, "a chunk must not overflow 16 bits");

  ONNXOPT_INLINE static Words extract(Words words, int part) {
    return (words >> part * kBits) & (kBits == 4 ? 0x0f0f0f0f : 0x00ff00ff);
  }

  ONNXOPT_INLINE static Words broadcast(const float* input) { return IntOps::broadcast(input); }
  ONNXOPT_INLINE static Words multiply(Words input, Words weights) {
    if constexpr (IntOps::kHasSeparateAdd) return IntOps::begin_dot(input, weights);
    return IntOps::accumulate_dot(Words{}, input, weights);
  }
  ONNXOPT_INLINE static Words accumulate(Words acc, Words input, Words weights) {
    return IntOps::accumulate_dot(acc, input, weights);
  }
  // A 4-bit weight is the same as a signed byte.
  ONNXOPT_INLINE static Words accumulate_lane(Words acc, Words input, int lane, Words weights) {
    return IntOps::accumulate_dot_lane(acc, input, lane, weights);
  }
  ONNXOPT_INLINE static auto convert_to_float(Words acc) { return IntOps::convert_to_float(acc); }
};

}  // namespace onnxopt::cpu
