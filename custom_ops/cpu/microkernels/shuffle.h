// Shuffles and horizontal reductions across vector lanes.
#pragma once

#include <utility>

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

template <class Isa>
class Shuffles {
 public:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Bits = typename V::Bits;
  static constexpr int kLanes = V::kLanes;

  static constexpr auto kAdd = [](Value a, Value b) ONNXOPT_INLINE_LAMBDA { return a + b; };
  static constexpr auto kMax = [](Value a, Value b) ONNXOPT_INLINE_LAMBDA { return V::max(a, b); };

  // Lane i of the result is the reduction of vectors[i]. Lanes two apart are combined last.
  template <int kCount = kLanes>
  ONNXOPT_INLINE static Value transpose_reduce(const Value* vectors, auto combine,
                                               auto combine_last) {
    if constexpr (kCount == 1) {
      return *vectors;
    } else {
      constexpr int kBit = kCount == kLanes ? 2 : kCount == 2 ? 1 : kCount;
      const Value a = transpose_reduce<kCount / 2>(vectors, combine, combine),
                  b = transpose_reduce<kCount / 2>(vectors + kBit, combine, combine);
      return combine_last(blend<kBit>(a, b), swap_lanes<kBit>(blend<kBit>(b, a)));
    }
  }

  ONNXOPT_INLINE static Value transpose_reduce(const Value* vectors, auto combine) {
    return transpose_reduce(vectors, combine, combine);
  }

  // Swaps the lanes whose indices differ only in kBit.
  template <int kBit, class Vector>
  ONNXOPT_INLINE static Vector swap_lanes(Vector x) {
    return shuffle<kLanes>(x, x, [](int lane) consteval { return lane ^ kBit; });
  }

  // These two truncate each 32-bit lane of their arguments, and concatenate the results in order.
  ONNXOPT_INLINE static Bits pack_low_halves(Bits a, Bits b) {
    return pack_even_elements<uint16_t>(a, b);
  }

  ONNXOPT_INLINE static Bits pack_low_bytes(Bits a, Bits b, Bits c, Bits d) {
    if constexpr (requires { Isa::pack_low_bytes(a, b, c, d); })
      return Bits(Isa::pack_low_bytes(a, b, c, d));
    return pack_even_elements<uint8_t>(pack_low_halves(a, b), pack_low_halves(c, d));
  }

 private:
  template <class Element>
  ONNXOPT_INLINE static Bits pack_even_elements(Bits a, Bits b) {
    constexpr int kElementCount = sizeof(Bits) / sizeof(Element);
    using Elements = typename VectorOf<Element, kElementCount>::Type;
    return Bits(shuffle<kElementCount>(Elements(a), Elements(b),
                                       [](int index) consteval { return 2 * index; }));
  }

  template <int kBit>
  ONNXOPT_INLINE static Value blend(Value a, Value b) {
    return shuffle<kLanes>(a, b, [](int i) consteval { return i & kBit ? kLanes + i : i; });
  }

  template <int kCount, class Vector, class IndexFunction>
  ONNXOPT_INLINE static Vector shuffle(Vector a, Vector b, IndexFunction) {
    return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) ONNXOPT_INLINE_LAMBDA {
      return __builtin_shufflevector(a, b, IndexFunction{}(kIndex)...);
    }(std::make_integer_sequence<int, kCount>());
  }
};

}  // namespace onnxopt::cpu
