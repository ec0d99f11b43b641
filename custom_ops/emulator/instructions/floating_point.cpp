// Scalar and packed arithmetic on float32, float16 and bfloat16, all computed in float32.
#include "instructions/float_formats.h"
#include "instructions/instructions.h"

namespace emulator {
namespace {

struct FloatOperation {
  int arity;
  void (*apply)(const LaneFloats (&inputs)[3], Rounding rounding, LaneFloats& result);
};

template <class F>
FloatOperation make_float_operation(F) {
  constexpr int kArity = std::is_invocable_v<F, float>          ? 1
                         : std::is_invocable_v<F, float, float> ? 2
                                                                : 3;
  return {kArity, [](const LaneFloats(&inputs)[3], Rounding, LaneFloats& __restrict result) {
            for (int lane = 0; lane < kWarpSize; ++lane) {
              if constexpr (kArity == 1) result[lane] = F{}(inputs[0][lane]);
              if constexpr (kArity == 2) result[lane] = F{}(inputs[0][lane], inputs[1][lane]);
              if constexpr (kArity == 3)
                result[lane] = F{}(inputs[0][lane], inputs[1][lane], inputs[2][lane]);
            }
          }};
}

float fused_multiply_add(float a, float b, float c, Rounding rounding) {
  const double product = double{a} * b;  // exact
  const double sum = product + c;
  if (sum == 0 && rounding == Rounding::kDown) return -(-product - c);
  const double c_part = sum - product;
  return round_to_float(sum, (product - (sum - c_part)) + (c - c_part), rounding);
}

// Addition, multiplication and FMA with a rounding mode other than nearest even.
FloatOperation decode_directed_rounding_operation(Decoder& decoder) {
  using Inputs = const LaneFloats(&)[3];
  constexpr auto kFma = fused_multiply_add;
  const std::string_view opcode = decoder.opcode();
  if (opcode == "add") {
    return {2, [](Inputs x, Rounding rounding, LaneFloats& y) {
              for (int i = 0; i < kWarpSize; ++i) y[i] = kFma(x[0][i], 1, x[1][i], rounding);
            }};
  }
  if (opcode == "sub") {
    return {2, [](Inputs x, Rounding rounding, LaneFloats& y) {
              for (int i = 0; i < kWarpSize; ++i) y[i] = kFma(x[1][i], -1, x[0][i], rounding);
            }};
  }
  if (opcode == "mul") {
    return {2, [](Inputs x, Rounding rounding, LaneFloats& y) {
              for (int i = 0; i < kWarpSize; ++i)
                y[i] = round_to_float(double{x[0][i]} * x[1][i], 0, rounding);
            }};
  }
  decoder.check_supported(opcode == "fma" || opcode == "mad");
  return {3, [](Inputs x, Rounding rounding, LaneFloats& y) {
            for (int i = 0; i < kWarpSize; ++i) y[i] = kFma(x[0][i], x[1][i], x[2][i], rounding);
          }};
}

// -0 is less than +0. A NaN operand is ignored unless the instruction has .NaN.
template <bool is_max, bool propagates_nan>
FloatOperation make_min_max_operation() {
  return make_float_operation([](float a, float b) {
    const float tie = as_float(is_max ? as_bits(a) & as_bits(b) : as_bits(a) | as_bits(b));
    const float ordered = a == b ? tie : (a > b) == is_max ? a : b;
    if (propagates_nan) return a != a || b != b ? as_float(kCanonicalNan) : ordered;
    return a != a ? b : b != b ? a : ordered;
  });
}

FloatOperation decode_approximate_operation(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "rcp") return make_float_operation([](float a) { return 1 / a; });
  if (opcode == "sqrt") return make_float_operation([](float a) { return std::sqrt(a); });
  if (opcode == "rsqrt") return make_float_operation([](float a) { return 1 / std::sqrt(a); });
  if (opcode == "ex2") return make_float_operation([](float a) { return std::exp2(a); });
  if (opcode == "lg2") return make_float_operation([](float a) { return std::log2(a); });
  if (opcode == "sin") return make_float_operation([](float a) { return std::sin(a); });
  if (opcode == "cos") return make_float_operation([](float a) { return std::cos(a); });
  if (opcode == "div") {
    return make_float_operation([](float a, float b) { return a * flush_subnormal(1 / b); });
  }
  decoder.check_supported(opcode == "tanh");
  // Hardware guarantees a relative error of only 2^-11, so an exact result would overstate
  // accuracy.
  return make_float_operation(
      [](float a) { return as_float(to_tf32_nearest_even(as_bits(std::tanh(a)))); });
}

FloatOperation decode_round_nearest_operation(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (decoder.consume("approx")) return decode_approximate_operation(decoder);
  if (opcode == "rcp" || opcode == "sqrt")
    return decode_approximate_operation(decoder);  // emulated exactly
  if (opcode == "add") return make_float_operation([](float a, float b) { return a + b; });
  if (opcode == "sub") return make_float_operation([](float a, float b) { return a - b; });
  if (opcode == "mul") return make_float_operation([](float a, float b) { return a * b; });
  if (opcode == "abs") return make_float_operation([](float a) { return std::fabs(a); });
  if (opcode == "neg") return make_float_operation([](float a) { return -a; });
  if (opcode == "min")
    return decoder.consume("NaN") ? make_min_max_operation<false, true>()
                                  : make_min_max_operation<false, false>();
  if (opcode == "max")
    return decoder.consume("NaN") ? make_min_max_operation<true, true>()
                                  : make_min_max_operation<true, false>();
  if (opcode == "copysign")
    return make_float_operation([](float a, float b) { return std::copysign(b, a); });
  if (opcode == "div") {
    decoder.consume("full");
    return make_float_operation([](float a, float b) { return a / b; });
  }
  decoder.check_supported(opcode == "fma" || opcode == "mad");
  return make_float_operation([](float a, float b, float c) { return std::fma(a, b, c); });
}

}  // namespace

Handler decode_float_arithmetic(Decoder& decoder) {
  const Type type = decoder.consume_type();
  decoder.check_supported(type.is_float() && type.kind != Type::kTf32);
  const bool is_min_or_max = decoder.opcode() == "min" || decoder.opcode() == "max";
  if (decoder.has_modifier("NaN") || decoder.has_modifier("relu") ||
      (is_min_or_max && type.bits == 16)) {
    decoder.require_sm_80();
  }
  const FloatModifiers modifiers(decoder, type.kind == Type::kF16);
  Rounding rounding = consume_rounding(decoder);
  if (type.bits == 16) {
    decoder.check_supported(rounding == Rounding::kNearest);
    if (decoder.opcode() == "fma") rounding = Rounding::kToOdd;
  }
  const FloatOperation operation = rounding == Rounding::kNearest
                                       ? decode_round_nearest_operation(decoder)
                                       : decode_directed_rounding_operation(decoder);
  const Operand result = decoder.consume_destination();
  std::array<Operand, 3> sources;
  for (int i = 0; i < operation.arity; ++i) sources[i] = decoder.consume_source();

  return [=](Warp& warp, LaneMask lanes) {
    WarpRegister packed{};
    for (int half_index = 0; half_index <= type.is_packed; ++half_index) {
      LaneFloats inputs[3], values;
      for (int i = 0; i < operation.arity; ++i) {
        unpack_floats(warp.registers[sources[i].low], type, half_index, inputs[i]);
        modifiers.apply_to_input(inputs[i]);
      }
      operation.apply(inputs, rounding, values);
      modifiers.apply_to_result(values);
      pack_floats(values, type, half_index, packed);
    }
    warp.set_register(result.low, lanes, packed);
  };
}

}  // namespace emulator
