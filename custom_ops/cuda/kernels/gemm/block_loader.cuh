// The mma GEMM's loader for a block-quantized weight. A stage holds its part of the three stored
// arrays as they are, and each warp dequantizes its own fragments.
#pragma once

#include "cuda/kernels/gemm/block_format.cuh"
#include "cuda/kernels/gemm/column_array.cuh"
#include "cuda/kernels/gemm/mma_gemm.cuh"

namespace onnxopt::cuda {

template <class Format>
struct BlockWeight {
  template <class Problem, class Config>
  class Loader;
};

template <class Format>
template <class Problem, class Config>
class BlockWeight<Format>::Loader : public LinearLoader<Problem, Config> {
  static constexpr int kBlockN = Config::kBlockN;
  static constexpr int kOperandBytes = kSizeOf<typename Problem::Input>;
  static constexpr int kStageFeatures = Config::kStageKBytes / kOperandBytes;
  static constexpr int kStageBlocks = kCeilDiv<kStageFeatures, Format::kBlockSize>;
  // Offsets within a stage's B tile.
  static constexpr int kScales = kStageFeatures / Format::kChunkFeatures * kBlockN * kVectorBytes;
  static constexpr int kZeroPoints = kScales + kStageBlocks * kBlockN * Format::kScaleBytes;

  static_assert(kStageFeatures % Format::kChunkFeatures == 0, "a stage must hold whole chunks");
  static_assert(Config::kBlockM * Config::kStageKBytes + kZeroPoints +
                        kStageBlocks * kBlockN * Format::kZeroPointBytes <=
                    Config::kSharedBytes / Config::kStages,
                "a stage must hold the values, the scales and the zero points");

 public:
  using LinearLoader<Problem, Config>::LinearLoader;

  DEVICE void copy_b(auto& destination, int k_block) const {
    constexpr int kStageChunks = kStageFeatures / Format::kChunkFeatures;
    const void* const weight = this->gemm_arguments().weight;
    const int block = uint32_t(k_block) * kStageFeatures / Format::kBlockSize,
              column = this->tile.column;
    Array<kVectorBytes>{0, Format::kChunkCount}.template copy<0, 0, kStageChunks>(
        destination, weight, k_block * kStageChunks, column);
    Array<Format::kScaleBytes>{Format::kScalesOffset, Format::kBlockCount}
        .template copy<1, kScales, kStageBlocks>(destination, weight, block, column);
    Array<Format::kZeroPointBytes>{Format::kZeroPointsOffset, Format::kBlockCount}
        .template copy<2, kZeroPoints, kStageBlocks>(destination, weight, block, column);
  }

  template <int kCount>
  DEVICE static void load_b_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int column,
                                      int k_step) {
    static_assert(kCount % 2 == 0, "one ldmatrix loads 32 columns");
    const uint32_t lane = threadIdx.x % kWarpSize, first_vector = 2 * k_step;
    const uint32_t chunk = first_vector / Format::kVectorsPerChunk,
                   block = k_step * uint32_t{kMmaKBytes / kOperandBytes} / Format::kBlockSize;
    UNROLL for (int first = 0; first < 2 * kCount; first += 4) {
      uint32_t words[4];
      ptx::ldmatrix_x4(words, tile + (chunk * kBlockN + column + first * 8 + lane) * kVectorBytes);
      UNROLL for (int j = first; j < first + 4; ++j) {
        const auto parameters = load_parameters(tile, block * kBlockN + column + j * 8 + lane / 4);
        UNROLL for (int i = 0; i < 2; ++i) {
          fragments[j / 2][j % 2 * 2 + i] = Format::dequantize(
              words[j % 4], first_vector % Format::kVectorsPerChunk + i, parameters);
        }
      }
    }
  }

 private:
  template <int kElementBytes>
  using Array = ColumnArray<Problem, Config, kElementBytes>;

  DEVICE static typename Format::Parameters load_parameters(uint32_t tile, uint32_t index) {
    constexpr int kScaleBytes = Format::kScaleBytes, kZeroPointBytes = Format::kZeroPointBytes;
    typename Format::Parameters parameters{
        ptx::ld_shared_bits<kScaleBytes>(tile + kScales + index * kScaleBytes)};
    if constexpr (kZeroPointBytes > 0) {
      parameters.zero_point =
          ptx::ld_shared_bits<kZeroPointBytes>(tile + kZeroPoints + index * kZeroPointBytes);
    }
    return parameters;
  }
};

}  // namespace onnxopt::cuda
