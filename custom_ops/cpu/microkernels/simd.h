// Loads, stores and arithmetic on the compiler's generic vectors, for any width.
//
// An `Isa` type provides kLanes (floats per vector, a divisor of kPanelWidth) and the register tile
// (kMr and get_nr_panels(rows)). Where the compiler's code is poor, it may also override any
// function here that has a `requires` check. An ISA whose FMA can take one lane of a vector in
// place of a broadcast provides multiply_add_lane(acc, a, lane, b).
#pragma once

#include "common/epilogue.h"
#include "cpu/microkernels/base_table.h"

// Arrays of vectors live in registers only if every loop over them is unrolled.
#ifndef ONNXOPT_UNROLL
#define ONNXOPT_UNROLL _Pragma("GCC unroll 32")
#endif

#define ONNXOPT_INLINE_LAMBDA __attribute__((always_inline))

namespace onnxopt::cpu {

template <class Scalar, int kLanes>
struct VectorOf {
  typedef Scalar Type __attribute__((vector_size(kLanes * sizeof(Scalar))));
};

template <ElementType kType>
inline constexpr int kSizeOf = kElementSizes[static_cast<int>(kType)];

// Calls body.operator()<type>().
template <class Body>
ONNXOPT_INLINE void dispatch_type(ElementType type, Body body) {
  switch (type) {
    case ElementType::kF32:
      return body.template operator()<ElementType::kF32>();
    case ElementType::kF16:
      return body.template operator()<ElementType::kF16>();
    case ElementType::kBf16:
      return body.template operator()<ElementType::kBf16>();
  }
}

template <class Isa>
struct Simd {
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kVectorsPerPanel = kPanelWidth / kLanes;
  using Value = typename VectorOf<float, kLanes>::Type;
  using Bits = typename VectorOf<uint32_t, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;
  static constexpr bool kMultipliesByLane =
      requires(Value x) { Isa::multiply_add_lane(x, x, 0, x); };

  ONNXOPT_INLINE static Value splat(float scalar) { return scalar - Value{}; }
  ONNXOPT_INLINE static Value abs(Value x) { return Value(Bits(x) & ~kSignMask); }

  // max and min propagate a NaN in `x`.
  ONNXOPT_INLINE static Value max(Value x, Value bound) {
    if constexpr (requires { Isa::max(x, bound); }) return Isa::max(x, bound);
    return bound > x ? bound : x;
  }

  ONNXOPT_INLINE static Value min(Value x, Value bound) {
    if constexpr (requires { Isa::min(x, bound); }) return Isa::min(x, bound);
    return bound < x ? bound : x;
  }

  ONNXOPT_INLINE static Value multiply_add(Value acc, Value a, Value b) {
    if constexpr (requires { Isa::multiply_add(acc, a, b); }) return Isa::multiply_add(acc, a, b);
    return acc + a * b;
  }

  // Takes `b` as a memory operand, which saves a register on x86.
  ONNXOPT_INLINE static Value multiply_add_from_memory(Value acc, Value a, const float* b) {
    if constexpr (requires { Isa::multiply_add_from_memory(acc, a, b); })
      return Isa::multiply_add_from_memory(acc, a, b);
    return acc + a * load(b);
  }

  // Lane i of the result is x[lanes[i]].
  ONNXOPT_INLINE static Value permute(Value x, Bits lanes) {
#ifdef __clang__
    Value result;
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) result[i] = x[lanes[i]];
    return result;
#else
    return __builtin_shuffle(x, lanes);
#endif
  }

  template <ElementType kType = ElementType::kF32>
  ONNXOPT_INLINE static Value load(const void* src) {
    if constexpr (kType == ElementType::kF32) return load_unaligned<Value>(src);
    if constexpr (kType == ElementType::kF16) return upcast_f16(load_unaligned<Halves>(src));
    if constexpr (kType == ElementType::kBf16)
      return Value(zero_extend_u16(load_unaligned<Halves>(src)) << 16);
  }

  // Converts unsigned bytes to floats.
  ONNXOPT_INLINE static Value load_bytes(const void* src) {
    using Bytes = typename VectorOf<uint8_t, kLanes>::Type;
    using Signed = typename VectorOf<int32_t, kLanes>::Type;
    if constexpr (requires { Isa::load_u8(src); }) {
      return __builtin_convertvector(Signed(Isa::load_u8(src)), Value);
    } else {
      return __builtin_convertvector(__builtin_convertvector(load_unaligned<Bytes>(src), Signed),
                                     Value);
    }
  }

  template <ElementType kType = ElementType::kF32>
  ONNXOPT_INLINE static void store(void* dst, Value x) {
    if constexpr (kType == ElementType::kF32) store_unaligned(dst, x);
    if constexpr (kType == ElementType::kF16) store_unaligned(dst, downcast_f16(x));
    if constexpr (kType == ElementType::kBf16) store_unaligned(dst, downcast_bf16(x));
  }

  // These two access only `count` elements from row[index] on. The other lanes load as zero.
  template <ElementType kType = ElementType::kF32>
  ONNXOPT_INLINE static Value load_partial(const void* row, int64_t index, int count) {
    const char* src = static_cast<const char*>(row) + index * kSizeOf<kType>;
    if (count == kLanes) return load<kType>(src);
    char staging[sizeof(Value)] = {};
    __builtin_memcpy(staging, src, count * kSizeOf<kType>);
    return load<kType>(staging);
  }

  template <ElementType kType = ElementType::kF32>
  ONNXOPT_INLINE static void store_partial(void* row, int64_t index, int count, Value value) {
    char* dst = static_cast<char*>(row) + index * kSizeOf<kType>;
    if (count == kLanes) return store<kType>(dst, value);
    char staging[sizeof(Value)];
    store<kType>(staging, value);
    __builtin_memcpy(dst, staging, count * kSizeOf<kType>);
  }

 private:
  static constexpr uint32_t kSignMask = 1u << 31;
  static constexpr uint32_t kF16Rebias = (127 - 15) << 23;

  template <class Vector>
  ONNXOPT_INLINE static Vector load_unaligned(const void* src) {
    Vector vector;
    __builtin_memcpy(&vector, src, sizeof vector);
    return vector;
  }

  template <class Vector>
  ONNXOPT_INLINE static void store_unaligned(void* dst, Vector vector) {
    __builtin_memcpy(dst, &vector, sizeof vector);
  }

  ONNXOPT_INLINE static Bits zero_extend_u16(Halves halves) {
    if constexpr (requires { Isa::zero_extend_u16(halves); }) {
      return Bits(Isa::zero_extend_u16(halves));
    } else {
      return __builtin_convertvector(halves, Bits);
    }
  }

  ONNXOPT_INLINE static Value upcast_f16(Halves halves) {
    if constexpr (requires { Isa::upcast_f16(halves); }) {
      return Value(Isa::upcast_f16(halves));
    } else {
      const Bits bits = zero_extend_u16(halves);
      const Bits normal = ((bits & 0x7fff) << 13) + kF16Rebias;
      const Bits subnormal = Bits(Value(normal + (1 << 23)) - 0x1p-14f);
      const Bits finite = Value(normal) < 0x1p-14f ? subnormal : normal;
      const Bits magnitude = Value(normal) < 0x1p16f ? finite : normal + kF16Rebias;
      return Value(magnitude | (bits & 0x8000) << 16);
    }
  }

  // Both downcasts round to nearest, ties to even.
  ONNXOPT_INLINE static Halves downcast_f16(Value x) {
    if constexpr (requires { Isa::downcast_f16(x); }) {
      return Halves(Isa::downcast_f16(x));
    } else {
      const Value clamped = min(abs(x), splat(0x1p16f));  // 2^16 becomes infinity
      const Bits normal = shift_right_rounded(Bits(clamped) - kF16Rebias, 13);
      const Bits subnormal = Bits(clamped + 0.5f) & 0x7ff;  // the sum has float16's subnormal ULP
      const Bits magnitude = x == x ? (clamped < 0x1p-14f ? subnormal : normal) : Bits{} + 0x7e00;
      return __builtin_convertvector(magnitude | (Bits(x) & kSignMask) >> 16, Halves);
    }
  }

  ONNXOPT_INLINE static Halves downcast_bf16(Value x) {
    return __builtin_convertvector(x == x ? shift_right_rounded(Bits(x), 16) : Bits{} + 0x7fc0,
                                   Halves);
  }

  ONNXOPT_INLINE static Bits shift_right_rounded(Bits bits, int shift) {
    return (bits + ((1u << (shift - 1)) - 1) + (bits >> shift & 1)) >> shift;
  }
};

}  // namespace onnxopt::cpu
