// The few-row GEMM's weight loaders. Each points at a chunk, which is 16 bytes of a packed column,
// and loads chunks at constant offsets from it straight into registers.
//
// Such an offset must have no bit in common with the first chunk's index. The two then map to byte
// offsets that add, so all loads share the address registers.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/gemm/block_format.cuh"

namespace onnxopt::cuda {

template <class Problem>
class FloatWeights {
 public:
  static constexpr int kVectorsPerChunk = 1;

  struct Chunk {
    uint32_t words[4];

    DEVICE uint32_t get_word(int, int word) const { return words[word]; }
  };

  DEVICE FloatWeights(const void* weight, uint32_t chunk, int column)
      : values_(static_cast<const char*>(weight) + get_offset(chunk, column)) {
    ptx::fence_operand(values_);
  }

  DEVICE void load(Chunk& destination, uint32_t chunk, int column) const {
    ptx::ld_streaming(destination.words, values_ + get_offset(chunk, column));
  }

 private:
  DEVICE static int64_t get_offset(uint32_t chunk, int column) {
    constexpr uint32_t kChunksPerKBlock = kBlockKBytes / kVectorBytes;
    const int64_t line = int64_t{chunk / kChunksPerKBlock} * Problem::kPackedColumns + column;
    return line * kBlockKBytes + chunk % kChunksPerKBlock * kVectorBytes;
  }

  const char* values_;
};

template <class Problem, class Format>
class QuantizedWeights {
  static constexpr int kChunkBlocks = kCeilDiv<Format::kChunkFeatures, Format::kBlockSize>;
  static constexpr int kScaleBytes = Format::kScaleBytes, kZeroPointBytes = Format::kZeroPointBytes;

 public:
  static constexpr int kVectorsPerChunk = Format::kVectorsPerChunk;

  struct Chunk {
    uint32_t words[4];
    typename Format::Parameters parameters[kChunkBlocks];

    // Word `word` of the chunk's vector `vector`, in the operand type.
    DEVICE uint32_t get_word(int vector, int word) const {
      return Format::dequantize(words[word], vector,
                                parameters[vector * kChunkBlocks / kVectorsPerChunk]);
    }
  };

  DEVICE QuantizedWeights(const void* weight, uint32_t chunk, int column) {
    const char* const data = static_cast<const char*>(weight);
    const int64_t parameter = get_index(get_block(chunk), column);
    values_ = data + get_index(chunk, column) * kVectorBytes;
    scales_ = data + Format::kScalesOffset + parameter * kScaleBytes;
    zero_points_ = data + Format::kZeroPointsOffset + parameter * kZeroPointBytes;
    ptx::fence_operand(values_);
    ptx::fence_operand(scales_);
    if constexpr (kZeroPointBytes > 0) ptx::fence_operand(zero_points_);
  }

  DEVICE void load(Chunk& destination, uint32_t chunk, int column) const {
    ptx::ld_streaming(destination.words, values_ + get_index(chunk, column) * kVectorBytes);
    UNROLL for (int i = 0; i < kChunkBlocks; ++i) {
      const int64_t index = get_index(get_block(chunk) + i, column);
      auto& [scale, zero_point] = destination.parameters[i];
      scale = ptx::ld_global_bits<kScaleBytes>(scales_ + index * kScaleBytes);
      if constexpr (kZeroPointBytes > 0) {
        zero_point = ptx::ld_global_bits<kZeroPointBytes>(zero_points_ + index * kZeroPointBytes);
      }
    }
  }

 private:
  DEVICE static uint32_t get_block(uint32_t chunk) {
    return chunk * Format::kChunkFeatures / Format::kBlockSize;
  }
  DEVICE static int64_t get_index(uint32_t row, int column) {
    return int64_t{row} * Problem::kPackedColumns + column;
  }

  const char *values_, *scales_, *zero_points_;
};

}  // namespace onnxopt::cuda
