// Primitives of CuTe and CUTLASS, which compile much faster than the kernels that use them: im2col
// loads, 8-bit mma.sync, bulk prefetches, and the global memory barrier that stream-K uses.
#include <cutlass/arch/barrier.h>
#include <cutlass/barrier.h>

#include <cute/tensor.hpp>
// These need the header above.
#include <cute/atom/copy_traits_sm90_im2col.hpp>
#include <cute/atom/mma_traits_sm89.hpp>

using namespace cute;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kTile = 64;
using TileLayout =
    decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<half_t>{}, Shape<Int<kTile>, Int<kTile>>{}));
using Tiler = Shape<Int<kTile>, Shape<Int<kTile>>>;

// Block (x, y) copies one tile of the matrix of patches.
template <class Tma>
__global__ void im2col_kernel(const __grid_constant__ Tma tma, half_t* patches) {
  __shared__ alignas(1024) half_t bytes[kTile * kTile];
  __shared__ uint64_t full;
  Tensor shared = make_tensor(make_smem_ptr(bytes), TileLayout{});
  Tensor tiles = local_tile(tma.get_tma_tensor(0), Tiler{}, make_coord(int(blockIdx.x), _));
  auto load = tma.get_slice(0);
  if (threadIdx.x == 0) {
    Barrier::init(&full, 1);
    Barrier::arrive_and_expect_tx(&full, sizeof bytes);
    copy(tma.with(full), load.partition_S(tiles(_, _, int(blockIdx.y))), load.partition_D(shared));
  }
  __syncthreads();
  Barrier::wait(&full, 0);
#pragma unroll 1
  for (int row = 0; row < kTile; ++row) {
    patches[((blockIdx.x * kTile + row) * gridDim.y + blockIdx.y) * kTile + threadIdx.x] =
        shared(row, threadIdx.x);
  }
}

// The corners are those of cutlass/conv/collective/detail.hpp for a forward convolution.
extern "C" int im2col(const half_t* images, half_t* patches, int n, int c, int w, int h, int s,
                      int r, int stride_w, int stride_h, int dilation_w, int dilation_h,
                      int pad_left, int pad_top, int pad_right, int pad_bottom) {
  const auto tensor = make_tensor(make_gmem_ptr(images), make_shape(make_shape(w, h, n), c),
                                  make_stride(make_stride(c, w * c, h * w * c), _1{}));
  const auto tma = make_im2col_tma_copy(
      SM90_TMA_LOAD_IM2COL{}, tensor, TileLayout{}, make_tuple(-pad_left, -pad_top),
      make_tuple(pad_right - (s - 1) * dilation_w, pad_bottom - (r - 1) * dilation_h),
      make_tuple(pad_left, pad_top), make_tuple(pad_right, pad_bottom),
      make_tuple(stride_w, stride_h), make_tuple(0, 0), make_tuple(dilation_w, dilation_h));
  const dim3 grid(ceil_div(int(size<0>(tma.get_tma_tensor(0))), kTile), ceil_div(c, kTile) * s * r);
  im2col_kernel<<<grid, kTile>>>(tma, patches);
  return cudaGetLastError();
}

template <class Instruction, class A, class B, class C>
__global__ void mma_kernel(const A* a, const B* b, C* c, int n, int k) {
  auto mma = make_tiled_mma(Instruction{});
  auto thread_mma = mma.get_slice(threadIdx.x);
  const auto make_matrix = [](auto* data, auto shape, int pitch) {
    return make_tensor(make_gmem_ptr(data), shape, make_stride(pitch, _1{}));
  };
  Tensor accumulators = partition_fragment_C(mma, Shape<_16, _8>{});
  for (int k_offset = 0; k_offset < k; k_offset += 32) {
    Tensor tile_a = make_matrix(a + 16 * blockIdx.x * k + k_offset, Shape<_16, _32>{}, k);
    Tensor tile_b = make_matrix(b + 8 * blockIdx.y * k + k_offset, Shape<_8, _32>{}, k);
    Tensor fragment_a = thread_mma.partition_fragment_A(tile_a);
    Tensor fragment_b = thread_mma.partition_fragment_B(tile_b);
    copy(DefaultCopy{}, thread_mma.partition_A(tile_a), fragment_a);
    copy(DefaultCopy{}, thread_mma.partition_B(tile_b), fragment_b);
    gemm(mma, fragment_a, fragment_b, accumulators);
  }
  Tensor tile_c = make_matrix(c + 16 * blockIdx.x * n + 8 * blockIdx.y, Shape<_16, _8>{}, n);
  copy(DefaultCopy{}, accumulators, thread_mma.partition_C(tile_c));
}

#define ORACLE(name, Instruction, A, B, C)                                 \
  extern "C" int name(const A* a, const B* b, C* c, int m, int n, int k) { \
    mma_kernel<Instruction><<<dim3(m / 16, n / 8), 32>>>(a, b, c, n, k);   \
    return cudaGetLastError();                                             \
  }

ORACLE(e4m3_mma_sync, SM89_16x8x32_F32E4M3E4M3F32_TN, float_e4m3_t, float_e4m3_t, float)
ORACLE(u8_m16, SM80_16x8x32_S32U8S8S32_TN, uint8_t, int8_t, int32_t)
ORACLE(s8_m16, SM80_16x8x32_S32S8S8S32_TN, int8_t, int8_t, int32_t)
ORACLE(u8_m8, SM80_8x8x16_S32U8S8S32_TN, uint8_t, int8_t, int32_t)
ORACLE(s8_m8, SM75_8x8x16_S32S8S8S32_TN, int8_t, int8_t, int32_t)

__global__ void prefetch_kernel(const char* data, int bytes) {
  SM90_BULK_COPY_G2S::PREFETCH::copy(data, bytes);
}

extern "C" int bulk_prefetch(const char* data, int offset, int bytes) {
  prefetch_kernel<<<1, 1>>>(data + offset, bytes);
  return cudaGetLastError();
}

// From the last block to the first, each reverses the words and adds its index.
__global__ void sum_kernel(int* lock, int* words) {
  cutlass::Barrier::wait_eq(lock, threadIdx.x, 0, gridDim.x - 1 - blockIdx.x);
  const int word = words[63 - threadIdx.x];
  __syncthreads();
  words[threadIdx.x] = word + blockIdx.x;
  cutlass::Barrier::arrive_inc(lock, threadIdx.x, 0);
}

extern "C" int accumulate_serially(int* lock, int* words) {
  sum_kernel<<<5, 64>>>(lock, words);
  return cudaGetLastError();
}
