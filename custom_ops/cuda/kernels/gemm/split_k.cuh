// The split-K reduction, across the warps of a block or the blocks of a cluster.
//
// Each split writes its accumulators to shared memory. After a barrier, the threads divide the rows
// and add the partials in a fixed order, so results are deterministic and need no global workspace.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"

namespace onnxopt::cuda {

template <class Problem, int kBlockM, int kBlockN, int kThreads, int kSplits, bool kIsClusterWide>
class SplitKEpilogue {
  static constexpr int kVectorSize = Problem::kVectorSize < 4 ? Problem::kVectorSize : 4;
  // The padding puts the rows that one store instruction touches in different banks.
  static constexpr int kPitch =
      4 * (kBlockN + (Problem::kVectorSize == 8 ? 4 : 4 * Problem::kVectorSize));
  static constexpr int kPartialBytes = kBlockM * kPitch;
  using Layout = RowLayout<kBlockM, kBlockN, kThreads, kIsClusterWide ? kSplits : 1, kVectorSize>;

 public:
  static constexpr int kSharedBytes = kPartialBytes * (kIsClusterWide ? 1 : kSplits);

  DEVICE SplitKEpilogue(const GemmArguments& arguments, uint32_t smem, Coord tile, int end_row,
                        int block)
      : smem_(smem),
        rows_(min(kBlockM, end_row - tile.row)),
        origin_(Layout::get_first_coord(block)),
        epilogue_(arguments, {tile.row + origin_.row, tile.column + origin_.column},
                  tile.row + rows_) {}

  // `warp_origin` is the coordinate of the calling warp's accumulators within the tile.
  template <class AccumulatorLayout>
  DEVICE void store_partials(const typename AccumulatorLayout::Accumulators& accumulators,
                             Coord warp_origin, int split) const {
    const uint32_t base_address = get_address(AccumulatorLayout::get_first_coord(warp_origin)) +
                                  (kIsClusterWide ? 0 : split * kPartialBytes);
    UNROLL for (int row = 0; row < AccumulatorLayout::kRows; ++row) {
      UNROLL for (int vector = 0; vector < AccumulatorLayout::kVectorCount; ++vector) {
        float values[AccumulatorLayout::kVectorSize];
        AccumulatorLayout::read(accumulators, row, vector, values);
        const uint32_t destination = base_address + AccumulatorLayout::row_offset(row) * kPitch +
                                     AccumulatorLayout::column_offset(vector) * 4;
        UNROLL for (int i = 0; i < AccumulatorLayout::kVectorSize; i += kVectorSize) {
          ptx::st_shared<kVectorSize>(destination + i * 4, values + i);
        }
      }
    }
  }

  DEVICE void apply() {
    // Issue all loads before any use: a load from another block takes about 200 cycles.
    float partials[Layout::kRows][kSplits][kVectorSize] = {};
    UNROLL for (int row = 0; row < Layout::kRows; ++row) {
      if (origin_.row + Layout::row_offset(row) >= rows_) continue;
      const uint32_t source = get_address(origin_) + Layout::row_offset(row) * kPitch;
      UNROLL for (int split = 0; split < kSplits; ++split) {
        if constexpr (kIsClusterWide) {
          ptx::ld_shared<kVectorSize, true>(partials[row][split], ptx::mapa(source, split));
        } else {
          ptx::ld_shared<kVectorSize, false>(partials[row][split], source + split * kPartialBytes);
        }
      }
    }
    epilogue_.apply([&](int row, int, float (&values)[kVectorSize]) {
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        values[i] = partials[row][0][i];
        UNROLL for (int split = 1; split < kSplits; ++split) {
          values[i] = add_accumulators<typename Problem::Input>(values[i], partials[row][split][i]);
        }
      }
    });
  }

 private:
  DEVICE uint32_t get_address(Coord coord) const {
    return smem_ + coord.row * kPitch + coord.column * 4;
  }

  uint32_t smem_;
  int rows_;
  Coord origin_;
  Epilogue<Problem, Layout, kBlockN, 32> epilogue_;
};

}  // namespace onnxopt::cuda
