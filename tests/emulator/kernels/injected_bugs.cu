// Small correct kernels. The first argument of each selects a bug to inject.
#include <stdint.h>

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

// tests/emulator/test_injected_bugs.py reads this list.
enum Bug {
  kNone,
  kNoCopyWait,
  kNoBarrierAfterCopy,
  kNoBarrierBeforeReuse,
  kSharedOverrun,
  kSharedMisaligned,
  kGlobalOverrun,
  kGlobalMisaligned,
  kLocalOverrun,
  kUnequalBarriers,
  kNoBarrierAfterInit,
  kNoFullWait,
  kNoEmptyWait,
  kWrongParity,
  kTooFewBytes,
  kTooManyBytes,
  kReleaseBeforeWgmmaWait,
  kReadBeforeWgmmaWait,
  kNoWgmmaFence,
  kNoProxyFence,
  kNoBarrierBeforeStore,
  kNoStoreWait,
  kStoreWaitInOtherLane,
  kTooManyRegisters,
  kNoClusterBarrierAtStart,
  kRelaxedClusterBarrier,
  kNoClusterBarrierAtEnd,
  kWriteBeforeDependencyWait,
  kReadBeforeDependencyWait,
  kExitBeforeDependencyWait,
};

__device__ uint32_t get_shared_address(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

__device__ void wait_for_phase(uint32_t barrier, int parity) {
  PTX("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
      "@!done bra RETRY; }" ::"r"(barrier),
      "r"(parity));
}

// Sums four rows of 64 values, each reversed, with two warps.
extern "C" __global__ void reverse_rows(const Bug* injected_bug, const float* in, float* out) {
  __shared__ float row[64];
  const Bug bug = *injected_bug;
  const int i = threadIdx.x;
  volatile float terms[4];
  for (int step = 0; step < 4; ++step) {
    const uint32_t dst =
        get_shared_address(row + i + (bug == kSharedOverrun)) + (bug == kSharedMisaligned);
    PTX("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(dst), "l"(in + 64 * step + i));
    PTX("cp.async.commit_group;" ::);
    if (bug != kNoCopyWait) PTX("cp.async.wait_group 0;" ::);
    if (bug != kNoBarrierAfterCopy) __syncthreads();
    terms[step + (bug == kLocalOverrun)] = row[63 - i];
    if (bug != kNoBarrierBeforeReuse)
      PTX("bar.sync 1, %0;" ::"r"(bug == kUnequalBarriers && i < 32 ? 96 : 64));
  }
  char* dst =
      reinterpret_cast<char*>(out + i + (bug == kGlobalOverrun)) + (bug == kGlobalMisaligned);
  *reinterpret_cast<float*>(dst) = terms[0] + terms[1] + terms[2] + terms[3];
}

// A producer warpgroup loads tiles for a consumer, which accumulates four 64x8x16 MMAs and stores
// the result with a bulk copy. Each step's input is A then B, in 8x8 float16 core matrices.
extern "C" __global__ __launch_bounds__(256, 2) void pipelined_gemm(const Bug* injected_bug,
                                                                    const char* in, float* out) {
  constexpr int kSteps = 4, kABytes = 64 * 32, kBytes = kABytes + 8 * 32;
  __shared__ alignas(128) char stage[kBytes];
  __shared__ alignas(128) float result[64][8];
  __shared__ uint64_t barriers[2];
  const Bug bug = *injected_bug;
  const uint32_t full = get_shared_address(barriers), empty = full + 8;
  const int i = threadIdx.x;
  if (i == 0) {
    PTX("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full));
    PTX("mbarrier.init.shared.b64 [%0], 128;" ::"r"(empty));
  }
  if (bug != kNoBarrierAfterInit) __syncthreads();

  if (i >= 128) {
    PTX("setmaxnreg.dec.sync.aligned.u32 40;" ::);
    for (int step = 0; step < kSteps && i == 128; ++step) {
      if (bug != kNoEmptyWait) wait_for_phase(empty, (step + (bug != kWrongParity)) % 2);
      const int expected_bytes =
          bug == kTooFewBytes ? kABytes : kBytes + 16 * (bug == kTooManyBytes);
      PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full), "r"(expected_bytes));
      for (int offset = 0; offset < kBytes; offset += kABytes) {
        PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(get_shared_address(stage + offset)),
            "l"(in + step * kBytes + offset), "r"(min(kABytes, kBytes - offset)), "r"(full));
      }
    }
    return;
  }

  if (bug == kTooManyRegisters) {
    PTX("setmaxnreg.inc.sync.aligned.u32 224;" ::);
  } else {
    PTX("setmaxnreg.inc.sync.aligned.u32 216;" ::);
  }
  const uint64_t a = get_shared_address(stage) / 16 | 128 / 16 << 16 | uint64_t{256 / 16} << 32;
  float accumulators[4] = {};
  for (int step = 0; step < kSteps; ++step) {
    if (bug != kNoFullWait) wait_for_phase(full, step % 2);
    if (bug != kNoWgmmaFence) PTX("wgmma.fence.sync.aligned;" ::);
    PTX("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, "
        "0;" : "+f"(accumulators[0]),
        "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3]) : "l"(a),
        "l"(a + kABytes / 16));
    PTX("wgmma.commit_group.sync.aligned;" ::);
    if (bug == kReadBeforeWgmmaWait) out[i] = accumulators[0];
    if (bug == kReleaseBeforeWgmmaWait) PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty));
    PTX("wgmma.wait_group.sync.aligned 0;" : "+f"(accumulators[0]), "+f"(accumulators[1]),
        "+f"(accumulators[2]), "+f"(accumulators[3]) :);
    if (bug != kReleaseBeforeWgmmaWait) PTX("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty));
  }
  for (int j = 0; j < 4; ++j)
    result[i / 32 * 16 + i % 32 / 4 + j / 2 * 8][i % 4 * 2 + j % 2] = accumulators[j];
  if (bug != kNoProxyFence) PTX("fence.proxy.async.shared::cta;" ::);
  if (bug != kNoBarrierBeforeStore) PTX("bar.sync 1, 128;" ::);
  if (i == 0) {
    PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 2048;" ::"l"(out),
        "r"(get_shared_address(result)));
    PTX("cp.async.bulk.commit_group;" ::);
  }
  if (i == (bug == kStoreWaitInOtherLane) && bug != kNoStoreWait)
    PTX("cp.async.bulk.wait_group.read 0;" ::);
}

// Two blocks swap their rows by writing to each other, then add their own by reading it back.
extern "C" __global__ __cluster_dims__(2) void swap_rows(const Bug* injected_bug, const float* in,
                                                         float* out) {
  __shared__ float row[32];
  const Bug bug = *injected_bug;
  const int i = threadIdx.x;
  volatile float* remote_row = static_cast<float*>(__cluster_map_shared_rank(row, 1 - blockIdx.x));
  if (bug != kNoClusterBarrierAtStart)
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
  remote_row[i] = in[32 * blockIdx.x + i];
  if (bug == kRelaxedClusterBarrier) {
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
  } else {
    PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::);
  }
  out[32 * blockIdx.x + i] = 2 * row[i] + remote_row[i];
  if (bug != kNoClusterBarrierAtEnd)
    PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
}

// Multiplies by a weight that is read before griddepcontrol.wait. Only the first warp waits; a
// barrier orders the other after it.
extern "C" __global__ void scale_by_weight(const Bug* injected_bug, const volatile float* weight,
                                           const volatile float* in, volatile float* out) {
  const Bug bug = *injected_bug;
  const int i = threadIdx.x;
  const float multiplier = weight[i];
  if (bug == kReadBeforeDependencyWait) in[i];
  if (bug == kWriteBeforeDependencyWait) out[i] = 0;
  if (bug == kExitBeforeDependencyWait && blockIdx.x > 0) return;
  if (i < 32) PTX("griddepcontrol.wait;" ::);
  __syncthreads();
  if (blockIdx.x == 0) out[i] = multiplier * in[i];
}
