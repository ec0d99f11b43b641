// When GCC chooses among x86's three FMA forms, it moves a tile's accumulators between registers
// and spills some. The 231 form accumulates in place.
#pragma once

#include "common/epilogue.h"

namespace onnxopt::cpu {

struct X86Fma {
  template <class Value>
  ONNXOPT_INLINE static Value multiply_add(Value acc, Value a, Value b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "v"(b));
    return acc;
  }

  template <class Value>
  ONNXOPT_INLINE static Value multiply_add_from_memory(Value acc, Value a, const float* b) {
    using FloatArray = const float[sizeof(Value) / sizeof(float)];
    asm("vfmadd231ps %2, %1, %0" : "+v"(acc) : "v"(a), "m"(*reinterpret_cast<FloatArray*>(b)));
    return acc;
  }
};

}  // namespace onnxopt::cpu
