// The two GEMMs of attention, Q * K^T and P * V, on ldmatrix and mma.sync.
#pragma once

#include "cuda/kernels/attention/flash_attention.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class MmaAttentionGemms {
  using Element = typename Problem::Element;
  using QueryTile = HeadSmemTile<Problem, Config, Config::kBlockM>;
  using KeyTile = HeadSmemTile<Problem, Config, Config::kBlockN>;
  static constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kBlockN / Config::kSplits;
  static constexpr int kMTiles = kWarpM / kMmaM;
  static constexpr int kMmaK = kMmaKBytes / kSizeOf<Element>;
  // 3xTF32 has three accumulators per column, so registers hold only one panel at a time. A wide
  // head's accumulators also leave room for only one panel of V.
  static constexpr int kPanelN = kBlockKBytes / kSizeOf<Element>;
  static constexpr int kPvN =
      Config::kIs3xTf32 || Config::kHeadDimPadded > 128 ? kPanelN : Config::kHeadDimPadded;

  using Scores = AccumulatorTile<kWarpM, kWarpN>;
  using PvMma = WarpMma<Element, kWarpM, kPvN, Config::kIs3xTf32>;

 public:
  DEVICE MmaAttentionGemms(int warp_row, int warp_key) : warp_row_(warp_row), warp_key_(warp_key) {}

  DEVICE static void fence_copies() {}

  template <int kKeys, class Callback>
  DEVICE void compute_qk(AccumulatorTile<kWarpM, kKeys>& scores, QueryTile queries, KeyTile keys,
                         Callback overlapped_work) const {
    overlapped_work();
    const uint32_t lane = get_lane_index();
    using QkMma = WarpMma<Element, kWarpM, kKeys, Config::kIs3xTf32>;
    QkMma mma;
    UNROLL for (int k_byte = 0; k_byte < KeyTile::kHeadBytes; k_byte += kMmaKBytes) {
      typename QkMma::Operands operands;
      UNROLL for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
        ptx::ldmatrix_x4(operands.a[m_tile], queries.get_address(m_tile * kMmaM, k_byte,
                                                                 warp_row_ + lane % 16, lane / 16));
      }
      UNROLL for (int i = 0; i < kKeys / 16; ++i) {
        ptx::ldmatrix_x4(
            operands.b[i],
            keys.get_address(i * 16, k_byte, warp_key_ + lane / 16 * 8 + lane % 8, lane / 8 % 2));
      }
      mma.accumulate(operands);
    }
    mma.finalize();
    for_each_accumulator<kKeys>(
        [&](int m_tile, int i) { scores.m_tiles[m_tile][i] = mma.accumulators[m_tile][i]; });
  }

  DEVICE void accumulate_pv(AccumulatorTile<kWarpM, Config::kHeadDimPadded>& accumulators,
                            const Scores& probabilities, KeyTile values) const {
    UNROLL for (int first_column = 0; first_column < Config::kHeadDimPadded; first_column += kPvN) {
      PvMma mma;
      for_each_accumulator<kPvN>([&](int m_tile, int i) {
        mma.accumulators[m_tile][i] = accumulators.m_tiles[m_tile][first_column / 2 + i];
      });
      UNROLL for (int k_step = 0; k_step < kWarpN / kMmaK; ++k_step) {
        if constexpr (kIsSame<Element, F32>) {
          mma.accumulate(load_pv_operands_f32(probabilities, values, k_step, first_column));
        } else {
          mma.accumulate(load_pv_operands_16bit(probabilities, values, k_step, first_column));
        }
      }
      mma.finalize();
      for_each_accumulator<kPvN>([&](int m_tile, int i) {
        accumulators.m_tiles[m_tile][first_column / 2 + i] = mma.accumulators[m_tile][i];
      });
    }
  }

 private:
  template <int kColumns, class Function>
  DEVICE static void for_each_accumulator(Function function) {
    UNROLL for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      UNROLL for (int i = 0; i < kColumns / 2; ++i) function(m_tile, i);
    }
  }

  DEVICE auto load_pv_operands_16bit(const Scores& probabilities, KeyTile values, int k_step,
                                     int first_column) const {
    const uint32_t lane = get_lane_index();
    typename PvMma::Operands operands;
    UNROLL for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
      probabilities.template downcast<Element>(operands.a[m_tile], m_tile, k_step);
    }
    UNROLL for (int i = 0; i < kPvN / 16; ++i) {
      ptx::ldmatrix_x4_trans(
          operands.b[i],
          values.get_address(k_step * kMmaK, first_column * kSizeOf<Element> + i * kMmaKBytes,
                             warp_key_ + lane % 16, lane / 16));
    }
    return operands;
  }

  // ldmatrix cannot transpose 32-bit values, but a GEMM allows any permutation of keys and columns.
  // A thread takes the two keys whose probabilities it already holds, and four adjacent columns of
  // each, one per fragment of a panel. Its accumulators for a panel then cover eight adjacent
  // columns.
  DEVICE auto load_pv_operands_f32(const Scores& probabilities, KeyTile values, int k_step,
                                   int first_column) const {
    typename PvMma::Operands operands;
    UNROLL for (int key = 0; key < 2; ++key) {
      UNROLL for (int row = 0; row < Scores::kRows; ++row) {
        const float probability = probabilities.m_tiles[row / 2][4 * k_step + row % 2 * 2 + key];
        operands.a[row / 2][2 * key + row % 2] = __float_as_uint(probability);
      }
      UNROLL for (int column = 0; column < kPvN; column += kPanelN) {
        float loaded[4];
        ptx::ld_shared<4, false>(
            loaded, values.get_address(k_step * kMmaK, (first_column + column) * kSizeOf<F32>,
                                       warp_key_ + Scores::first_column() + key,
                                       get_lane_index() / kQuadSize));
        UNROLL for (int i = 0; i < 4; ++i) {
          operands.b[column / 16 + i / 2][i % 2 * 2 + key] = __float_as_uint(loaded[i]);
        }
      }
    }
    return operands;
  }

  const int warp_row_, warp_key_;
};

}  // namespace onnxopt::cuda
