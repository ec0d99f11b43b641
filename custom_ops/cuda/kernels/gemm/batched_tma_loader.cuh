// WgmmaGemm's loader for a batched GEMM with run-time sizes. The tensor maps have a batch
// dimension, so the part of a box outside its matrix is zero-filled.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/gemm/wgmma_gemm.cuh"

namespace onnxopt::cuda {

// The launcher selects these kernels only if N is a multiple of 4.
template <class Problem>
struct WithVectorSize4 : Problem {
  static constexpr int kVectorSize = 4, kColumnMultiple = 4;
};

// LinearTmaLoader documents the interface.
template <class Problem, class Config>
class BatchedTmaLoader {
  static constexpr int kMulticast = Config::kMulticast, kSliceN = Config::kBlockN / kMulticast;
  static constexpr int kBlockK = kBlockKBytes / kSizeOf<typename Problem::Input>;

  static_assert(kSliceN % kPanelN == 0 && Config::kSplits == 1,
                "a multicast slice must be whole panels, and split-K is not supported");
  static_assert(Problem::kIsBKMajor || kBlockK == kPanelN,
                "an N-major B operand requires a 16-bit type");

 public:
  using Arguments = BatchedGemmArguments;
  struct Tile : Coord {
    int batch;
  };
  template <int kMTiles, int kMTileStride>
  using AccumulatorLayout =
      ShuffledFragmentLayout<kMTiles, kMTileStride, Config::kBlockN, Problem::kVectorSize>;
  static constexpr bool kIsBConstant = false;

  DEVICE explicit BatchedTmaLoader(const Arguments& arguments)
      : arguments_(arguments), scheduler_(arguments.a.rows, arguments.gemm.columns) {}

  DEVICE const GemmArguments& gemm_arguments() const { return arguments_.gemm; }
  DEVICE int k_block_count() const {
    return uint64_t(arguments_.a.pitch + kBlockKBytes - 1) / kBlockKBytes;
  }

  DEVICE uint32_t tile_count() const { return arguments_.batch * scheduler_.count(); }
  DEVICE Tile get_tile(uint32_t index) const {
    return {scheduler_[index % scheduler_.count()], int(index / scheduler_.count())};
  }
  DEVICE int first_row(const Tile& tile) const { return tile.batch * arguments_.a.rows; }
  DEVICE int end_row(const Tile& tile) const { return first_row(tile) + arguments_.a.rows; }

  DEVICE auto make_a_loader(const Tile& tile) const {
    const int batch_index = map_index(arguments_.a.batch_map, tile.batch);
    return [=, map = &gemm_arguments().input_map](uint32_t destination, uint32_t barrier,
                                                  int k_block) {
      ptx::tma_load(destination, barrier, map, k_block * kBlockK, tile.row, batch_index);
    };
  }

  DEVICE auto make_b_loader(const Tile& tile) const {
    const int batch_index = map_index(arguments_.b.batch_map, tile.batch);
    return [=, map = &gemm_arguments().weight_map](uint32_t destination, uint32_t barrier,
                                                   int k_block) {
      UNROLL for (int panel = 0; panel < kSliceN; panel += kPanelN) {
        const int column = tile.column + panel, k = k_block * kBlockK;
        const int x = Problem::kIsBKMajor ? k : column;
        const int y = Problem::kIsBKMajor ? column : k;
        const uint32_t panel_address = destination + panel * kBlockKBytes;
        if constexpr (kMulticast == 1) {
          ptx::tma_load(panel_address, barrier, map, x, y, batch_index);
        } else {
          ptx::tma_load_multicast(panel_address, barrier, map, x, y, batch_index,
                                  (1 << kMulticast) - 1);
        }
      }
    };
  }

 private:
  const Arguments& arguments_;
  const TileScheduler<Config::kBlockM * kMulticast, Config::kBlockN> scheduler_;
};

}  // namespace onnxopt::cuda
