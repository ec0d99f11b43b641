// Dot products of 32-bit words of packed integers. An ISA may define `DotProduct`, and
// `VnniDotProduct` for CPUs with VNNI. Such a type provides:
// - accumulate_dot<kIsInt8>(acc, input, weights), which adds to each word two int16 products, or
// four products of signed input bytes and unsigned weight bytes;
// - or multiply<kIsInt8> and add<kIsInt8>, where that takes two instructions;
// - add_int16_pairs(acc), if int8 products accumulate separately in each 16-bit half of a word;
// - accumulate_dot_lane<kIsInputUnsigned>(acc, input, lane, weights), if an int8 dot product can
// take one lane of `input` for all words. If kIsSignedOnly, it reads both operands as signed.
#pragma once

#include "cpu/microkernels/quantized_table.h"
#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

// Emulates VNNI in generic arithmetic. It is slow, and serves tests and other architectures.
template <class Isa>
struct GenericDotProduct {
  using Words = typename Simd<Isa>::Bits;
  using Signed = typename VectorOf<int32_t, Isa::kLanes>::Type;

  template <bool kIsInt8>
  [[gnu::noinline]] static Words accumulate_dot(Words acc, Words input, Words weights) {
    constexpr int kDiscardedBits = kIsInt8 ? 24 : 16;
    for (int shift = 0; shift < 32; shift += 32 - kDiscardedBits) {
      const Words shifted = weights << shift;
      const Words weight =
          kIsInt8 ? shifted >> kDiscardedBits : Words(Signed(shifted) >> kDiscardedBits);
      acc += Words(Signed(input << shift) >> kDiscardedBits) * weight;
    }
    return acc;
  }
};

// An ISA's DotProduct implementations, for CPUs without and with VNNI.
template <class Isa>
struct DotProducts {
  static auto select_default() {
    if constexpr (requires { typename Isa::DotProduct; }) {
      return typename Isa::DotProduct{};
    } else {
      return GenericDotProduct<Isa>{};
    }
  }
  static auto select_vnni() {
    if constexpr (requires { typename Isa::VnniDotProduct; }) {
      return typename Isa::VnniDotProduct{};
    } else {
      return select_default();
    }
  }
  using Default = decltype(select_default());
  using Vnni = decltype(select_vnni());
};

// Vector operations for one integer format and one DotProduct implementation.
template <class Isa, class DotProduct, Format kFormat>
struct IntegerOps : QuantizedBlockLayout<kFormat> {
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename V::Bits;
  using Signed = typename VectorOf<int32_t, Isa::kLanes>::Type;

  static constexpr bool kIsInt8 = kFormat == Format::kInt8;
  static constexpr bool kHasSeparateAdd =
      requires(Words x) { DotProduct::template add<kIsInt8>(x, x); };
  static constexpr bool kAccumulatesHalves =
      kIsInt8 && requires(Words acc) { DotProduct::add_int16_pairs(acc); };
  static constexpr bool kMultipliesByLane =
      kIsInt8 && requires(Words x) { DotProduct::template accumulate_dot_lane<false>(x, x, 0, x); };
  // XOR masks for the operands of accumulate_dot_lane. Flipping its sign bit turns an unsigned byte
  // into a signed one that is 128 less.
  static constexpr uint32_t kInputFlipMask = 0;
  static constexpr uint32_t kWeightFlipMask =
      kMultipliesByLane && requires { requires DotProduct::kIsSignedOnly; } ? 0x80808080 : 0;

  ONNXOPT_INLINE static Words load(const void* src) { return Words(V::load(src)); }

  ONNXOPT_INLINE static Words broadcast(const float* word) {
    uint32_t bits;
    __builtin_memcpy(&bits, word, sizeof bits);
    return Words{} + bits;
  }

  // A dot product is split in two, so that a microkernel can schedule the multiply and the add.
  ONNXOPT_INLINE static Words begin_dot(Words input, [[maybe_unused]] Words weights) {
    if constexpr (kHasSeparateAdd) return DotProduct::template multiply<kIsInt8>(input, weights);
    return input;
  }

  ONNXOPT_INLINE static Words end_dot(Words acc, Words partial, [[maybe_unused]] Words weights) {
    if constexpr (kHasSeparateAdd) {
      return DotProduct::template add<kIsInt8>(acc, partial);
    } else {
      return DotProduct::template accumulate_dot<kIsInt8>(acc, partial, weights);
    }
  }

  ONNXOPT_INLINE static Words accumulate_dot(Words acc, Words input, Words weights) {
    return end_dot(acc, begin_dot(input, weights), weights);
  }

  ONNXOPT_INLINE static Words accumulate_dot_lane(Words acc, Words input, int lane, Words weights) {
    return DotProduct::template accumulate_dot_lane<false>(acc, input, lane, weights);
  }

  ONNXOPT_INLINE static Value convert_to_float(Words acc) {
    if constexpr (kAccumulatesHalves) acc = DotProduct::add_int16_pairs(acc);
    return __builtin_convertvector(Signed(acc), Value);
  }
};

}  // namespace onnxopt::cpu
