// Copies the rows of several matrices. A block works on one of them, and a thread does one access.
#pragma once

#include "cuda/kernels/common/ptx.cuh"
#include "cuda/kernels/tokens/arguments.h"

namespace onnxopt::cuda {

// Indices count accesses of `access_bytes`: 2 or kVectorBytes. Without `is_copied` it stores zero.
DEVICE void copy_access(int access_bytes, const void* source, int64_t source_index,
                        void* destination, int64_t destination_index, bool is_copied = true) {
  const auto copy = [&](auto zero) {
    using Access = decltype(zero);
    static_cast<Access*>(destination)[destination_index] =
        is_copied ? static_cast<const Access*>(source)[source_index] : zero;
  };
  access_bytes == kVectorBytes ? copy(uint4{}) : copy(uint16_t{});
}

DEVICE void copy_rows(const CopyArguments& arguments) {
  int part_index = 0;
  UNROLL for (int i = 1; i < kMaxCopyParts; ++i) {
    if (i < arguments.part_count && blockIdx.x >= arguments.parts[i].first_block) part_index = i;
  }
  const CopyPart& part = arguments.parts[part_index];
  const int64_t index = (blockIdx.x - part.first_block) * blockDim.x + threadIdx.x;
  const int64_t row = index / part.row_size, column = index - row * part.row_size;
  ptx::pdl_wait_and_trigger();
  if (index >= part.access_count) return;
  copy_access(part.access_bytes, part.source, row * part.source_pitch + column, part.destination,
              row * part.destination_pitch + column);
}

}  // namespace onnxopt::cuda
