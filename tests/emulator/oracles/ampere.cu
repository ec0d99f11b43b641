// CUTLASS's multistage GEMM: cp.async, ldmatrix and mma.sync. Each function computes c = a b.
#include <cutlass/gemm/device/gemm.h>

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class Element, class LayoutB, int kMmaK = 32 / sizeof(Element)>
int run_gemm(const Element* a, const Element* b, float* c, int m, int n, int k) {
  constexpr int kBlockK = 64 / sizeof(Element);
  using Gemm = cutlass::gemm::device::Gemm<
      Element, RowMajor, Element, LayoutB, float, RowMajor, float, cutlass::arch::OpClassTensorOp,
      cutlass::arch::Sm80, GemmShape<64, 64, kBlockK>, GemmShape<32, 32, kBlockK>,
      GemmShape<16, 8, kMmaK>, cutlass::epilogue::thread::LinearCombination<float, 4>,
      cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3>;
  const int b_stride = std::is_same_v<LayoutB, RowMajor> ? n : k;
  return static_cast<int>(Gemm{}({{m, n, k}, {a, k}, {b, b_stride}, {c, n}, {c, n}, {1, 0}}));
}

#define ORACLE(name, Element, ...)                                                         \
  extern "C" int name(const Element* a, const Element* b, float* c, int m, int n, int k) { \
    return run_gemm<Element, __VA_ARGS__>(a, b, c, m, n, k);                               \
  }

ORACLE(f16, cutlass::half_t, ColumnMajor)
ORACLE(bf16_transposed_b, cutlass::bfloat16_t, RowMajor)
ORACLE(tf32, float, ColumnMajor)
ORACLE(f16_k8, cutlass::half_t, ColumnMajor, 8)

// Copies the even threads' words through shared memory, and zero-fills the others.
__global__ void copy_kernel(int* words) {
  __shared__ int shared[32];
  cutlass::arch::cp_async_zfill<4, cutlass::arch::CacheOperation::Always>(
      shared + threadIdx.x, words + threadIdx.x, threadIdx.x % 2 == 0);
  cutlass::arch::cp_async_fence();
  cutlass::arch::cp_async_wait<0>();
  words[threadIdx.x] = shared[threadIdx.x];
}

extern "C" int copy_even_words(int* words) {
  copy_kernel<<<1, 32>>>(words);
  return cudaGetLastError();
}
