// The layout in which every GEMM kernel reads a weight: [K block][column][kBlockKBytes].
//
// A tile of any width is then contiguous within each K block. K and the columns are zero-padded,
// and the columns are permuted for FragmentLayout (kernels/common/tiles.cuh).
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#include "cuda/launcher/staging.h"

namespace onnxopt::cuda {

struct WeightShape {
  int64_t k, columns;
  int element_bytes;

  int64_t packed_columns() const {
    return ceil_div(columns, kWeightColumnAlignment) * kWeightColumnAlignment;
  }
};

inline constexpr int64_t kZeroWeight = -1;

// `vector_size` is the number of adjacent GEMM columns per thread: 2, 4 or 8.
// `get_indexer(column)(k)` is the index of that element in `stored`, or kZeroWeight.
template <class GetIndexer>
std::vector<std::byte> pack_weight(const WeightShape& shape, int vector_size, const void* stored,
                                   GetIndexer get_indexer) {
  const int element_bytes = shape.element_bytes;
  const int64_t block_k = kBlockKBytes / element_bytes;
  const int64_t columns = shape.packed_columns();
  std::vector<std::byte> packed(ceil_div(shape.k, block_k) * columns * kBlockKBytes);
  const auto copy = [&]<class Element>(Element) {
    std::byte* destination = packed.data();
    for (int64_t k = 0; k < shape.k; k += block_k) {
      const int64_t count = std::min(block_k, shape.k - k);
      for (int64_t position = 0; position < columns; ++position, destination += kBlockKBytes) {
        const int64_t column = get_column_at(position, vector_size);
        if (column >= shape.columns) continue;
        const auto get_index = get_indexer(column);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t index = get_index(k + i);
          if (index == kZeroWeight) continue;
          std::memcpy(destination + i * sizeof(Element),
                      static_cast<const Element*>(stored) + index, sizeof(Element));
        }
      }
    }
  };
  element_bytes == 4 ? copy(uint32_t{}) : element_bytes == 2 ? copy(uint16_t{}) : copy(uint8_t{});
  return packed;
}

}  // namespace onnxopt::cuda
