// Dequantizes a block-quantized weight in registers, to the type that the tensor cores multiply.
#pragma once

#include "cuda/kernels/common/ptx.cuh"
#include "cuda/kernels/gemm/block_layout.h"

namespace onnxopt::cuda {

// `ZeroPointType` is U8, F32, or void for the default zero point.
template <class Problem, int kBits, int kFeaturesPerBlock, class ScaleType, class ZeroPointType>
class BlockFormat {
  using Operand = typename Problem::Input;
  static constexpr uint32_t kMask = (1 << kBits) - 1;

 public:
  static constexpr int kBlockSize = kFeaturesPerBlock;
  static constexpr int kScaleBytes = kSizeOf<ScaleType>, kZeroPointBytes = kSizeOf<ZeroPointType>;
  static constexpr PackedBlockLayout kLayout{
      Problem::kFeatures, Problem::kPackedColumns, kBlockSize, kBits, kSizeOf<Operand>,
      kScaleBytes,        kZeroPointBytes};
  static constexpr int kChunkCount = kLayout.chunk_count(), kBlockCount = kLayout.block_count();
  static constexpr int kChunkFeatures = kLayout.chunk_features();
  static constexpr int kVectorsPerChunk = kLayout.vectors_per_chunk();
  static constexpr int64_t kScalesOffset = kLayout.scales_offset(),
                           kZeroPointsOffset = kLayout.zero_points_offset();

  // The stored bits of one block of one column.
  struct Parameters {
    uint32_t scale, zero_point = 1 << (kBits - 1);
  };

  // Returns the word of the chunk's vector `vector` that has the same index as `word`. An integer
  // in the mantissa of 2^10 or 2^23 adds to it exactly, which avoids the slow conversion unit.
  DEVICE static uint32_t dequantize(uint32_t word, int vector, Parameters parameters) {
    word >>= vector * kBits;
    if constexpr (kIsSame<Operand, F32>) {
      return __float_as_uint(dequantize_element(word, parameters));
    } else if constexpr (kIsSame<Operand, F16> && kIsSame<ScaleType, F16> && kZeroPointBytes < 4) {
      constexpr uint32_t kBothHalves = 0x10001, kBias = 0x6400 * kBothHalves;
      const uint32_t centered = ptx::sub_f16x2(ptx::and_or(word, kMask * kBothHalves, kBias),
                                               parameters.zero_point * kBothHalves + kBias);
      return ptx::mul_f16x2(centered, __byte_perm(parameters.scale, 0, 0x1010));
    } else {
      return ptx::cvt_to_16x2<Operand>(dequantize_element(word, parameters),
                                       dequantize_element(word >> 16, parameters));
    }
  }

 private:
  DEVICE static float dequantize_element(uint32_t field, Parameters parameters) {
    constexpr uint32_t kBias = 0x4b000000;
    const float biased = __uint_as_float(ptx::and_or(field, kMask, kBias));
    const float centered = kIsSame<ZeroPointType, F32>
                               ? biased - 0x1p23f - __uint_as_float(parameters.zero_point)
                               : biased - __uint_as_float(parameters.zero_point | kBias);
    return centered * ptx::cvt_to_f32<ScaleType>(parameters.scale);
  }
};

}  // namespace onnxopt::cuda
