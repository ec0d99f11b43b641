// Vectorized loads and stores of any element type, with conversion to and from float.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t words[kCount];
};

DEVICE float get_minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float get_nan() { return __uint_as_float(0x7fffffff); }

// To nearest even, for magnitudes below 2^22. It avoids the slow conversion unit.
DEVICE int32_t round_to_integer(float value) {
  return __float_as_int(__fadd_rn(value, 0x1.8p23f)) - 0x4b400000;
}

// The low bytes of four words.
DEVICE uint32_t pack_bytes(const uint32_t* words) {
  return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40),
                     0x5410);
}

// A negative `index` counts from the end. The result is negative if it is out of range.
DEVICE int64_t resolve_index(int64_t index, int64_t size) {
  return index < 0 ? index + size : index < size ? index : -1;
}

template <class Type>
DEVICE float load_value(const void* data, int64_t index) {
  return ptx::cvt_to_f32<Type>(static_cast<const typename Type::Bits*>(data)[index]);
}

// Adjacent elements of a row, in their stored type. With kIsVectorized they are aligned, and either
// all or none are in bounds. Otherwise they are accessed one by one, `stride` elements apart.
template <class Type, int kLength, bool kIsVectorized>
class Vector {
 public:
  using Bits = typename Type::Bits;
  static constexpr int kElementsPerWord = kIsVectorized ? 4 / sizeof(Bits) : 1;
  static constexpr int kWords = kLength / kElementsPerWord;

  // Elements from `valid_count` on are zero-filled.
  DEVICE void load(const Bits* source, int valid_count, int64_t stride = 1) {
    UNROLL for (int i = 0; i < kWords; i += kAccessWords) {
      Access access = {};
      if (valid_count > (kIsVectorized ? 0 : i)) {
        if constexpr (kIsVectorized) {
          access = reinterpret_cast<const Access*>(source)[i / kAccessWords];
        } else {
          access.words[0] = source[i * stride];
        }
      }
      UNROLL for (int j = 0; j < kAccessWords; ++j) words_[i + j] = access.words[j];
    }
  }

  DEVICE float operator[](int i) const {
    return ptx::cvt_to_f32<Type>(words_[i / kElementsPerWord] >> i % kElementsPerWord * 16);
  }

  // kIsStridedGlobal: `destination` is in global memory, in a row with a run-time stride.
  template <bool kIsStridedGlobal = false>
  DEVICE static void store(Bits* destination, const float (&values)[kLength], int valid_count,
                           int64_t stride = 1) {
    Words<kWords> access;
    auto& words = access.words;
    UNROLL for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsSame<Type, F32>) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = ptx::cvt_to_16x2<Type>(values[i * kElementsPerWord],
                                          values[(i + 1) * kElementsPerWord - 1]);
      }
      // Keeps the arithmetic out of the branch below, so that it overlaps with other vectors'.
      ptx::fence_operand(words[i]);
    }
    if constexpr (kIsVectorized) {
      if constexpr (kIsStridedGlobal) {
        if (valid_count > 0) ptx::st_global(destination, words);
      } else {
        if (valid_count > 0) *reinterpret_cast<Words<kWords>*>(destination) = access;
      }
    } else {
      UNROLL for (int i = 0; i < kLength; ++i) {
        if (valid_count > i) destination[i * stride] = words[i];
      }
    }
  }

 private:
  static constexpr int kAccessWords = !kIsVectorized ? 1 : kWords < 4 ? kWords : 4;
  using Access = Words<kAccessWords>;

  uint32_t words_[kWords];
};

}  // namespace onnxopt::cuda
