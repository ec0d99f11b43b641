// Copies a tile's part of an array that has an element for each packed column of the weight.
#pragma once

#include "cuda/kernels/common/tile_copy.cuh"

namespace onnxopt::cuda {

// The array's layout is [row][column], and it starts at `offset` in the packed weight.
template <class Problem, class Config, int kElementBytes>
struct ColumnArray {
  int64_t offset;
  int row_count;

  // Copies kRows rows to kTileOffset, and zero-fills the rest of the tile. It is the tile's array
  // number kIndex, and each earlier one may end in a partly used slot.
  template <int kIndex, int kTileOffset, int kRows>
  DEVICE void copy(auto& destination, const void* weight, int first_row, int first_column) const {
    if constexpr (kElementBytes > 0) {
      constexpr int kColumns = Problem::kPackedColumns;
      constexpr uint32_t kRowVectors = Config::kBlockN * kElementBytes / kVectorBytes;
      const char* const array = static_cast<const char*>(weight) + offset;
      UNROLL for (uint32_t first = 0; first < kRows * kRowVectors; first += Config::kThreads) {
        const uint32_t index = first + threadIdx.x;
        if (first + Config::kThreads > kRows * kRowVectors && index >= kRows * kRowVectors) break;
        const int row = first_row + index / kRowVectors,
                  column = first_column + index % kRowVectors * (kVectorBytes / kElementBytes);
        destination.copy(
            kIndex + (kTileOffset / kVectorBytes + first) / Config::kThreads,
            kTileOffset + index * kVectorBytes,
            {array + (int64_t{row} * kColumns + column) * kElementBytes,
             row < row_count && (kColumns % Config::kBlockN == 0 || column < kColumns)});
      }
    }
  }
};

}  // namespace onnxopt::cuda
