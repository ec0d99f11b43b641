// GEMM tiling: the assignment of tiles to thread blocks, and of accumulators to threads.
#pragma once

#include "cuda/kernels/common/arguments.h"
#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

template <int kValue, int kDivisor>
constexpr int kCeilDiv = (kValue + kDivisor - 1) / kDivisor;

inline constexpr int kWarpSize = 32;
inline constexpr int kMmaKBytes = 32;  // the K of one tensor-core instruction, for any type

// The compile-time sizes of a GEMM. A gated GEMM has two columns per output.
template <class Input, int kInFeatures, int kOutFeatures, int kGemms>
struct Extents {
  static constexpr bool kIsBKMajor = true;
  static constexpr int kFeatures = kInFeatures, kGemmCount = kGemms;
  static constexpr int kColumns = kOutFeatures * kGemmCount;
  static constexpr int kColumnMultiple = kColumns;
  DEVICE static int columns(const GemmArguments&) { return kColumns; }

  static constexpr int kPackedColumns =
      kCeilDiv<kColumns, kWeightColumnAlignment> * kWeightColumnAlignment;
  static constexpr int kBlockK = kBlockKBytes / kSizeOf<Input>;
  static constexpr int kKBlockCount = kCeilDiv<kInFeatures, kBlockK>;
  static constexpr int64_t kInputPitch =
      int64_t{kCeilDiv<kInFeatures, kVectorBytes / kSizeOf<Input>>} * kVectorBytes;
};

// Outside its mainloop, a GEMM of U8 keeps the bits of its int32 accumulators in floats.
template <class Input>
DEVICE float add_accumulators(float a, float b) {
  return kIsSame<Input, U8> ? __uint_as_float(__float_as_uint(a) + __float_as_uint(b)) : a + b;
}

template <int kRows, int kColumns>
DEVICE void copy_bits(float (&destination)[kRows][kColumns],
                      const int32_t (&source)[kRows][kColumns]) {
  UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
    destination[i / kColumns][i % kColumns] = __int_as_float(source[i / kColumns][i % kColumns]);
  }
}

struct DivmodResult {
  int quotient, remainder;
};

DEVICE DivmodResult fast_divmod(uint32_t dividend, const FastDivisor& divisor) {
  const uint32_t quotient = (__umulhi(dividend, divisor.multiplier) + dividend) >> divisor.shift;
  return {int(quotient), int(dividend - quotient * divisor.value)};
}

struct Coord {
  int row;
  int column;
};

// Grouped rasterization: tiles are numbered column by column within groups of kGroupM rows of
// tiles. Concurrent tiles then cover a roughly square region, whose operands stay in L2.
template <int kBlockM, int kBlockN>
class TileScheduler {
 public:
  DEVICE TileScheduler(int rows, int columns)
      : m_tiles_((rows + kBlockM - 1u) / kBlockM), n_tiles_((columns + kBlockN - 1u) / kBlockN) {}

  DEVICE uint32_t count() const { return m_tiles_ * n_tiles_; }

  DEVICE Coord operator[](uint32_t tile) const {
    const uint32_t group_tiles = kGroupM * n_tiles_;
    const uint32_t first_m_tile = tile / group_tiles * kGroupM, index_in_group = tile % group_tiles;
    const uint32_t group_m = min(kGroupM, m_tiles_ - first_m_tile);
    return {int(first_m_tile + index_in_group % group_m) * kBlockM,
            int(index_in_group / group_m) * kBlockN};
  }

 private:
  static constexpr uint32_t kGroupM = kBlockM < 128 ? 16 : 2048 / kBlockM;

  uint32_t m_tiles_;
  uint32_t n_tiles_;
};

// A layout describes the values that one thread holds: kRows by kVectorCount vectors of kVectorSize
// adjacent columns, at fixed offsets from the thread's first coordinate.

// The accumulator layout of mma.sync and wgmma. A thread has two columns in two rows of each 16x8
// fragment. Weight packing permutes the columns so that the pairs of kVectorSize / 2 fragments are
// adjacent in the output, which allows vector stores without staging in shared memory.
template <int kMTiles, int kMTileStride, int kColumns, int kVectorLength>
struct FragmentLayout {
  static constexpr int kVectorSize = kVectorLength;
  static constexpr int kRows = 2 * kMTiles;
  static constexpr int kVectorCount = kColumns / (4 * kVectorSize);
  static_assert(kColumns % kWeightColumnAlignment == 0,
                "kColumns must be a multiple of kWeightColumnAlignment");

  using Accumulators = float[kMTiles][kColumns / 2];

  DEVICE static Coord get_first_coord(Coord warp_origin) {
    const int lane = threadIdx.x % kWarpSize;
    return {warp_origin.row + lane / 4, warp_origin.column + lane % 4 * kVectorSize};
  }
  DEVICE static void shuffle(Accumulators&) {}  // every lane must call this before `read`
  DEVICE static int row_offset(int row) { return row / 2 * kMTileStride + row % 2 * 8; }
  DEVICE static int column_offset(int vector) { return vector * 4 * kVectorSize; }

  DEVICE static void read(const Accumulators& accumulators, int row, int vector,
                          float (&values)[kVectorSize]) {
    UNROLL for (int i = 0; i < kVectorSize; ++i) {
      const int fragment = (vector * kVectorSize + i) / 2;
      values[i] = accumulators[row / 2][fragment * 4 + row % 2 * 2 + i % 2];
    }
  }
};

// The same accumulators for unpermuted columns. Storing pairs would fill only half of each 32-byte
// sector, so adjacent lanes exchange values until each holds one of every two fragments.
template <int kMTiles, int kMTileStride, int kColumns, int kVectorLength>
struct ShuffledFragmentLayout : FragmentLayout<kMTiles, kMTileStride, kColumns, kVectorLength> {
  static_assert(kVectorLength == 4, "the shuffle produces vectors of 4 columns");

  DEVICE static Coord get_first_coord(Coord warp_origin) {
    const int lane = threadIdx.x % kWarpSize;
    return {warp_origin.row + lane / 4, warp_origin.column + lane % 2 * 8 + lane / 2 % 2 * 4};
  }

  DEVICE static void shuffle(typename ShuffledFragmentLayout::Accumulators& accumulators) {
    const bool is_odd_lane = threadIdx.x % 2;
    UNROLL for (auto& m_tile : accumulators) {
      UNROLL for (int i = 0; i < kColumns / 4; ++i) {
        float &low = m_tile[i / 4 * 8 + i % 4], &high = m_tile[i / 4 * 8 + i % 4 + 4];
        const float received = __shfl_xor_sync(~0u, is_odd_lane ? low : high, 1);
        low = is_odd_lane ? received : low;
        high = is_odd_lane ? high : received;
      }
    }
  }
};

// One vector in each of kRowCount adjacent rows.
template <int kRowCount, int kVectorLength>
struct ColumnLayout {
  static constexpr int kVectorSize = kVectorLength, kRows = kRowCount, kVectorCount = 1;
  DEVICE static int row_offset(int row) { return row; }
  DEVICE static int column_offset(int) { return 0; }
};

// Adjacent threads hold adjacent vectors of a row. Rows are interleaved across kBlocks blocks.
template <int kBlockM, int kBlockN, int kThreads, int kBlocks, int kVectorLength>
struct RowLayout {
  static constexpr int kVectorSize = kVectorLength;
  static constexpr int kRowThreads = kBlockN / kVectorSize;
  static constexpr int kRowStride = kThreads / kRowThreads * kBlocks;
  static constexpr int kRows = kCeilDiv<kBlockM, kRowStride>;
  static constexpr int kVectorCount = 1;
  static_assert(kThreads % kRowThreads == 0, "kThreads must cover a whole number of rows");

  DEVICE static Coord get_first_coord(int block) {
    return {int(threadIdx.x / kRowThreads) * kBlocks + block,
            int(threadIdx.x % kRowThreads) * kVectorSize};
  }
  DEVICE static int row_offset(int row) { return row * kRowStride; }
  DEVICE static int column_offset(int) { return 0; }
};

}  // namespace onnxopt::cuda
