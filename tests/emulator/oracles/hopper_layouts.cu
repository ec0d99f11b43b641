// A small GEMM in which CuTe chooses every tensor map, descriptor and fragment layout, for
// wgmma's types, swizzles and operand orders. Each function computes c = a b.
#include <cutlass/arch/barrier.h>

#include <cute/tensor.hpp>

using namespace cute;
using Barrier = cutlass::arch::ClusterTransactionBarrier;
constexpr auto kMajorK = GMMA::Major::K;
constexpr auto kMajorMN = GMMA::Major::MN;

template <class Element, class Instruction, class LayoutA, class LayoutB, class TmaA, class TmaB,
          class Output>
__global__ void gemm_kernel(const __grid_constant__ TmaA tma_a, const __grid_constant__ TmaB tma_b,
                            Output* c, int m, int n, int k) {
  __shared__ alignas(1024) Element a_bytes[cosize_v<LayoutA>], b_bytes[cosize_v<LayoutB>];
  __shared__ uint64_t full;
  Tensor shared_a = make_tensor(make_smem_ptr(a_bytes), LayoutA{});
  Tensor shared_b = make_tensor(make_smem_ptr(b_bytes), LayoutB{});
  Tensor global_a = local_tile(tma_a.get_tma_tensor(make_shape(m, k)),
                               product_each(shape(shared_a)), make_coord(blockIdx.x, _));
  Tensor global_b = local_tile(tma_b.get_tma_tensor(make_shape(n, k)),
                               product_each(shape(shared_b)), make_coord(blockIdx.y, _));
  const auto tile = make_shape(size<0>(shared_a), size<0>(shared_b));
  Tensor global_c = local_tile(make_tensor(make_gmem_ptr(c), make_shape(m, n), LayoutRight{}), tile,
                               make_coord(blockIdx.x, blockIdx.y));
  auto load_a = tma_a.get_slice(0);
  auto load_b = tma_b.get_slice(0);
  auto mma = make_tiled_mma(Instruction{});
  auto thread_mma = mma.get_slice(threadIdx.x);
  Tensor accumulators = partition_fragment_C(mma, tile);
  Tensor a = thread_mma.partition_fragment_A(shared_a);
  Tensor b = thread_mma.partition_fragment_B(shared_b);

  if (threadIdx.x == 0) {
    Barrier::init(&full, 1);
    prefetch(tma_b, load_b.partition_S(global_b(_, _, 0)));
  }
  cluster_sync();
  mma.accumulate_ = GMMA::ScaleOut::Zero;
  for (int k_tile = 0; k_tile < size<2>(global_a); ++k_tile) {
    if (threadIdx.x == 0) {
      Barrier::arrive_and_expect_tx(&full, sizeof a_bytes + sizeof b_bytes);
      copy(tma_a.with(full), load_a.partition_S(global_a(_, _, k_tile)),
           load_a.partition_D(shared_a));
      copy(tma_b.with(full), load_b.partition_S(global_b(_, _, k_tile)),
           load_b.partition_D(shared_b));
    }
    Barrier::wait(&full, k_tile % 2);
    if constexpr (!std::is_same_v<typename decltype(a)::value_type, GmmaDescriptor>) {
      copy(thread_mma.partition_A(shared_a), a);
    }
    warpgroup_fence_operand(accumulators);
    warpgroup_arrive();
    CUTE_UNROLL
    for (int k_block = 0; k_block < size<2>(a); ++k_block) {
      gemm(mma, a(_, _, k_block), b(_, _, k_block), accumulators);
      mma.accumulate_ = GMMA::ScaleOut::One;
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(accumulators);
    __syncthreads();
  }
  copy(DefaultCopy{}, accumulators, thread_mma.partition_C(global_c));
}

template <int kTileRows, class Atom, class Element>
auto make_tma_loader(const Element* data, int rows, int k) {
  const auto layout = tile_to_shape(Atom{}, Shape<Int<kTileRows>, Int<128 / sizeof(Element)>>{});
  const auto strides = [&] {
    if constexpr (size<1>(Atom{}) == 8 && stride<0>(get_nonswizzle_portion(Atom{})) == 1) {
      return make_stride(_1{}, rows);
    } else {
      return make_stride(k, _1{});
    }
  }();
  const auto tensor = make_tensor(make_gmem_ptr(data), make_shape(rows, k), strides);
  return std::pair{make_tma_copy(SM90_TMA_LOAD{}, tensor, layout), layout};
}

template <class Element, class AtomA, class AtomB, class Instruction, class Output>
int run_gemm(const Element* a, const Element* b, Output* c, int m, int n, int k) {
  constexpr int kBlockN = size<1>(typename MMA_Traits<Instruction>::Shape_MNK{});
  auto [tma_a, layout_a] = make_tma_loader<64, AtomA>(a, m, k);
  auto [tma_b, layout_b] = make_tma_loader<kBlockN, AtomB>(b, n, k);
  gemm_kernel<Element, Instruction, decltype(layout_a), decltype(layout_b)>
      <<<dim3(m / 64, n / kBlockN), 128>>>(tma_a, tma_b, c, m, n, k);
  return cudaGetLastError();
}

#define ORACLE(name, Element, atom_a, atom_b, ...)                                         \
  extern "C" int name(const Element* a, const Element* b, float* c, int m, int n, int k) { \
    return run_gemm<Element, GMMA::Layout_##atom_a##_Atom<Element>,                        \
                    GMMA::Layout_##atom_b##_Atom<Element>, __VA_ARGS__>(a, b, c, m, n, k); \
  }

// Each distinct operand layout takes seconds to compile, so the kernels share them where they can.
// clang-format off
ORACLE(f16, half_t, K_SW128, K_SW128, SM90_64x64x16_F32F16F16_SS<kMajorK, kMajorK>)
ORACLE(bf16, bfloat16_t, K_SW64, K_SW32, SM90_64x96x16_F32BF16BF16_SS<kMajorK, kMajorK>)
ORACLE(tf32, tfloat32_t, K_INTER, K_SW128, SM90_64x32x8_F32TF32TF32_SS_TN<>)
ORACLE(f16_from_registers_transposed_b, half_t, K_SW128, MN_SW128, SM90_64x128x16_F32F16F16_RS<kMajorK, kMajorMN>)
ORACLE(bf16_from_registers_transposed_b, bfloat16_t, K_SW64, MN_INTER, SM90_64x16x16_F32BF16BF16_RS<kMajorK, kMajorMN>)
ORACLE(f16_transposed_b, half_t, K_SW128, MN_SW128, SM90_64x128x16_F32F16F16_SS<kMajorK, kMajorMN>)
ORACLE(bf16_transposed_b, bfloat16_t, K_SW64, MN_INTER, SM90_64x16x16_F32BF16BF16_SS<kMajorK, kMajorMN>)
ORACLE(f16_transposed_a, half_t, MN_SW64, K_SW128, SM90_64x64x16_F32F16F16_SS<kMajorMN, kMajorK>)
ORACLE(e4m3, float_e4m3_t, K_SW128, K_SW128, SM90_64x64x32_F32E4M3E4M3_SS_TN<>)
// clang-format on

// The instruction reads B's bytes as signed.
extern "C" int u8_wgmma(const uint8_t* a, const uint8_t* b, int32_t* c, int m, int n, int k) {
  using Atom = GMMA::Layout_K_SW128_Atom<uint8_t>;
  return run_gemm<uint8_t, Atom, Atom, SM90_64x64x32_S32U8S8_SS_TN>(a, b, c, m, n, k);
}
