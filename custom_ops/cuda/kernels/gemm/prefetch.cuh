// Prefetches the next GEMM's weight into L2. The launcher decides how much of it.
#pragma once

#include "cuda/kernels/common/arguments.h"
#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

// More would keep the SM's load queue busy when the next kernel starts.
inline constexpr uint32_t kMaxPrefetchBytesPerBlock = 64 << 10;

// In every block, kThreads threads call it with `thread` from 0 to kThreads - 1. Blocks take
// interleaved chunks, so the K blocks that the next GEMM reads first are requested first.
template <int kThreads>
DEVICE void prefetch_next_weight(const GemmArguments& arguments, uint32_t thread) {
#if __CUDA_ARCH__ >= 900
  constexpr uint32_t kChunkBytes = kWeightColumnAlignment * kBlockKBytes, kIssuingThreads = 1;
#else
  constexpr uint32_t kChunkBytes = ptx::kPrefetchL2Bytes, kIssuingThreads = kThreads;
#endif
  if (thread >= kIssuingThreads) return;
  uint32_t offset = (blockIdx.x * kIssuingThreads + thread) * kChunkBytes;
  NO_UNROLL for (uint32_t i = 0; i < kMaxPrefetchBytesPerBlock / kChunkBytes / kIssuingThreads &&
                                 offset < arguments.prefetch_bytes;
                 ++i, offset += gridDim.x * kIssuingThreads * kChunkBytes) {
    const char* const address = static_cast<const char*>(arguments.next_weight) + offset;
#if __CUDA_ARCH__ >= 900
    ptx::bulk_prefetch_l2(address, min(kChunkBytes, arguments.prefetch_bytes - offset));
#else
    ptx::prefetch_global_l2(address);
#endif
  }
}

}  // namespace onnxopt::cuda
