// Floating-point formats and rounding. Conversions are branch-free so that loops vectorize.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "ptx/decoder.h"

namespace emulator {

constexpr uint32_t kSignBit = 0x80000000;
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kCanonicalNan = 0x7fffffff;
constexpr uint32_t kTf32Mask = 0xffffe000;

inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float value) { return std::bit_cast<uint32_t>(value); }

inline float flush_subnormal(float value) {
  return as_bits(value) & kInfinityBits ? value : as_float(as_bits(value) & kSignBit);
}

inline float from_half(uint32_t half) {
  const uint32_t magnitude = half & 0x7fff;
  const uint32_t subnormal = as_bits(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  const uint32_t normal = (magnitude << 13) + (rebias << 23);
  return as_float((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

// Shifts out the low `count` bits of a float, rounding to nearest even.
inline uint32_t shift_right_nearest_even(uint32_t bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

inline uint32_t to_half(float value) {
  const uint32_t magnitude = as_bits(value) & ~kSignBit;
  // Adding 0.5 leaves the value in the low bits, rounded to a multiple of 2^-24.
  const uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
  const uint32_t normal =
      std::min(shift_right_nearest_even(magnitude - ((127 - 15) << 23), 13), 0x7c00u);
  const uint32_t half = magnitude < as_bits(0x1p-14f) ? subnormal : normal;
  return magnitude > kInfinityBits ? 0x7fff : half | (as_bits(value) >> 16 & 0x8000);
}

inline uint32_t to_bfloat16(float value) {
  return value != value ? 0x7fff : shift_right_nearest_even(as_bits(value), 16);
}

// e4m3 has no infinity: its largest exponent holds numbers up to 448, and one NaN.
inline float from_e4m3(uint32_t byte) {
  const float magnitude =
      (byte & 0x7f) == 0x7f ? as_float(kCanonicalNan) : from_half((byte & 0x7f) << 7) * 256;
  return as_float(as_bits(magnitude) | (byte & 0x80) << 24);
}

inline uint32_t to_e4m3_saturating(float value) {
  const uint32_t magnitude = as_bits(value) & ~kSignBit;
  // Adding 2^14 leaves the value in the low bits, rounded to a multiple of 2^-9.
  const uint32_t subnormal = as_bits(as_float(magnitude) + 0x1p14f) - as_bits(0x1p14f);
  const uint32_t normal =
      std::min(shift_right_nearest_even(magnitude - ((127 - 7) << 23), 20), 0x7eu);
  const uint32_t byte = magnitude < as_bits(0x1p-6f) ? subnormal : normal;
  return magnitude > kInfinityBits ? 0x7f : byte | (as_bits(value) >> 24 & 0x80);
}

inline uint32_t to_tf32_nearest_even(uint32_t bits) {
  return (bits & ~kSignBit) > kInfinityBits ? kCanonicalNan & kTf32Mask
                                            : shift_right_nearest_even(bits, 13) << 13;
}

// Rounding to odd avoids double-rounding errors when the result is then downcast.
enum class Rounding { kNearest, kTowardZero, kDown, kUp, kToOdd };

inline Rounding consume_rounding(Decoder& decoder) {
  return static_cast<Rounding>(std::max(0, decoder.consume_one_of({"rn", "rz", "rm", "rp"})));
}

// Rounds `value + error`, where the error is too small to change `value` as a double.
inline float round_to_float(double value, double error, Rounding rounding) {
  const float nearest = value;
  const double rounding_error = (nearest - value) - error;
  if (rounding == Rounding::kNearest || !(rounding_error < 0 || rounding_error > 0)) return nearest;
  const bool is_negative = std::signbit(nearest);
  const uint32_t truncated = as_bits(nearest) - ((rounding_error < 0) == is_negative);
  if (rounding == Rounding::kToOdd) return as_float(truncated | 1);
  return as_float(truncated + (rounding == (is_negative ? Rounding::kDown : Rounding::kUp)));
}

using LaneFloats = std::array<float, kWarpSize>;

// Unpacks one element from each lane. `half_index` 1 is the upper half of a packed type.
inline void unpack_floats(const WarpRegister& packed, Type type, int half_index,
                          LaneFloats& values) {
  const auto fill = [&](auto convert) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      values[lane] = convert(packed.lane[lane] >> type.bits * half_index);
  };
  if (type.kind == Type::kE4m3) return fill([](uint32_t bits) { return from_e4m3(bits); });
  if (type.kind == Type::kF16) return fill([](uint32_t bits) { return from_half(bits); });
  if (type.kind == Type::kBf16) return fill([](uint32_t bits) { return as_float(bits << 16); });
  fill([](uint32_t bits) { return as_float(bits); });
}

// The inverse of unpack_floats. `packed` must start as zero.
inline void pack_floats(const LaneFloats& values, Type type, int half_index, WarpRegister& packed) {
  const auto fill = [&](auto convert) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      packed.lane[lane] |= convert(values[lane]) << type.bits * half_index;
  };
  if (type.kind == Type::kE4m3) return fill([](float value) { return to_e4m3_saturating(value); });
  if (type.kind == Type::kF16) return fill([](float value) { return to_half(value); });
  if (type.kind == Type::kBf16) return fill([](float value) { return to_bfloat16(value); });
  fill([](float value) { return as_bits(value); });
}

// The modifiers that adjust an instruction's inputs and result.
struct FloatModifiers {
  bool has_ftz, has_sat, has_relu;
  float min_normal;

  FloatModifiers(Decoder& decoder, bool is_f16)
      : has_ftz(decoder.consume("ftz")),
        has_sat(decoder.consume("sat")),
        has_relu(decoder.consume("relu")),
        min_normal(is_f16 ? 0x1p-14f : 0x1p-126f) {}

  void apply_to_input(LaneFloats& values) const {
    if (!has_ftz) return;
    for (float& x : values) x = std::fabs(x) < min_normal ? std::copysign(0.f, x) : x;
  }
  void apply_to_result(LaneFloats& values) const {
    apply_to_input(values);
    if (has_sat) {
      for (float& x : values) x = x > 0 ? (x < 1 ? x : 1) : 0;
    }
    if (has_relu) {
      for (float& x : values) x = x <= 0 ? 0 : x;
    }
  }
};

}  // namespace emulator
