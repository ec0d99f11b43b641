// The device copy of a block-quantized weight, which the launcher writes and both GEMMs read.
//
// It has three arrays: values as [chunk][packed column][kVectorBytes], then scales, and then any
// zero points, both as [block][packed column]. A chunk holds consecutive features of one column.
#pragma once

#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda {

// The few-row kernel reads this many chunks of a column at once, so K is padded to them.
inline constexpr int kChunksPerStep = 4;

struct PackedBlockLayout {
  int64_t features, packed_columns, block_size;
  int bits, operand_bytes, scale_bytes, zero_point_bytes;

  HOST_AND_DEVICE constexpr int chunk_features() const { return kVectorBytes * 8 / bits; }
  HOST_AND_DEVICE constexpr int64_t chunk_count() const {
    return (features - 1) / (kChunksPerStep * chunk_features()) * kChunksPerStep + kChunksPerStep;
  }
  HOST_AND_DEVICE constexpr int64_t block_count() const {
    return (chunk_count() * chunk_features() - 1) / block_size + 1;
  }
  HOST_AND_DEVICE constexpr int64_t scales_offset() const {
    return chunk_count() * packed_columns * kVectorBytes;
  }
  HOST_AND_DEVICE constexpr int64_t zero_points_offset() const {
    return scales_offset() + block_count() * packed_columns * scale_bytes;
  }
  HOST_AND_DEVICE constexpr int64_t total_bytes() const {
    return zero_points_offset() + block_count() * packed_columns * zero_point_bytes;
  }

  // A chunk dequantizes to this many vectors of the operand type.
  HOST_AND_DEVICE constexpr int vectors_per_chunk() const { return operand_bytes * 8 / bits; }

  // The first bit of a chunk's element `index`. Word w of a chunk holds word w of each of its
  // vectors, which is what an MMA expects of lane w. A 16-bit pair is split over the word's halves.
  HOST_AND_DEVICE constexpr int get_bit_offset(int index) const {
    const int vector = index * operand_bytes / kVectorBytes,
              byte_in_vector = index * operand_bytes % kVectorBytes;
    return byte_in_vector * 8 + vector * bits;
  }
};

}  // namespace onnxopt::cuda
