// Broadcasts, pads or realigns a tensor that the other kernels cannot read in place.
#pragma once

#include "cuda/kernels/common/arguments.h"
#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

DEVICE int64_t map_index(const IndexMap& map, int64_t index) {
  if (map.rank == 0) return index;
  int64_t offset = 0;
  NO_UNROLL for (int axis = map.rank - 1; axis > 0; --axis) {
    offset += index % map.sizes[axis] * map.strides[axis];
    index /= map.sizes[axis];
  }
  return offset + index * map.strides[0];
}

template <class Access>
DEVICE void copy_or_zero(const GatherArguments& arguments, int64_t destination_index,
                         int64_t source_index, bool is_valid) {
  static_cast<Access*>(arguments.destination)[destination_index] =
      is_valid ? static_cast<const Access*>(arguments.source)[source_index] : Access{};
}

DEVICE void gather(const GatherArguments& arguments) {
  const int64_t thread_count = int64_t{gridDim.x} * blockDim.x;
  ptx::pdl_wait_and_trigger();
  for (int64_t destination_index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       destination_index < arguments.access_count; destination_index += thread_count) {
    const int64_t column = destination_index % arguments.pitch;
    const int64_t source_index = map_index(arguments.rows, destination_index / arguments.pitch) +
                                 column * arguments.column_stride;
    const bool is_valid = column < arguments.columns;
    if (arguments.access_bytes == 2) {
      copy_or_zero<uint16_t>(arguments, destination_index, source_index, is_valid);
    }
    if (arguments.access_bytes == 4) {
      copy_or_zero<uint32_t>(arguments, destination_index, source_index, is_valid);
    }
    if (arguments.access_bytes == kVectorBytes) {
      copy_or_zero<uint4>(arguments, destination_index, source_index, is_valid);
    }
  }
}

}  // namespace onnxopt::cuda
