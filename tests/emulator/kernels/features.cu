// Compiler-generated code for features that the other test kernels do not cover.
#include <cuda_fp16.h>
#include <stdint.h>

#define PTX(...) asm volatile(__VA_ARGS__ : "memory")

struct alignas(64) TensorMap {
  char opaque[128];
};

__device__ uint32_t get_shared_address(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

__device__ void wait_for_first_phase(uint32_t barrier) {
  PTX("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
      "@!done bra RETRY; }" ::"r"(barrier));
}

extern "C" __global__ void math_library(const float* in, float* out) {
  const float x = in[threadIdx.x];
  const __half2 pair = __hmul2(__floats2half2_rn(x, -x), __hgt2(__float2half2_rn(x), __half2{}));
  const float results[] = {erff(x), expf(x), tanhf(x), log1pf(fabsf(x)), __high2float(pair)};
  for (int i = 0; i < 5; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

extern "C" __global__ void collectives(const int* in, int* out) {
  const int x = in[threadIdx.x];
  int step_count = 0;
  for (int n = x; n > 1; n = n % 2 ? 3 * n + 1 : n / 2) ++step_count;  // the lanes diverge
  const int results[] = {step_count,
                         __shfl_sync(~0u, x, 3, 8),
                         __shfl_up_sync(~0u, x, 2),
                         __shfl_down_sync(~0u, x, 2, 16),
                         __shfl_xor_sync(~0u, x, 5),
                         static_cast<int>(__ballot_sync(~0u, x % 2)),
                         __any_sync(~0u, x == 7),
                         __syncthreads_count(x % 2),
                         __syncthreads_and(x > 0),
                         __reduce_max_sync(~0u, x - 40),
                         __reduce_add_sync(threadIdx.x % 2 ? 0xaaaaaaaa : 0x55555555, x)};
  for (int i = 0; i < 11; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

__constant__ int kWeights[4] = {1, 10, 100, -1000};

extern "C" __global__ void histogram(const int* in, int* counts, float* sum, int* maximum) {
  __shared__ int block_counts[4];
  const int x = in[blockIdx.x * blockDim.x + threadIdx.x];
  if (threadIdx.x < 4) block_counts[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(block_counts + x % 4, 1);
  atomicAdd(sum, kWeights[x % 4]);
  atomicMax(maximum, x);
  __syncthreads();
  if (threadIdx.x < 4) atomicAdd(counts + threadIdx.x, block_counts[threadIdx.x]);
}

extern "C" __global__ void read_uninitialized_memory(const float* global, float* out) {
  __shared__ volatile float shared[32];
  out[threadIdx.x] = threadIdx.x % 2 ? shared[threadIdx.x] : global[threadIdx.x];
}

extern "C" __global__ void add_one(float* x) {
  PTX("griddepcontrol.wait;" ::);
  x[threadIdx.x] += 1;
}

// Each block of a cluster sends four copies of its rank to the next block with st.async.
extern "C" __global__ void send_ranks(int4* out) {
  __shared__ int4 received;
  __shared__ uint64_t barrier;
  const uint32_t rank = __clusterRelativeBlockRank(), next = (rank + 1) % __clusterSizeInBlocks();
  PTX("mbarrier.init.shared.b64 [%0], 1;" ::"r"(get_shared_address(&barrier)));
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;" ::"r"(get_shared_address(&barrier)));
  PTX("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::);
  PTX("{ .reg .u32 dst, full; mapa.shared::cluster.u32 dst, %0, %2; mapa.shared::cluster.u32 full, "
      "%1, %2;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [dst], {%3, %3, %3, %3}, "
      "[full]; }" ::"r"(get_shared_address(&received)),
      "r"(get_shared_address(&barrier)), "r"(next), "r"(rank));
  wait_for_first_phase(get_shared_address(&barrier));
  out[blockIdx.x] = received;
  PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
}

#define COPY_BOX(rank, coordinates)                                                          \
  case rank:                                                                                 \
    if (is_store) {                                                                          \
      PTX("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%0, {" coordinates \
          "}], [%1];" ::OPERANDS);                                                           \
    } else {                                                                                 \
      PTX("cp.async.bulk.tensor." #rank                                                      \
          "d.shared::cluster.global.mbarrier::complete_tx::bytes"                            \
          " [%1], [%0, {" coordinates "}], [%2];" ::OPERANDS);                               \
    }                                                                                        \
    break
#define OPERANDS                                                                             \
  "l"(&map), "r"(get_shared_address(box)), "r"(get_shared_address(&barrier)), "r"(start[0]), \
      "r"(start[1]), "r"(start[2]), "r"(start[3]), "r"(start[4])

// One thread copies a box between a tensor and `words` with TMA.
extern "C" __global__ void copy_box(const __grid_constant__ TensorMap map, int rank,
                                    const int* start, bool is_store, int* words, int count) {
  __shared__ alignas(128) int box[4096];
  __shared__ uint64_t barrier;
  for (int i = 0; i < count; ++i) box[i] = words[i];
  PTX("mbarrier.init.shared.b64 [%0], 1;" ::"r"(get_shared_address(&barrier)));
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(get_shared_address(&barrier)),
      "r"(is_store ? 0 : 4 * count));
  PTX("fence.proxy.async;" ::);
  switch (rank) {
    COPY_BOX(1, "%3");
    COPY_BOX(2, "%3, %4");
    COPY_BOX(3, "%3, %4, %5");
    COPY_BOX(4, "%3, %4, %5, %6");
    COPY_BOX(5, "%3, %4, %5, %6, %7");
  }
  PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::);
  wait_for_first_phase(get_shared_address(&barrier));
  for (int i = 0; i < count; ++i) words[i] = box[i];
}
