// A multistage shared memory pipeline between TMA producers and wgmma consumers.
#pragma once

#include "cuda/kernels/common/tiles.cuh"

namespace onnxopt::cuda {

// Each producer and consumer advances its own copy. With kMulticast > 1, that many blocks of a
// cluster write into each other's stages, so a stage is empty only once all have released it.
template <int kStages, int kStageBytes, int kMulticast>
class Pipeline {
 public:
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16);
  static_assert(kStageBytes % 1024 == 0, "swizzled tiles start at multiples of 1024");

  DEVICE explicit Pipeline(uint32_t smem) : smem_(smem) {}

  // Called by one thread. A barrier must follow.
  DEVICE void initialize(int producer_count, int consumer_warps) const {
    Pipeline pipeline = *this;
    UNROLL for (int i = 0; i < kStages; ++i, pipeline.advance()) {
      ptx::mbarrier_init(pipeline.full_barrier(), producer_count);
      ptx::mbarrier_init(pipeline.empty_barrier(), consumer_warps * kMulticast);
    }
    ptx::fence_mbarrier_init();
  }

  DEVICE uint32_t stage_address() const { return smem_ + stage_ * kStageBytes; }
  DEVICE uint32_t full_barrier() const { return smem_ + kStages * kStageBytes + stage_ * 16; }

  DEVICE void advance() {
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    phase_ ^= stage_ == 0;
  }

  DEVICE void skip(uint32_t stage_count) {
    phase_ ^= (stage_ + stage_count) / kStages % 2;
    stage_ = (stage_ + stage_count) % kStages;
  }

  // Waits for the stage to be empty, and sets the transaction bytes to expect.
  DEVICE void producer_acquire(int bytes) const {
    wait_until_empty();
    ptx::mbarrier_arrive_expect_tx(full_barrier(), bytes);
  }

  // A block must outlive the other blocks' last arrivals at its barriers.
  DEVICE void producer_tail() {
    NO_UNROLL for (int i = 0; i < kStages; ++i, advance()) wait_until_empty();
  }

  DEVICE void consumer_wait() const { ptx::mbarrier_wait(full_barrier(), phase_); }

  // Called by every lane of a warp that has finished reading the stage.
  DEVICE void consumer_release() const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    if constexpr (kMulticast == 1) {
      if (lane == 0) ptx::mbarrier_arrive(empty_barrier());
    } else {
      if (lane < kMulticast) ptx::mbarrier_arrive_cluster(empty_barrier(), lane);
    }
  }

 private:
  DEVICE uint32_t empty_barrier() const { return full_barrier() + 8; }
  DEVICE void wait_until_empty() const { ptx::mbarrier_wait(empty_barrier(), phase_ ^ 1); }

  uint32_t smem_;
  uint32_t stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace onnxopt::cuda
