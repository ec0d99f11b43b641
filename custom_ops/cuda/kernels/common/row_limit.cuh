// Limits a row-wise kernel to the rows that a packed tensor holds.
#pragma once

#include "cuda/kernels/common/arguments.h"
#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

// Returns how many of a launch's `rows` to compute. May be called before the PDL wait.
template <class Count>
DEVICE Count limit_rows(Count rows, const RowLimit& limit) {
  if (!limit.row_count) return rows;
  return min(rows, Count(max(*limit.row_count - limit.first_row, 0)));
}

}  // namespace onnxopt::cuda
