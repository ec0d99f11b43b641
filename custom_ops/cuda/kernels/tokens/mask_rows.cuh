// Copies the unmasked rows, and writes zeros to the others. A thread does one access.
#pragma once

#include "cuda/kernels/tokens/copy.cuh"

namespace onnxopt::cuda {

template <class MaskValue>
DEVICE void mask_rows(const MaskRowsArguments& arguments) {
  const uint32_t sequence = blockIdx.x / arguments.blocks_per_sequence;
  const int64_t index =
      int64_t{blockIdx.x % arguments.blocks_per_sequence} * blockDim.x + threadIdx.x;
  const int64_t position = index / arguments.row_size;
  ptx::pdl_wait_and_trigger();
  if (position >= arguments.length) return;
  const auto* mask = static_cast<const MaskValue*>(arguments.mask);
  bool is_copied = mask[arguments.mask_strides.get_row(sequence, position)] != 0;
  int64_t input_row = arguments.input_strides.get_row(sequence, position);
  if (arguments.row_map.offsets) {
    const PackedSequence rows = arguments.row_map.load_sequence(sequence);
    is_copied &= position >= rows.start && position < rows.start + rows.length;
    input_row = rows.offset + position - rows.start;
  }
  const int64_t source = (input_row - position) * arguments.row_size + index;
  const int64_t destination = sequence * arguments.length * arguments.row_size + index;
  copy_access(arguments.access_bytes, arguments.input, source, arguments.output, destination,
              is_copied);
}

}  // namespace onnxopt::cuda
