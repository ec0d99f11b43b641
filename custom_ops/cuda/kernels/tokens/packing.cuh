// The kernels of RowMap and PackRows. schema/packing.py defines both.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/tokens/copy.cuh"

namespace onnxopt::cuda {

// Called by a whole warp, and all lanes get the result.
template <class MaskValue>
DEVICE MaskSummary summarize_mask(const MaskValue* mask, int length) {
  MaskSummary summary;
#pragma unroll 8
  for (int position = threadIdx.x % kWarpSize; position < length; position += kWarpSize) {
    summary.add(position, mask[position]);
  }
  UNROLL for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
    const auto exchange = [=](int value) { return __shfl_xor_sync(~0u, value, lane_mask); };
    summary.merge(
        {exchange(summary.begin), exchange(summary.end), exchange(summary.is_binary) != 0});
  }
  return summary;
}

// One block, so that the prefix sum needs no second kernel. Each warp takes a sequence at a time.
template <class MaskValue, int kWarps>
DEVICE void compute_row_map(const RowMapArguments& arguments) {
  __shared__ int row_counts[kWarps];
  const int warp = threadIdx.x / kWarpSize, length = arguments.length;
  const bool is_first_lane = threadIdx.x % kWarpSize == 0;
  ptx::pdl_wait_and_trigger();
  int total_rows = 0;
  NO_UNROLL for (int first = 0; first < arguments.batch; first += kWarps) {
    const int sequence = first + warp;
    KeptRows rows = {};
    if (sequence < arguments.batch) {
      const auto* mask = static_cast<const MaskValue*>(arguments.mask) + sequence * length;
      const int64_t* index = arguments.index ? arguments.index + sequence : nullptr;
      rows = summarize_mask(mask, length).select_rows(length, arguments.head_rows, index);
    }
    if (is_first_lane) row_counts[warp] = rows.end - rows.begin;
    __syncthreads();
    int offset = 0;
    UNROLL for (int other = 0; other < kWarps; ++other) {
      if (other == warp) offset = total_rows;
      total_rows += row_counts[other];
    }
    if (is_first_lane && sequence < arguments.batch) {
      arguments.offsets[sequence] = offset;
      arguments.starts[sequence] = rows.begin;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) arguments.offsets[arguments.batch] = total_rows;
}

// A sequence's kept rows are contiguous on both sides. A thread does one access.
DEVICE void pack_rows(const PackRowsArguments& arguments) {
  const uint32_t sequence = blockIdx.x / arguments.blocks_per_sequence;
  const int64_t index =
      int64_t{blockIdx.x % arguments.blocks_per_sequence} * blockDim.x + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  const PackedSequence rows = arguments.row_map.load_sequence(sequence);
  if (index >= rows.length * arguments.row_size) return;
  const int64_t source = (sequence * arguments.length + rows.start) * arguments.row_size + index;
  const int64_t destination = rows.offset * arguments.row_size + index;
  copy_access(arguments.access_bytes, arguments.input, source, arguments.output, destination);
}

}  // namespace onnxopt::cuda
