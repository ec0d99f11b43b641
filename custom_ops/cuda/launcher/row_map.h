// Converts a node's RowMap, which is absent unless the node runs packed, to kernel arguments.
#pragma once

#include <optional>

#include "cuda/kernels/common/arguments.h"
#include "library/row_map.h"

namespace onnxopt::cuda {

inline RowMapPointers get_pointers(const std::optional<RowMap>& map) {
  return map ? RowMapPointers{map->offsets, map->starts} : RowMapPointers{};
}

inline RowLimit make_row_limit(const std::optional<RowMap>& map, int64_t first_row = 0) {
  return map ? RowLimit{map->row_count(), int32_t(first_row)} : RowLimit{};
}

}  // namespace onnxopt::cuda
