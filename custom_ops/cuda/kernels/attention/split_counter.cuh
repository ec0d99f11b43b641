// Finds the last of several thread blocks to finish, without a launch that zeroes a counter.
//
// The counter is in a workspace, which holds arbitrary bytes. So it counts only while its upper 56
// bits equal a tag that the process drew at random, and the last block erases that tag.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

class SplitCounter {
 public:
  // The low 8 bits of `tag` are zero.
  DEVICE SplitCounter(uint64_t* counter, uint64_t tag) : counter_(counter), tag_(tag) {}

  // Each block calls it early, which hides its latency. If the swap fails, another block's has
  // succeeded.
  DEVICE void initialize() const {
    if (!is_counting_thread()) return;
    const uint64_t value = ptx::ld_relaxed(counter_);
    if ((value ^ tag_) >> 8)
      atomicCAS(reinterpret_cast<unsigned long long*>(counter_), value, tag_);
  }

  // Called by all threads. Returns true in the last of `block_count` blocks, at most 255, in which
  // the others' earlier writes are then visible.
  DEVICE bool arrive(int block_count) const {
    __syncthreads();
    bool is_last = false;
    if (is_counting_thread()) {
      is_last = ptx::atom_add_acq_rel(counter_, 1) == tag_ + block_count - 1;
      if (is_last) ptx::st_relaxed_b64(counter_, ~tag_);
    }
    return __syncthreads_or(is_last);
  }

 private:
  // The last warp is the least likely to have a query to rotate.
  DEVICE static bool is_counting_thread() { return threadIdx.x == blockDim.x - 1; }

  uint64_t* const counter_;
  const uint64_t tag_;
};

}  // namespace onnxopt::cuda
