// Building blocks of an mma.sync mainloop: swizzled shared memory tiles, and a warp-level MMA.
#pragma once

#include "cuda/kernels/common/tile_copy.cuh"
#include "cuda/kernels/common/tiles.cuh"

namespace onnxopt::cuda {

// The byte offset of a 16-byte chunk in a tile of kRowBytes-byte rows. The XOR spreads the same
// chunk of eight consecutive rows, which ldmatrix reads together, over all banks.
template <int kRowBytes>
DEVICE uint32_t swizzle(uint32_t row, uint32_t chunk) {
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0,
                "kRowBytes must be 64 or a multiple of 128");
  return row * kRowBytes + (chunk ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * kVectorBytes;
}

// With kSwizzleChunks = 2, the swizzle instead spreads pairs of chunks from four rows.
template <int kRows, int kRowBytes, int kThreads, int kSwizzleChunks = 1>
struct SmemTile {
  static constexpr int kRowChunks = kRowBytes / kVectorBytes;
  static constexpr int kRowsPerCopy = kThreads / kRowChunks;
  static_assert(kThreads % kRowChunks == 0 && kRows % kRowsPerCopy == 0,
                "kThreads must divide the tile into whole rows per copy");

  DEVICE static uint32_t get_offset(uint32_t row, uint32_t chunk) {
    if constexpr (kSwizzleChunks == 1) return swizzle<kRowBytes>(row, chunk);
    return row * kRowBytes + (chunk ^ row * kSwizzleChunks % 8) * kVectorBytes;
  }

  // Each thread copies one chunk of several rows. `get_source(offset)` returns the chunk `offset`
  // rows below the thread's first. `destination` is a class of tile_copy.cuh.
  DEVICE static int get_copy_row() { return threadIdx.x / kRowChunks; }
  DEVICE static int get_copy_chunk() { return threadIdx.x % kRowChunks; }

  template <class GetSource>
  DEVICE static void copy(auto& destination, GetSource get_source) {
    UNROLL for (int offset = 0; offset < kRows; offset += kRowsPerCopy) {
      const ChunkSource source = get_source(offset);
      const uint32_t tile_offset =
          get_offset(get_copy_row() + offset % 8, get_copy_chunk()) + offset / 8 * 8 * kRowBytes;
      destination.copy(offset / kRowsPerCopy, tile_offset, source);
    }
  }

  // Loads the A fragments of one K step, 16 rows each, starting at `row`.
  template <int kCount>
  DEVICE static void load_a_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int row,
                                      int k_step) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    load_fragments(fragments, tile + get_offset(row + lane % 16, 2 * k_step + lane / 16));
  }

  // Loads the B fragments from a K-major tile.
  template <int kCount>
  DEVICE static void load_b_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int column,
                                      int k_step) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    load_fragments(fragments,
                   tile + get_offset(column + lane / 16 * 8 + lane % 8, 2 * k_step + lane / 8 % 2));
  }

 private:
  template <int kCount>
  DEVICE static void load_fragments(uint32_t (&fragments)[kCount][4], uint32_t address) {
    UNROLL for (int i = 0; i < kCount; ++i)
        ptx::ldmatrix_x4(fragments[i], address + i * 16 * kRowBytes);
  }
};

// A warp's accumulators, and the mma.sync instructions of one K step.
template <class Input, int kWarpM, int kWarpN, bool kNeedsFloat32Accuracy>
class WarpMma {
  static constexpr bool kIs3xTf32 = kNeedsFloat32Accuracy && kHasMma<Input>;
  static constexpr int32_t kInitialSum = kIsSame<Input, S8> ? 0x3fc00000 : 0;

 public:
  struct Operands {
    uint32_t a[kWarpM / 16][4];
    uint32_t b[kCeilDiv<kWarpN, 16>][4];  // two fragments each
  };

  // Of one block of S8 operands, for the thread's rows and pairs of columns.
  struct BlockScales {
    float rows[kWarpM / 8], columns[kWarpN / 8][2];
  };

  float accumulators[kWarpM / 16][kWarpN / 2] = {};

  DEVICE WarpMma() {
    UNROLL for (auto& m_tile : sums_) { UNROLL for (int32_t& sum : m_tile) sum = kInitialSum; }
  }

  DEVICE void accumulate(Operands operands) {
    if constexpr (kIs3xTf32) {
      accumulate_3xtf32(operands);
    } else if constexpr (kIsSame<Input, U8> || kIsSame<Input, S8>) {
      for_each_fragment([&](int i, int j) { mma(&sums_[i][4 * j], operands, operands, i, j); });
    } else if constexpr (kIsSame<Input, E4M3>) {
      for_each_fragment(
          [&](int i, int j) { mma(&unpromoted_[i][4 * j], operands, operands, i, j); });
    } else {
      if constexpr (kIsSame<Input, F32>) operands = convert_operands(operands, ptx::cvt_rna_tf32);
      accumulate_rounded(operands);
    }
  }

  // For operands that need no rounding, splitting or promotion.
  DEVICE void accumulate_rounded(const Operands& operands) {
    if constexpr (kHasMma<Input>) {
      for_each_fragment(
          [&](int i, int j) { mma(&accumulators[i][4 * j], operands, operands, i, j); });
    } else {
      accumulate_with_fma(operands);
    }
  }

  // With e4m3, tensor cores accumulate with only 13 mantissa bits. Call this every few steps and
  // after the last, to promote the partial results to float32.
  DEVICE void promote() {
    if constexpr (kIsSame<Input, E4M3>) {
      for_each_fragment([&](int i, int j) {
        UNROLL for (int index = 4 * j; index < 4 * j + 4; ++index) {
          accumulators[i][index] += unpromoted_[i][index];
          unpromoted_[i][index] = 0;
        }
      });
    }
  }

  // For S8, after each block's steps. A sum that starts from the bits of 1.5 is the float
  // 1.5 + sum / 2^23, so one exact FMA converts it and applies the row's scale.
  DEVICE void promote(const BlockScales& scales) {
    for_each_fragment([&](int i, int j) {
      UNROLL for (int index = 0; index < 4; ++index) {
        const float row_scale = scales.rows[2 * i + index / 2];
        int32_t& sum = sums_[i][4 * j + index];
        float& accumulator = accumulators[i][4 * j + index];
        accumulator = fmaf(fmaf(__int_as_float(sum), row_scale, -1.5f * row_scale),
                           scales.columns[j][index % 2], accumulator);
        sum = kInitialSum;
      }
    });
  }

  DEVICE void finalize() {
    if constexpr (kIsSame<Input, U8>) copy_bits(accumulators, sums_);
    if constexpr (kIsSame<Input, S8>) {
      UNROLL for (auto& m_tile : accumulators) {
        UNROLL for (float& accumulator : m_tile) accumulator *= 0x1p23f;
      }
    }
    if constexpr (kIs3xTf32) {
      for_each_fragment([&](int i, int j) {
        // An infinite operand's small part is NaN, which must not reach the result.
        UNROLL for (int index = 4 * j; index < 4 * j + 4; ++index) {
          if (isfinite(accumulators[i][index])) accumulators[i][index] += corrections_[i][index];
        }
      });
    }
  }

 private:
  // The same product in float32 FMAs, for a type that the tensor cores lack. The four lanes of a
  // quad hold the K of one row of A or column of B, so shuffles fetch each thread's rows and
  // columns. A 64x32 tile takes as many cycles for its shuffles as for its FMAs, and the two
  // overlap.
  DEVICE void accumulate_with_fma(const Operands& operands) {
    constexpr int kWordElements = 4 / kSizeOf<Input>;
    constexpr auto get_element = [](uint32_t word, int index) {
      return __uint_as_float(kWordElements == 1 ? word : index ? word & 0xffff0000 : word << 16);
    };
    // Unrolled, a large tile's mainloop would not fit in the instruction cache.
    constexpr int kUnrollCount = kWarpM * kWarpN <= 256 ? 4 : 1;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll kUnrollCount
    for (int word = 0; word < 4; ++word) {
      UNROLL for (int half = 0; half < 2; ++half) {
        uint32_t rows[kWarpM / 16][2];
        UNROLL for (int i = 0; i < kWarpM / 8; ++i) {
          rows[i / 2][i % 2] = __shfl_sync(~0u, operands.a[i / 2][2 * half + i % 2], word, 4);
        }
        UNROLL for (int j = 0; j < kWarpN / 4; ++j) {
          const uint32_t column = __shfl_sync(~0u, operands.b[j / 4][j / 2 % 2 * 2 + half],
                                              lane % 4 * 8 + j % 2 * 4 + word);
          UNROLL for (int i = 0; i < kWarpM / 8; ++i) {
            float& accumulator = accumulators[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
            UNROLL for (int index = 0; index < kWordElements; ++index) {
              accumulator = fmaf(get_element(rows[i / 2][i % 2], index), get_element(column, index),
                                 accumulator);
            }
          }
        }
      }
    }
  }

  // 3xTF32: three MMAs on the operands' big and small parts give float32 accuracy. Tensor cores
  // round their accumulators towards zero, so the big term is accumulated outside them.
  DEVICE void accumulate_3xtf32(const Operands& operands) {
    constexpr auto truncate_to_tf32 = [](float x) { return __float_as_uint(x) & 0xffffe000; };
    const Operands big = convert_operands(operands, truncate_to_tf32);
    const Operands small = convert_operands(operands, [=](float x) {
      return __float_as_uint(x - __uint_as_float(truncate_to_tf32(x)));
    });
    for_each_fragment([&](int i, int j) { mma(&corrections_[i][4 * j], small, big, i, j); });
    for_each_fragment([&](int i, int j) {
      float big_term[4] = {};
      mma(big_term, big, big, i, j);
      mma(&corrections_[i][4 * j], big, small, i, j);
      UNROLL for (int index = 0; index < 4; ++index) accumulators[i][4 * j + index] +=
          big_term[index];
    });
  }

  DEVICE static void mma(auto* destination, const Operands& a_source, const Operands& b_source,
                         int i, int j) {
    ptx::mma<Input>(destination, a_source.a[i], &b_source.b[j / 2][j % 2 * 2]);
  }

  template <class Function>
  DEVICE static void for_each_fragment(Function function) {
    UNROLL for (int i = 0; i < kWarpM / 16; ++i) {
      UNROLL for (int j = 0; j < kWarpN / 8; ++j) function(i, j);
    }
  }

  template <class Convert>
  DEVICE static Operands convert_operands(Operands operands, Convert convert) {
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (auto& words : operands.a) words[i] = convert(__uint_as_float(words[i]));
      UNROLL for (auto& words : operands.b) words[i] = convert(__uint_as_float(words[i]));
    }
    return operands;
  }

  float corrections_[kWarpM / 16][kWarpN / 2] = {};
  float unpromoted_[kWarpM / 16][kWarpN / 2] = {};
  int32_t sums_[kWarpM / 16][kWarpN / 2];
};

}  // namespace onnxopt::cuda
