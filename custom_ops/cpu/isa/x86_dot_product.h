// The integer dot products of AVX2 and AVX-512. See microkernels/dot_product.h.
#pragma once

#include "common/epilogue.h"

namespace onnxopt::cpu {

struct X86DotProduct {
  template <bool kIsInt8, class Words>
  ONNXOPT_INLINE static Words multiply(Words input, Words weights) {
    Words products;
    if constexpr (kIsInt8) {
      asm volatile("vpmaddubsw %1, %2, %0" : "=v"(products) : "v"(input), "v"(weights));
    } else {
      asm volatile("vpmaddwd %1, %2, %0" : "=v"(products) : "v"(input), "v"(weights));
    }
    return products;
  }

  // For int8, each 16-bit half of a word accumulates separately and wraps around, which avoids
  // widening to 32 bits at every step.
  template <bool kIsInt8, class Words>
  ONNXOPT_INLINE static Words add(Words acc, Words products) {
    if constexpr (kIsInt8) {
      asm volatile("vpaddw %1, %0, %0" : "+v"(acc) : "v"(products));
    } else {
      asm volatile("vpaddd %1, %0, %0" : "+v"(acc) : "v"(products));
    }
    return acc;
  }

  template <class Words>
  ONNXOPT_INLINE static Words add_int16_pairs(Words acc) {
    static constexpr Words kOnes = Words{} + 0x10001;
    asm("vpmaddwd %1, %0, %0" : "+v"(acc) : "m"(kOnes));
    return acc;
  }

  // Of a 256-bit vector.
  ONNXOPT_INLINE static unsigned get_byte_signs(auto vector) {
    unsigned signs;
    asm("vpmovmskb %1, %0" : "=r"(signs) : "x"(vector));
    return signs;
  }
};

// AVX-VNNI and AVX-512 VNNI differ in their encoding.
struct X86VnniDotProduct {
  template <bool kIsInt8, class Words>
  ONNXOPT_INLINE static Words accumulate_dot(Words acc, Words input, Words weights) {
    if constexpr (sizeof(Words) == 32 && kIsInt8) {
      asm volatile("%{vex%} vpdpbusd %1, %2, %0" : "+x"(acc) : "x"(input), "x"(weights));
    } else if constexpr (sizeof(Words) == 32) {
      asm volatile("%{vex%} vpdpwssd %1, %2, %0" : "+x"(acc) : "x"(input), "x"(weights));
    } else if constexpr (kIsInt8) {
      asm volatile("vpdpbusd %1, %2, %0" : "+v"(acc) : "v"(input), "v"(weights));
    } else {
      asm volatile("vpdpwssd %1, %2, %0" : "+v"(acc) : "v"(input), "v"(weights));
    }
    return acc;
  }
};

struct X86DotProductTraits {
  using DotProduct = X86DotProduct;
  using VnniDotProduct = X86VnniDotProduct;
};

}  // namespace onnxopt::cpu
