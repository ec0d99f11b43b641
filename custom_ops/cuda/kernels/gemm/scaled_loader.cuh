// Adds int8's block scales to a loader of the mma GEMM. After its two tiles, a stage holds the
// weight's scales as [block][column], and then the input's.
//
// The input has a scale for each 16-byte chunk, in the chunks' order. A scale's offset is therefore
// a quarter of its chunk's, in global and in shared memory, however the loader gathers its rows.
#pragma once

#include "cuda/kernels/gemm/column_array.cuh"
#include "cuda/kernels/gemm/mma_gemm.cuh"

namespace onnxopt::cuda {

template <template <class, class> class BaseLoader>
struct BlockScaled {
  template <class Problem, class Config>
  class Loader;
};

template <template <class, class> class BaseLoader>
template <class Problem, class Config>
class BlockScaled<BaseLoader>::Loader : public BaseLoader<Problem, Config> {
  using Base = BaseLoader<Problem, Config>;
  static constexpr int kBlockN = Config::kBlockN, kStageKBytes = Config::kStageKBytes;
  static constexpr int kStageBlocks = kStageKBytes / kScaledBlockK;
  static constexpr int kChunkToScale = kVectorBytes / sizeof(float);
  static constexpr int kABytes = Config::kBlockM * kStageKBytes;
  // Offsets from a stage's B tile.
  static constexpr int kColumnScales = kBlockN * kStageKBytes;
  static constexpr int kRowScales = kColumnScales + kStageBlocks * kBlockN * sizeof(float);

  static_assert(kABytes + kRowScales + kABytes / kChunkToScale ==
                    Config::kSharedBytes / Config::kStages,
                "a stage must hold both tiles and their scales");

 public:
  using Base::Base;

  DEVICE void copy_a(auto& destination, int k_block) const {
    const GemmArguments& arguments = this->gemm_arguments();
    ChunkAndScaleCopy<decltype(destination)> both{
        destination, reinterpret_cast<const char*>(arguments.row_scales) -
                         reinterpret_cast<uint64_t>(arguments.input) / kChunkToScale};
    Base::copy_a(both, k_block);
  }

  DEVICE void copy_b(auto& destination, int k_block) const {
    Base::copy_b(destination, k_block);
    const ColumnArray<Problem, Config, sizeof(float)> scales{
        int64_t{Problem::kKBlockCount} * Problem::kPackedColumns * kBlockKBytes,
        kCeilDiv<Problem::kFeatures, kScaledBlockK>};
    scales.template copy<0, kColumnScales, kStageBlocks>(destination, this->gemm_arguments().weight,
                                                         k_block * kStageBlocks, this->tile.column);
  }

  // `tile` is the B tile, and `k_step` the first of the block's two steps.
  template <class Scales>
  DEVICE static void load_scales(Scales& scales, uint32_t tile, Coord warp_origin, int k_step) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    const uint32_t rows =
        tile + kRowScales +
        swizzle<kStageKBytes>(warp_origin.row + lane / 4, 2 * k_step) / kChunkToScale;
    UNROLL for (int i = 0; i < Config::kWarpM / 8; ++i) {
      scales.rows[i] =
          __uint_as_float(ptx::ld_shared_b32(rows + i * 8 * kStageKBytes / kChunkToScale));
    }
    const uint32_t column = k_step / 2 * kBlockN + warp_origin.column + lane % 4 * 2;
    UNROLL for (int j = 0; j < Config::kWarpN / 8; ++j) {
      ptx::ld_shared<2, false>(scales.columns[j], tile + kColumnScales + (column + j * 8) * 4);
    }
  }

 private:
  template <class Destination>
  struct ChunkAndScaleCopy {
    Destination destination;
    const char* scale_of_address_zero;

    DEVICE void copy(int slot, uint32_t offset, ChunkSource source) {
      destination.copy(slot, offset, source);
      const char* const scale =
          scale_of_address_zero + reinterpret_cast<uint64_t>(source.address) / kChunkToScale;
      destination.copy_word(slot, kABytes + kRowScales + offset / kChunkToScale,
                            {scale, source.is_valid});
    }
  };
};

}  // namespace onnxopt::cuda
