// CUTLASS's named barriers and remote stores. Each of two blocks receives the other's 32 words in
// its first warp, which passes them reversed to its second. The block that received the word 0 then
// adds 100 to each.
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

using cutlass::arch::ClusterTransactionBarrier;
using cutlass::arch::NamedBarrier;

__global__ __cluster_dims__(2) void exchange_kernel(uint32_t* words) {
  __shared__ uint32_t received[32], reversed[32];
  __shared__ uint64_t full;
  const uint32_t rank = cute::block_rank_in_cluster(), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) {
    ClusterTransactionBarrier::init(&full, 1);
    ClusterTransactionBarrier::arrive_and_expect_tx(&full, sizeof received);
  }
  cute::cluster_sync();
  if (threadIdx.x < 32) {
    cute::store_shared_remote(words[32 * rank + lane], cute::cast_smem_ptr_to_uint(received + lane),
                              cute::cast_smem_ptr_to_uint(&full), 1 - rank);
    ClusterTransactionBarrier::wait(&full, 0);
    __syncwarp();
    reversed[lane] = received[31 - lane];
    NamedBarrier::arrive(64, 0);
  } else {
    NamedBarrier::sync(64, 0);
    words[32 * rank + lane] = reversed[lane];
  }
  const bool has_zero = __syncthreads_or(threadIdx.x < 32 && received[lane] == 0);
  if (has_zero && threadIdx.x < 32) words[32 * rank + lane] += 100;
  cute::cluster_sync();
}

extern "C" int exchange(uint32_t* words) {
  exchange_kernel<<<2, 64>>>(words);
  return 0;
}
