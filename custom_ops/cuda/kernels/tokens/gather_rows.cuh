// Copies rows by index, and writes zeros for an index that is out of range. A thread does one
// access.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/tokens/copy.cuh"
#include "cuda/kernels/tokens/gather_rows_arguments.h"

namespace onnxopt::cuda {

DEVICE void gather_rows(const GatherRowsArguments& arguments) {
  const auto [item, block] = fast_divmod(blockIdx.x, arguments.blocks_per_item);
  const auto [row, column] = fast_divmod(block * blockDim.x + threadIdx.x, arguments.row_size);
  ptx::pdl_wait_and_trigger();
  if (row >= arguments.index_count) return;
  const int32_t source_row = resolve_index(arguments.indices[row], arguments.row_count);
  const auto get_index = [&, item = item, column = column](int64_t row_count, int32_t item_row) {
    return (item * row_count + item_row) * arguments.row_size.value + column;
  };
  copy_access(arguments.access_bytes, arguments.input, get_index(arguments.row_count, source_row),
              arguments.output, get_index(arguments.index_count, row), source_row >= 0);
}

}  // namespace onnxopt::cuda
