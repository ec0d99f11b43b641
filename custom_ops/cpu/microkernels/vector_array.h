// An array of SIMD vectors that acts as one value, so that their instructions interleave.
//
// An activation is one long dependency chain, and the out-of-order window is too small to overlap
// the chains of consecutive vectors.
#pragma once

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

// Serves as both `Math` and `Math::Value` in common/epilogue.h.
template <class Isa, int kCount>
struct VectorArray {
  using V = Simd<Isa>;
  using Value = VectorArray;
  static constexpr int kElementCount = kCount * V::kLanes;
  static constexpr bool kHas16BitOutput = false;

  typename V::Value vectors[kCount];

  VectorArray() = default;
  ONNXOPT_INLINE VectorArray(float scalar) {
    ONNXOPT_UNROLL for (auto& vector : vectors) vector = V::splat(scalar);
  }

  ONNXOPT_INLINE static VectorArray load(const float* src) {
    VectorArray x;
    ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) x.vectors[i] = V::load(src + i * V::kLanes);
    return x;
  }

  ONNXOPT_INLINE void store(float* dst) const {
    ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) V::store(dst + i * V::kLanes, vectors[i]);
  }

  // Applies kFunction to `count` values. The last iteration runs past the end.
  template <auto kFunction, class... Parameters>
  [[gnu::noinline]] static void map_in_place(float* values, int64_t count,
                                             Parameters... parameters) {
    static_assert(
        kElementCount <= kEpiloguePadding,
        "map_in_place writes one VectorArray past the end, which must fit kEpiloguePadding");
    float* const end = values + count;
    VectorArray(0.f).store(end);  // stale values could be slow subnormals
    for (; values < end; values += kElementCount) {
      kFunction(load(values), parameters...).store(values);
    }
  }

// The body of a function that returns `expression` for each vector i.
#define ONNXOPT_RETURN_EACH(expression)                                             \
  VectorArray result;                                                               \
  ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) result.vectors[i] = (expression); \
  return result

  ONNXOPT_INLINE friend VectorArray operator+(VectorArray a, VectorArray b) {
    ONNXOPT_RETURN_EACH(a[i] + b[i]);
  }
  ONNXOPT_INLINE friend VectorArray operator-(VectorArray a, VectorArray b) {
    ONNXOPT_RETURN_EACH(a[i] - b[i]);
  }
  ONNXOPT_INLINE friend VectorArray operator*(VectorArray a, VectorArray b) {
    ONNXOPT_RETURN_EACH(a[i] * b[i]);
  }
  ONNXOPT_INLINE friend VectorArray operator/(VectorArray a, VectorArray b) {
    ONNXOPT_RETURN_EACH(a[i] / b[i]);
  }

  // A lazy comparison, because ISAs represent masks differently.
  struct Less {
    const VectorArray &left, &right;
  };
  ONNXOPT_INLINE friend Less operator<(const VectorArray& a, const VectorArray& b) {
    return {a, b};
  }
  ONNXOPT_INLINE friend VectorArray select(Less condition, VectorArray if_true,
                                           VectorArray if_false) {
    ONNXOPT_RETURN_EACH(condition.left[i] < condition.right[i] ? if_true[i] : if_false[i]);
  }

  ONNXOPT_INLINE static VectorArray splat(float scalar) { return scalar; }
  ONNXOPT_INLINE static VectorArray abs(VectorArray x) { ONNXOPT_RETURN_EACH(V::abs(x[i])); }
  ONNXOPT_INLINE static VectorArray clamp_min(VectorArray x, VectorArray bound) {
    ONNXOPT_RETURN_EACH(V::max(x[i], bound[i]));
  }
  ONNXOPT_INLINE static VectorArray clamp_max(VectorArray x, VectorArray bound) {
    ONNXOPT_RETURN_EACH(V::min(x[i], bound[i]));
  }
  ONNXOPT_INLINE static VectorArray divide(VectorArray a, VectorArray b) { return a / b; }

  // The error is at most 2e-7. The clamp bounds are the exponents of zero and infinity.
  ONNXOPT_INLINE static VectorArray exp2(VectorArray x) {
    const auto [power, fraction] = split_exponent(clamp_max(clamp_min(x, -127.f), 128.f));
    return power * (fraction * evaluate_exp2_slope(fraction) + 1.f);
  }

  // exp(x) for x <= 0. Scaling after the clamp lets it fuse with the next two additions.
  // Multiplying by `power` first shortens the dependency chain, but requires it to be finite.
  ONNXOPT_INLINE static VectorArray exp_nonpositive(VectorArray x) {
    const auto [power, fraction] = split_exponent(clamp_min(x, -88.f) * epilogue::kLog2E);
    return power + (power * fraction) * evaluate_exp2_slope(fraction);
  }

  ONNXOPT_INLINE typename V::Value operator[](int i) const { return vectors[i]; }

 private:
  // 2^x = power * 2^fraction, with |fraction| <= 0.5.
  struct SplitExponent {
    VectorArray power, fraction;
  };

  ONNXOPT_INLINE static SplitExponent split_exponent(VectorArray x) {
    constexpr float kMagicBias = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const VectorArray rounded = x + kMagicBias;
    const VectorArray fraction = x - (rounded - kMagicBias);
    return {shift_to_exponent(rounded), fraction};
  }

  // (2^x - 1) / x for |x| <= 0.5.
  ONNXOPT_INLINE static VectorArray evaluate_exp2_slope(VectorArray x) {
    return epilogue::evaluate_polynomial(x, 0.693146978f, 0.240222421f, 0.0555073374f,
                                         0.00967151281f, 0.00132647272f);
  }

  ONNXOPT_INLINE static VectorArray shift_to_exponent(VectorArray x) {
    ONNXOPT_RETURN_EACH(typename V::Value(typename V::Bits(x[i]) << 23));
  }
#undef ONNXOPT_RETURN_EACH
};

// Six vectors leave room for an activation's temporaries in 16 registers.
template <class Isa>
using ActivationVectors = VectorArray<Isa, 6>;

}  // namespace onnxopt::cpu
