// Small correct kernels whose blocks synchronize through global memory. The first argument of each
// selects a bug to inject.
#include <stdint.h>

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

// tests/emulator/test_grid_sync.py reads this list.
enum Bug {
  kNone,
  kNoWait,
  kRelaxedArrival,
  kRelaxedPoll,
  kCtaScope,
  kNoBarrierBeforeArrival,
  kNoBarrierAfterPoll,
  kSingleBuffer,
  kReadOnlyLoad,
  kExtraArrival,
  kNoFenceBeforeCount,
  kNoFenceAfterCount,
  kPlainStore,
  kPlainLoad,
  kLostStore,
  kOverlappingTiles,
  kInPlace,
  kOverlappingWarps,
};

__device__ void sync_grid(Bug bug, uint32_t* counter, uint32_t arrival_count) {
  if (bug != kNoBarrierBeforeArrival) __syncthreads();
  if (threadIdx.x == 0) {
    if (bug == kRelaxedArrival) {
      PTX("red.relaxed.gpu.global.add.u32 [%0], 1;" ::"l"(counter));
    } else if (bug == kCtaScope) {
      PTX("red.release.cta.global.add.u32 [%0], 1;" ::"l"(counter));
    } else {
      PTX("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter));
    }
    for (uint32_t observed_count = 0;
         observed_count < arrival_count + (bug == kExtraArrival) && bug != kNoWait;) {
      if (bug == kRelaxedPoll) {
        PTX("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(observed_count) : "l"(counter));
      } else {
        PTX("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(observed_count) : "l"(counter));
      }
    }
  }
  if (bug != kNoBarrierAfterPoll) __syncthreads();
}

// In each of four steps, a thread reads the value of the next block's other warp and adds one.
extern "C" __global__ void rotate_rows(const Bug* injected_bug, uint32_t* counter, int* rows) {
  const Bug bug = *injected_bug;
  const int count = gridDim.x * 64, i = blockIdx.x * 64 + threadIdx.x;
  const int next = ((i ^ 32) + 64) % count, buffer_stride = bug == kSingleBuffer ? 0 : count;
  for (int step = 0; step < 4; ++step) {
    const int* src = rows + step % 2 * buffer_stride + next;
    rows[(step + 1) % 2 * buffer_stride + i] = (bug == kReadOnlyLoad ? __ldg(src) : *src) + 1;
    sync_grid(bug, counter, (step + 1) * gridDim.x);
  }
}

// The last block to finish sums the partial results and resets the counter.
extern "C" __global__ void reduce_in_last_block(const Bug* injected_bug, uint32_t* counter,
                                                int* partials) {
  const Bug bug = *injected_bug;
  partials[blockIdx.x + 1] = blockIdx.x;
  if (bug != kNoFenceBeforeCount) __threadfence();
  if (atomicAdd(counter, 1) + 1 < gridDim.x) return;
  if (bug != kNoFenceAfterCount) __threadfence();
  for (int i = 0; i < gridDim.x; ++i) partials[0] += partials[i + 1];
  *counter = 0;
}

// Each block waits until the next block's word is no longer -1. The words double as ready flags.
extern "C" __global__ void propagate_count(const Bug* injected_bug, int* words) {
  const Bug bug = *injected_bug;
  int word = 0, *block_word = words + blockIdx.x;
  if (blockIdx.x + 1 < gridDim.x) {
    do {
      if (bug == kPlainLoad) {
        PTX("ld.global.s32 %0, [%1];" : "=r"(word) : "l"(block_word + 1));
      } else {
        PTX("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(word) : "l"(block_word + 1));
      }
    } while (__syncthreads_or(word == -1));
  }
  if (threadIdx.x || (bug == kLostStore && blockIdx.x == 1)) return;
  if (bug == kPlainStore) {
    *block_word = word + 1;
  } else {
    PTX("st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(block_word), "r"(word + 1));
  }
}

// Has no global synchronization. Adjacent blocks and warps write different bytes of the same words.
extern "C" __global__ void shift_bytes(const Bug* injected_bug, const char* in, char* out) {
  const Bug bug = *injected_bug;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int i = blockIdx.x * (62 - (bug == kOverlappingTiles)) +
                warp * (31 - (bug == kOverlappingWarps)) + lane;
  if (lane < 31) out[i + 1] = bug == kInPlace && warp == 0 ? out[i] : in[i];
}
