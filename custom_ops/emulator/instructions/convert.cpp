// mov and cvt.
#include "instructions/float_formats.h"
#include "instructions/instructions.h"

namespace emulator {
namespace {

// kNone is for conversions that do not round to an integer.
enum class IntegerRounding { kNone = -1, kNearest, kTowardZero, kDown, kUp };

IntegerRounding consume_integer_rounding(Decoder& decoder) {
  return static_cast<IntegerRounding>(decoder.consume_one_of({"rni", "rzi", "rmi", "rpi"}));
}

void round_to_integer(LaneFloats& values, IntegerRounding rounding) {
  if (rounding == IntegerRounding::kNone) return;
  for (float& x : values) {
    x = rounding == IntegerRounding::kNearest      ? std::nearbyint(x)
        : rounding == IntegerRounding::kTowardZero ? std::trunc(x)
        : rounding == IntegerRounding::kDown       ? std::floor(x)
                                                   : std::ceil(x);
  }
}

__int128 to_int128(uint64_t bits, Type type) {
  const uint64_t value = extend_integer(bits, type);
  return type.kind == Type::kSigned ? __int128{static_cast<int64_t>(value)} : __int128{value};
}

uint64_t saturate(__int128 value, Type type) {
  const bool is_signed = type.kind == Type::kSigned;
  const __int128 limit = __int128{1} << (type.bits - is_signed);
  return std::clamp(value, is_signed ? -limit : 0, limit - 1);
}

Handler decode_integer_to_integer(Decoder& decoder, Type dst_type, Type src_type) {
  if (decoder.consume("sat")) {
    return make_lanewise_handler<uint64_t>(
        decoder, [=](uint64_t a) { return saturate(to_int128(a, src_type), dst_type); });
  }
  return make_lanewise_handler<uint64_t>(
      decoder, [=](uint64_t a) { return extend_integer(extend_integer(a, src_type), dst_type); });
}

Handler decode_integer_to_float(Decoder& decoder, Type dst_type, Type src_type) {
  Rounding rounding = consume_rounding(decoder);
  decoder.check_supported(!dst_type.is_packed &&
                          (dst_type.kind == Type::kF32 || rounding == Rounding::kNearest));
  if (dst_type.bits == 16) rounding = Rounding::kToOdd;
  const Operand result = decoder.consume_destination(), source = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    LaneFloats values;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const __int128 exact = to_int128(warp.get<uint64_t>(source, lane), src_type);
      values[lane] = exact;
      if (rounding == Rounding::kNearest) continue;
      const double rounded = exact;
      values[lane] = round_to_float(rounded, exact - static_cast<__int128>(rounded), rounding);
    }
    WarpRegister packed{};
    pack_floats(values, dst_type, 0, packed);
    warp.set_register(result.low, lanes, packed);
  };
}

Handler decode_float_to_integer(Decoder& decoder, Type dst_type, Type src_type) {
  const IntegerRounding rounding = consume_integer_rounding(decoder);
  const FloatModifiers modifiers(decoder, false);  // the result saturates with or without .sat
  decoder.check_supported(rounding != IntegerRounding::kNone && !src_type.is_packed &&
                          !modifiers.has_relu);
  const Operand result = decoder.consume_destination(), source = decoder.consume_source();
  const uint64_t nan_result = dst_type.bits == 64 ? uint64_t{1} << 63 : 0;
  return [=](Warp& warp, LaneMask lanes) {
    LaneFloats values;
    unpack_floats(warp.registers[source.low], src_type, 0, values);
    modifiers.apply_to_input(values);
    round_to_integer(values, rounding);
    for (int lane : SetBits(lanes)) {
      const float x = values[lane];
      warp.set(result, lane,
               x != x ? nan_result : saturate(std::clamp(x, -0x1p65f, 0x1p65f), dst_type));
    }
  };
}

Handler decode_float_to_tf32(Decoder& decoder) {
  if (decoder.consume("rn")) {
    decoder.require_sm_90();
    return make_lanewise_handler<uint32_t>(
        decoder, [](uint32_t bits) { return to_tf32_nearest_even(bits); });
  }
  decoder.expect("rna");
  return make_lanewise_handler<uint32_t>(decoder, [](uint32_t bits) {
    return ((bits & ~kSignBit) > kInfinityBits ? kCanonicalNan : bits + 0x1000) & kTf32Mask;
  });
}

Handler decode_float_to_float(Decoder& decoder, Type dst_type, Type src_type) {
  decoder.check_supported(!src_type.is_packed ||
                          (dst_type.is_packed && dst_type.bits + src_type.bits == 8 + 16));
  if (dst_type.is_packed || decoder.has_modifier("relu")) decoder.require_sm_80();
  decoder.consume("rn");
  const IntegerRounding rounding = consume_integer_rounding(decoder);
  const FloatModifiers modifiers(decoder, false);
  const bool has_satfinite = dst_type.bits == 16 && decoder.consume("satfinite");
  const float max_finite = dst_type.kind == Type::kF16 ? 65504.f : 0x1.fep127f;
  const Operand result = decoder.consume_destination();
  std::array<Operand, 2> sources;
  for (int half_index = dst_type.is_packed; half_index >= 0; --half_index) {
    sources[half_index] =
        src_type.is_packed && half_index == 0 ? sources[1] : decoder.consume_source();
  }
  return [=](Warp& warp, LaneMask lanes) {
    WarpRegister packed{};
    for (int half_index = 0; half_index <= dst_type.is_packed; ++half_index) {
      LaneFloats values;
      unpack_floats(warp.registers[sources[half_index].low], src_type,
                    src_type.is_packed ? half_index : 0, values);
      modifiers.apply_to_input(values);
      round_to_integer(values, rounding);
      modifiers.apply_to_result(values);
      if (has_satfinite) {
        for (float& x : values) x = std::clamp(x, -max_finite, max_finite);
      }
      pack_floats(values, dst_type, half_index, packed);
    }
    warp.set_register(result.low, lanes, packed);
  };
}

}  // namespace

Handler decode_conversion(Decoder& decoder) {
  const Type dst_type = decoder.consume_type(true), src_type = decoder.consume_type(true);
  if (dst_type.kind == Type::kE4m3 || src_type.kind == Type::kE4m3) {
    decoder.require_sm_89();
    decoder.check_supported(dst_type.is_packed && dst_type.is_float() && src_type.is_float());
    if (dst_type.kind == Type::kE4m3) decoder.expect("satfinite");
  }
  if (dst_type.kind == Type::kTf32) {
    decoder.check_supported(src_type.kind == Type::kF32);
    return decode_float_to_tf32(decoder);
  }
  if (dst_type.is_float())
    return (src_type.is_float() ? decode_float_to_float : decode_integer_to_float)(
        decoder, dst_type, src_type);
  return (src_type.is_float() ? decode_float_to_integer : decode_integer_to_integer)(
      decoder, dst_type, src_type);
}

Handler decode_move(Decoder& decoder) {
  const Type type = decoder.consume_type();
  const std::vector<Operand> results = decoder.consume_destinations(),
                             sources = decoder.consume_sources();
  decoder.check_supported(results.size() == 1 || sources.size() == 1);
  if (results.size() == sources.size()) {
    decoder.set_kind(Instruction::Kind::kMove);
    return [dst = results[0], src = sources[0]](Warp& warp, LaneMask lanes) {
      warp.set_register(dst.low, lanes, warp.registers[src.low]);
      if (dst.high != kSinkRegister) warp.set_register(dst.high, lanes, warp.registers[src.high]);
    };
  }
  const Type element_type{Type::kBits,
                          type.bits / static_cast<int>(results.size() * sources.size())};
  decoder.check_supported(element_type.bits >= 8);
  if (results.size() == 1) {
    return [=](Warp& warp, LaneMask lanes) {
      std::array<uint64_t, kWarpSize> packed{};
      for (size_t i = 0; i < sources.size(); ++i) {
        for (int lane = 0; lane < kWarpSize; ++lane) {
          packed[lane] |= extend_integer(warp.get(sources[i], lane), element_type)
                          << i * element_type.bits;
        }
      }
      set_lanes(warp, lanes, results[0], [&](int lane) { return packed[lane]; });
    };
  }
  return [=](Warp& warp, LaneMask lanes) {
    for (size_t i = 0; i < results.size(); ++i) {
      set_lanes(warp, lanes, results[i], [&](int lane) -> uint32_t {
        return extend_integer(warp.get<uint64_t>(sources[0], lane) >> i * element_type.bits,
                              element_type);
      });
    }
  };
}

}  // namespace emulator
