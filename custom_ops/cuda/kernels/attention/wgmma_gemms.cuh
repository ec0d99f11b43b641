// The two GEMMs of attention, Q * K^T and P * V, on wgmma for sm_90a and 16-bit types.
#pragma once

#include "cuda/kernels/attention/flash_attention.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class WgmmaAttentionGemms {
  using Element = typename Problem::Element;
  using QueryTile = HeadSmemTile<Problem, Config, Config::kBlockM>;
  using KeyTile = HeadSmemTile<Problem, Config, Config::kBlockN>;
  using Scores = AccumulatorTile<kMmaM, Config::kBlockN>;
  static constexpr int kWgmmaM = 64, kPanelN = 64, kMmaK = 16;
  static constexpr int kKSteps = Config::kBlockN / kMmaK, kBatchSteps = 2;

  static_assert(KeyTile::kPanelBytes == kBlockKBytes && Config::kBlockM % kWgmmaM == 0,
                "wgmma requires 128-byte panels and a multiple of 64 rows");
  static_assert(Config::kWarpM == kMmaM && Config::kSplits == 1,
                "each warp must have 16 rows and all keys of a block");

 public:
  DEVICE WgmmaAttentionGemms(int warp_row, int)
      : warpgroup_offset_(Config::kBlockM == kWgmmaM
                              ? 0
                              : make_warp_uniform(warp_row / kWgmmaM) * kWgmmaM * kBlockKBytes) {}

  DEVICE static void fence_copies() { ptx::fence_proxy_async(); }

  template <class Callback>
  DEVICE void compute_qk(Scores& scores, QueryTile queries, KeyTile keys,
                         Callback overlapped_work) const {
    const uint64_t q_descriptor = ptx::make_wgmma_descriptor(queries.address + warpgroup_offset_);
    const uint64_t k_descriptor = ptx::make_wgmma_descriptor(keys.address);
    ptx::wgmma_fence();
    ptx::wgmma_zero_init<Element, Config::kBlockN>(scores.m_tiles[0], q_descriptor, k_descriptor);
    UNROLL for (int k_byte = kMmaKBytes; k_byte < KeyTile::kHeadBytes; k_byte += kMmaKBytes) {
      ptx::wgmma<Element, Config::kBlockN>(
          scores.m_tiles[0], q_descriptor + get_descriptor_offset<QueryTile>(0, k_byte),
          k_descriptor + get_descriptor_offset<KeyTile>(0, k_byte));
    }
    ptx::wgmma_commit_group();
    overlapped_work();
    ptx::wgmma_wait_group<0>();
    fence_operands(scores.m_tiles[0]);
  }

  // Each batch of K steps is issued as soon as its probabilities are ready, and overlaps the next
  // batch's exponentials.
  DEVICE void accumulate_pv(AccumulatorTile<kMmaM, Config::kHeadDimPadded>& accumulators,
                            const Scores& probabilities, KeyTile values) const {
    uint32_t p_fragments[kKSteps][4];
    fence_operands(accumulators.m_tiles[0]);
    const uint64_t v_descriptor = ptx::make_wgmma_descriptor(values.address);
    UNROLL for (int first_step = 0; first_step < kKSteps; first_step += kBatchSteps) {
      UNROLL for (int k_step = first_step; k_step < first_step + kBatchSteps; ++k_step) {
        probabilities.template downcast<Element>(p_fragments[k_step], 0, k_step);
        fence_operands(p_fragments[k_step]);
      }
      ptx::wgmma_fence();
      UNROLL for (int k_step = first_step; k_step < first_step + kBatchSteps; ++k_step) {
        UNROLL for (int column = 0; column < Config::kHeadDimPadded; column += kPanelN) {
          ptx::wgmma_rs<Element>(&accumulators.m_tiles[0][column / 2], p_fragments[k_step],
                                 v_descriptor + get_descriptor_offset<KeyTile>(
                                                    k_step * kMmaK, column * kSizeOf<Element>));
        }
      }
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<0>();
    fence_operands(accumulators.m_tiles[0]);
  }

 private:
  // The descriptor increment for this position in a tile.
  template <class Tile>
  DEVICE static uint32_t get_descriptor_offset(int row, int byte_offset) {
    return Tile{0}.get_address(row, byte_offset) / kVectorBytes;
  }

  // The compiler does not know that wgmma accesses its registers asynchronously.
  template <class Value, int kCount>
  DEVICE static void fence_operands(Value (&values)[kCount]) {
    UNROLL for (Value& value : values) ptx::fence_operand(value);
  }

  const uint32_t warpgroup_offset_;
};

}  // namespace onnxopt::cuda
