// The arithmetic of every epilogue op, for CPU vectors and CUDA floats alike.
//
// `Math` supplies the value type and the operations whose syntax differs between the two:
//   Value          float, or a vector of floats with the usual operators and `select`
//   splat(s)       s in every lane
//   abs(x)
//   clamp_min(x, bound), clamp_max(x, bound)    propagate a NaN in x
//   exp2(x)        0 far below zero, infinity far above; propagates NaN
//   divide(a, b)   for b >= 1, so it may multiply by a reciprocal
//   kHas16BitOutput  the result is rounded to 16 bits, so a lower-degree polynomial suffices
#pragma once

#include "common/inline.h"

// Each op is named after its schema.Operation, and takes its operand or parameters after x.
namespace onnxopt::epilogue {

inline constexpr float kLog2E = 1.44269504f;

// A function, so that a vector class can overload it.
template <class Condition, class Value>
ONNXOPT_INLINE Value select(Condition condition, Value if_true, Value if_false) {
  return condition ? if_true : if_false;
}

template <class Value, class... Coefficients>
ONNXOPT_INLINE Value evaluate_polynomial(Value x, float constant, float linear,
                                         Coefficients... higher_order) {
  if constexpr (sizeof...(higher_order) == 0) {
    return x * linear + constant;
  } else {
    return x * evaluate_polynomial(x, linear, higher_order...) + constant;
  }
}

template <class Math>
struct Ops {
  using Value = typename Math::Value;

  ONNXOPT_INLINE static Value add(Value x, Value operand) { return x + operand; }
  ONNXOPT_INLINE static Value sub(Value x, Value operand) { return x - operand; }
  ONNXOPT_INLINE static Value mul(Value x, Value operand) { return x * operand; }
  ONNXOPT_INLINE static Value div(Value x, Value operand) { return x / operand; }

  ONNXOPT_INLINE static Value relu(Value x) { return Math::clamp_min(x, Math::splat(0.f)); }

  ONNXOPT_INLINE static Value clip(Value x, float min, float max) {
    return Math::clamp_max(Math::clamp_min(x, Math::splat(min)), Math::splat(max));
  }

  ONNXOPT_INLINE static Value leaky_relu(Value x, float alpha) {
    return select(x < 0.f, x * alpha, x);
  }

  ONNXOPT_INLINE static Value sigmoid(Value x) {
    return apply_sigmoid_gate(Math::splat(1.f), x * -kLog2E);
  }

  ONNXOPT_INLINE static Value tanh(Value x) {
    // Near zero the subtraction cancels, so the Taylor series is used there.
    const Value series = x * evaluate_polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315);
    return select(Math::abs(x) < 0.25f, series,
                  apply_sigmoid_gate(Math::splat(2.f), x * (-2 * kLog2E)) - 1.f);
  }

  // x * Phi(x), from a minimax fit of log2(Phi(-|x|)): one exponential, no division, and an error
  // that stays relative in the negative tail. Both fits decrease monotonically, so need no clamp.
  ONNXOPT_INLINE static Value gelu(Value x) {
    const Value t = Math::abs(x);
    Value exponent;
    if constexpr (Math::kHas16BitOutput) {  // absolute error at most 4e-6
      exponent = evaluate_polynomial(t, -1.00003257f, -1.15049493f, -0.461035011f, -0.0507189142f,
                                     0.006630081f, -4.10318796e-4f);
    } else {  // absolute error at most 5e-8, before rounding
      exponent = evaluate_polynomial(t, -0.999999558f, -1.15112335f, -0.459080913f, -0.0528346439f,
                                     7.50093225e-3f, -4.40411945e-4f, -7.10759826e-5f,
                                     1.69603674e-5f, -1.08732397e-6f);
    }
    const Value tail = Math::exp2(exponent);
    return x * select(x < 0.f, tail, 1.f - tail);
  }

  // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
  ONNXOPT_INLINE static Value gelu_tanh(Value x) {
    constexpr float kScale = -2 * 0.797884561f * kLog2E;
    return apply_sigmoid_gate(x, x * evaluate_polynomial(x * x, kScale, kScale * 0.044715f));
  }

  ONNXOPT_INLINE static Value quick_gelu(Value x, float alpha) {
    return apply_sigmoid_gate(x, x * (alpha * -kLog2E));
  }

  ONNXOPT_INLINE static Value silu(Value x) { return quick_gelu(x, 1.f); }

  ONNXOPT_INLINE static Value hard_sigmoid(Value x, float alpha, float beta) {
    return clip(x * alpha + beta, 0.f, 1.f);
  }

  ONNXOPT_INLINE static Value hard_swish(Value x) { return x * hard_sigmoid(x, 1.f / 6, 0.5f); }

  // Dividing, as QuantizeLinear does, keeps exact ties. Adding kRounder rounds them to even.
  ONNXOPT_INLINE static Value quantize(Value x, float scale, float zero_point) {
    constexpr float kRounder = 0x1.8p23f;
    const Value steps = clip(x / Math::splat(scale), -zero_point, 255.f - zero_point);
    return ((steps + kRounder) - kRounder) * scale;
  }

 private:
  // x * sigmoid(u), given exponent = -u * log2(e).
  ONNXOPT_INLINE static Value apply_sigmoid_gate(Value x, Value exponent) {
    return Math::divide(x, 1.f + Math::exp2(exponent));
  }
};

}  // namespace onnxopt::epilogue
