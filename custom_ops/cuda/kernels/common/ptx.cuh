// Wrappers for all inline PTX. Shared memory addresses are 32-bit, as in the instructions.
#pragma once

#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

namespace onnxopt::cuda {

// Element types as raw bits. Including CUDA's 16-bit headers would double the compile time.
struct F32 {
  using Bits = uint32_t;
};
struct F16 {
  using Bits = uint16_t;
};
struct BF16 {
  using Bits = uint16_t;
};
struct E4M3 {
  using Bits = uint8_t;
};
// As a GEMM's input type, these multiply an int8 weight. S8 has block scales, and U8 a zero point.
struct U8 {
  using Bits = uint8_t;
};
struct S8 {
  using Bits = int8_t;
};

template <class Type>
constexpr int kSizeOf = sizeof(typename Type::Bits);
template <>
inline constexpr int kSizeOf<void> = 0;
template <class A, class B>
constexpr bool kIsSame = false;
template <class A>
constexpr bool kIsSame<A, A> = true;

// sm_75 has no cp.async, and its tensor cores have no TF32 or bfloat16.
inline constexpr bool kIsTuring =
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
    true;
#else
    false;
#endif

template <class Type>
constexpr bool kHasMma = !kIsTuring || !(kIsSame<Type, F32> || kIsSame<Type, BF16>);

namespace ptx {

// ---- Conversions and arithmetic

template <class Type>
DEVICE float cvt_to_f32(typename Type::Bits bits) {
  if constexpr (kIsSame<Type, F16>) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  } else {
    return __uint_as_float(kIsSame<Type, BF16> ? uint32_t{bits} << 16 : bits);
  }
}

template <class Type>
DEVICE uint32_t cvt_to_16x2(float low, float high) {
  static_assert(kIsSame<Type, F16> || kIsSame<Type, BF16>, "Type must be F16 or BF16");
  uint32_t pair;
  if constexpr (kIsTuring && kIsSame<Type, F16>) {
    asm("{\n.reg .f16 low, high;\ncvt.rn.f16.f32 low, %1;\ncvt.rn.f16.f32 high, %2;\n"
        "mov.b32 %0, {low, high};\n}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else if constexpr (kIsTuring) {
    constexpr auto round_to_nearest_even = [](float value) {
      const uint32_t bits = __float_as_uint(value);
      return isnan(value) ? 0x7fffffff : bits + 0x7fff + (bits >> 16 & 1);
    };
    pair = __byte_perm(round_to_nearest_even(low), round_to_nearest_even(high), 0x7632);
  } else if constexpr (kIsSame<Type, F16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Converts four values. Out-of-range values, including infinities, saturate.
DEVICE uint32_t cvt_to_e4m3x4(const float* values) {
  uint16_t pairs[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i])
        : "f"(values[2 * i + 1]), "f"(values[2 * i]));
  }
  return __byte_perm(pairs[0], pairs[1], 0x5410);
}

// Tensor cores truncate a float32's low 13 bits, which would bias every result towards zero.
// Without TF32 tensor cores, the value keeps all of its bits.
DEVICE uint32_t cvt_rna_tf32(float value) {
  uint32_t bits = __float_as_uint(value);
  if constexpr (kHasMma<F32>) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// (value & mask) | bits. The compiler uses two instructions for that if both are constants.
DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

DEVICE uint32_t sub_f16x2(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE uint32_t mul_f16x2(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE float ex2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Accurate to 2 ulp over the full range.
DEVICE float div_full(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// IEEE-rounded for a positive `b` and a quotient from 2^-30 to 2^30; smaller ones stay small. This
// is div.rn without its range check and subroutine. All but four instructions depend only on `b`.
DEVICE float div_rounded(float a, float b) {
  const float factor = b < 0x1p-60f ? 0x1p90f : b > 0x1p60f ? 0x1p-90f : 1;
  a = __fmul_rn(a, factor), b = __fmul_rn(b, factor);
  const float estimate = rcp_approx(b),
              reciprocal = fmaf(fmaf(-b, estimate, 1), estimate, estimate);
  const float quotient = __fmul_rn(a, reciprocal);
  return fmaf(fmaf(-b, quotient, a), reciprocal, quotient);
}

// Unlike fmaxf and fminf, these propagate NaN.
DEVICE float max_nan(float a, float b) {
  if constexpr (kIsTuring) return a > b || isnan(a) ? a : b;
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_nan(float a, float b) {
  if constexpr (kIsTuring) return a < b || isnan(a) ? a : b;
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Stops the compiler from moving a value's computation or use across this point.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)); }
DEVICE void fence_operand(const char*& pointer) { asm volatile("" : "+l"(pointer)); }

// ---- Programmatic dependent launch (PDL)

DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the previous kernel, then lets the next one launch. Before this call, a kernel may read
// only load-time constants and the row map, and must not write global memory.
DEVICE void pdl_wait_and_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  griddepcontrol_launch_dependents();
}

// ---- Global memory

inline constexpr int kPrefetchL2Bytes = 64;  // L2 fills a pair of sectors at a time

DEVICE void prefetch_global_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// With a run-time row stride, the compiler would split a vector's assignment into 32-bit stores.
template <int kCount>
DEVICE void st_global(void* address, const uint32_t (&words)[kCount]) {
  if constexpr (kCount == 1) {
    *static_cast<uint32_t*>(address) = words[0];
  } else if constexpr (kCount == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    static_assert(kCount % 4 == 0, "kCount must be 1, 2 or a multiple of 4");
    UNROLL for (int i = 0; i < kCount; i += 4) {
      asm volatile(
          "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(static_cast<uint32_t*>(address) + i),
          "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
          : "memory");
    }
  }
}

// For data that is read once. Being volatile, these stay on their side of the PDL wait.
DEVICE void ld_streaming(uint32_t (&words)[4], const void* address) {
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

// Out of bounds, it returns zeros and does not read `address`.
DEVICE uint4 ld_chunk(const void* address, bool is_in_bounds) {
  uint32_t words[4] = {};
  if (is_in_bounds) ld_streaming(words, address);
  return {words[0], words[1], words[2], words[3]};
}

#define LD_BITS(space, ...)                                                                        \
  uint32_t bits;                                                                                   \
  if constexpr (kBytes == 1) asm volatile("ld." space ".u8 %0, [%1];" : "=r"(bits) : __VA_ARGS__); \
  if constexpr (kBytes == 2)                                                                       \
    asm volatile("ld." space ".u16 %0, [%1];" : "=r"(bits) : __VA_ARGS__);                         \
  if constexpr (kBytes == 4)                                                                       \
    asm volatile("ld." space ".u32 %0, [%1];" : "=r"(bits) : __VA_ARGS__);                         \
  return bits

// Both zero-extend a value of 1, 2 or 4 bytes.
template <int kBytes>
DEVICE uint32_t ld_global_bits(const void* address) {
  LD_BITS("global", "l"(address));
}

template <int kBytes>
DEVICE uint32_t ld_shared_bits(uint32_t address) {
  LD_BITS("shared", "r"(address) : "memory");
}
#undef LD_BITS

// Relaxed accesses go to L2, and are atomic per 32-bit word.
DEVICE void ld_relaxed(uint32_t (&words)[4], const void* address) {
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address)
               : "memory");
}

DEVICE void st_relaxed(void* address, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(word) : "memory");
}

DEVICE uint64_t ld_relaxed(const uint64_t* address) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void st_relaxed_b64(uint64_t* address, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Returns the previous value.
DEVICE uint64_t atom_add_acq_rel(uint64_t* address, uint64_t value) {
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %0;"
               : "+l"(value)
               : "l"(address)
               : "memory");
  return value;
}

// ---- Shared memory

DEVICE uint32_t get_dynamic_smem_address() {
  extern __shared__ __align__(1024) uint8_t shared_memory[];  // the 128-byte swizzle's period
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory));
}

template <int kCount>
DEVICE void st_shared(uint32_t address, const float* values) {
  if constexpr (kCount == 2) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(values[0]), "f"(values[1])
                 : "memory");
  } else {
    static_assert(kCount == 4, "kCount must be 2 or 4");
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(values[0]),
                 "f"(values[1]), "f"(values[2]), "f"(values[3])
                 : "memory");
  }
}

DEVICE void st_shared(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

#define LD_SHARED(space)                                                              \
  if constexpr (kCount == 2) {                                                        \
    asm volatile("ld." space ".v2.f32 {%0, %1}, [%2];"                                \
                 : "=f"(values[0]), "=f"(values[1])                                   \
                 : "r"(address)                                                       \
                 : "memory");                                                         \
  } else {                                                                            \
    asm volatile("ld." space ".v4.f32 {%0, %1, %2, %3}, [%4];"                        \
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3]) \
                 : "r"(address)                                                       \
                 : "memory");                                                         \
  }

template <int kCount, bool kIsClusterWide>
DEVICE void ld_shared(float* values, uint32_t address) {
  static_assert(kCount == 2 || kCount == 4, "kCount must be 2 or 4");
  if constexpr (kIsClusterWide) {
    LD_SHARED("shared::cluster")
  } else {
    LD_SHARED("shared")
  }
}
#undef LD_SHARED

DEVICE void st_shared_b32(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE uint32_t ld_shared_b32(uint32_t address) { return ld_shared_bits<4>(address); }

// Barrier 0 is __syncthreads().
DEVICE void bar_sync(int id, int thread_count) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
}

DEVICE void bar_arrive(int id, int thread_count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(thread_count) : "memory");
}

// ---- cp.async, ldmatrix, mma.sync

// Copies 16 bytes, synchronously on sm_75. Out of bounds, it zero-fills and does not read `source`.
DEVICE void cp_async(uint32_t destination, const void* source, bool is_in_bounds) {
  if constexpr (kIsTuring) return st_shared(destination, ld_chunk(source, is_in_bounds));
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
               "l"(source), "r"(is_in_bounds ? 16 : 0)
               : "memory");
}

// The same for 4 bytes, from sm_80 on.
DEVICE void cp_async_word(uint32_t destination, const void* source, bool is_in_bounds) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination), "l"(source),
               "r"(is_in_bounds ? 4 : 0)
               : "memory");
}

DEVICE void cp_async_commit_group() {
  if constexpr (!kIsTuring) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPendingGroups>
DEVICE void cp_async_wait_group() {
  if constexpr (!kIsTuring)
    asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void ldmatrix_x4(uint32_t (&values)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(address)
               : "memory");
}

DEVICE void ldmatrix_x4_trans(uint32_t (&values)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(address)
               : "memory");
}

#define MMA(shape, type)                                                              \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

#define INTEGER_MMA(type)                                                                  \
  if constexpr (kIsTuring) {                                                               \
    UNROLL for (int i = 0; i < 4; ++i) {                                                   \
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." type                            \
                   ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"                               \
                   : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])                            \
                   : "r"(a[i]), "r"(b[i / 2]));                                            \
    }                                                                                      \
  } else {                                                                                 \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
                 ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));      \
  }

// d += a * b for one warp, with M = 16, N = 8 and 32 bytes of K. Each thread holds four of d.
template <class Type>
DEVICE void mma(int32_t* d, const uint32_t* a, const uint32_t* b) {
  if constexpr (kIsSame<Type, U8>) {
    INTEGER_MMA("u8")
  } else {
    INTEGER_MMA("s8")
  }
}
#undef INTEGER_MMA

template <class Type>
DEVICE void mma(float* d, const uint32_t* a, const uint32_t* b) {
  static_assert(kHasMma<Type>, "this GPU's tensor cores do not multiply Type");
  if constexpr (kIsSame<Type, F16> && kIsTuring) {
    UNROLL for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
  }
  if constexpr (kIsSame<Type, F16> && !kIsTuring) MMA("m16n8k16", "f16");
  if constexpr (kIsSame<Type, BF16>) MMA("m16n8k16", "bf16");
  if constexpr (kIsSame<Type, F32>) MMA("m16n8k8", "tf32");
  if constexpr (kIsSame<Type, E4M3>) MMA("m16n8k32", "e4m3");
}
#undef MMA

// ---- sm_90: clusters, mbarriers, TMA

// True in one lane of a converged warp. The compiler then knows that one thread runs the branch.
DEVICE bool elect_one() {
  uint32_t is_elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(is_elected));
  return is_elected;
}

// Maps a local shared memory address to that of the cluster's block `rank`.
DEVICE uint32_t mapa(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Relaxed, because a releasing arrive would emit a GPU-scope fence. See fence_release_cluster.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory");
}

// Makes this thread's shared memory writes visible to the cluster after the next cluster_sync.
DEVICE void fence_release_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

DEVICE void mbarrier_init(uint32_t barrier, int arrival_count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrival_count)
               : "memory");
}

// Makes new mbarriers visible to the cluster and to TMA, once a barrier follows.
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_cluster(uint32_t barrier, uint32_t rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mapa(barrier, rank))
               : "memory");
}

DEVICE void mbarrier_arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the phase with this parity to complete. On a new barrier, parity 1 passes at once.
DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred over;\nRETRY:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
      "@!over bra RETRY;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// `address` and `bytes` are multiples of 16.
DEVICE void bulk_prefetch_l2(const void* address, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
}

DEVICE void tma_prefetch_to_l2(const void* map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(x),
               "r"(y)
               : "memory");
}

DEVICE void tma_load(uint32_t destination, uint32_t barrier, const void* map, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(x), "r"(y)
      : "memory");
}

// Writes the box, and signals the barrier, at the same addresses in each block of `block_mask`.
DEVICE void tma_load_multicast(uint32_t destination, uint32_t barrier, const void* map, int x,
                               int y, uint16_t block_mask) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(x), "r"(y), "h"(block_mask)
      : "memory");
}

// The 3D forms, where `z` is the batch index.
DEVICE void tma_load(uint32_t destination, uint32_t barrier, const void* map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void tma_load_multicast(uint32_t destination, uint32_t barrier, const void* map, int x,
                               int y, int z, uint16_t block_mask) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(block_mask)
      : "memory");
}

// Loads the filter tap at (tap_x, tap_y) for each window of a box. The first window's origin is (x,
// y).
DEVICE void tma_load_im2col(uint32_t destination, uint32_t barrier, const void* map, int channel,
                            int x, int y, int batch, uint16_t tap_x, uint16_t tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(destination),
      "l"(map), "r"(barrier), "r"(channel), "r"(x), "r"(y), "r"(batch), "h"(tap_x), "h"(tap_y)
      : "memory");
}

// ---- sm_90a: warpgroups

template <int kRegisters>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Makes this thread's writes to shared memory visible to wgmma, once a barrier follows.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPendingGroups>
DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// A matrix descriptor for 128-byte rows with the 128-byte swizzle. Its fields count 16-byte units,
// so adding n advances it by 16 * n bytes. `panel_bytes` is the stride between the 64-column panels
// of an N-major operand, and is unused for a K-major one.
DEVICE uint64_t make_wgmma_descriptor(uint32_t address, uint64_t panel_bytes = 16) {
  constexpr uint64_t kEightRowStride = 8 * 128 / 16, kSwizzle128 = 1;
  return (address & 0x3ffff) >> 4 | panel_bytes / 16 << 16 | kEightRowStride << 32 |
         kSwizzle128 << 62;
}

// An asm statement must list each of up to 128 accumulators, as an operand and by number.
// clang-format off
#define ACC4(i) ACC(d[i]), ACC(d[i + 1]), ACC(d[i + 2]), ACC(d[i + 3])
#define ACC16(i) ACC4(i), ACC4(i + 4), ACC4(i + 8), ACC4(i + 12)
#define ACC32(i) ACC16(i), ACC16(i + 16)
#define ACC64(i) ACC32(i), ACC32(i + 32)
#define REGS10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define REGS30 REGS10() REGS10(1) REGS10(2)
#define REGS60 REGS30 REGS10(3) REGS10(4) REGS10(5)
#define REGS90 REGS60 REGS10(6) REGS10(7) REGS10(8)
#define REGS120 REGS90 REGS10(9) REGS10(10) REGS10(11)
#define WGMMA_TYPED(shape, type, flags, names, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" names \
               ", 1, 1, 1" flags ";" : __VA_ARGS__ : "l"(a), "l"(b) : "memory")
#define WGMMA_EACH_N                                                                                     \
  static_assert(kN % 32 == 0 && (kN <= 128 || kN == 192 || kN == 256), "kN must be 32, 64, 96, 128, 192 or 256"); \
  WGMMA(32, REGS10() "%10,%11,%12,%13,%14,%15}, %16, %17", ACC16(0))                                     \
  WGMMA(64, REGS30 "%30,%31}, %32, %33", ACC32(0))                                                       \
  WGMMA(96, REGS30 REGS10(3) "%40,%41,%42,%43,%44,%45,%46,%47}, %48, %49", ACC32(0), ACC16(32))          \
  WGMMA(128, REGS60 "%60,%61,%62,%63}, %64, %65", ACC64(0))                                              \
  WGMMA(192, REGS90 "%90,%91,%92,%93,%94,%95}, %96, %97", ACC64(0), ACC32(64))                           \
  WGMMA(256, REGS120 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129", ACC64(0), ACC64(64))

#define ACC "+r"
#define WGMMA(n, names, ...)                                                                \
  if constexpr (kN == n) asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.u8.s8 {" names \
                                      ", 1;" : __VA_ARGS__ : "l"(a), "l"(b) : "memory");

// Issues d += a * b for one warpgroup, with M = 64, N = kN and 32 bytes of K.
template <class Type, int kN>
DEVICE void wgmma(int32_t (&d)[kN / 2], uint64_t a, uint64_t b) {
  static_assert(kIsSame<Type, U8>, "integer accumulators require a Type of U8");
  WGMMA_EACH_N
}
#undef ACC
#undef WGMMA

#define ACC "+f"
#define WGMMA(n, ...)                                                                               \
  if constexpr (kN == n) {                                                                          \
    if constexpr (kIsSame<Type, F16>) WGMMA_TYPED("m64n" #n "k16", "f16", ", 0, 0", __VA_ARGS__);   \
    if constexpr (kIsSame<Type, BF16>) WGMMA_TYPED("m64n" #n "k16", "bf16", ", 0, 0", __VA_ARGS__); \
    if constexpr (kIsSame<Type, F32>) WGMMA_TYPED("m64n" #n "k8", "tf32", "", __VA_ARGS__);         \
    if constexpr (kIsSame<Type, E4M3>) WGMMA_TYPED("m64n" #n "k32", "e4m3", "", __VA_ARGS__);       \
  }

template <class Type, int kN>
DEVICE void wgmma(float (&d)[kN / 2], uint64_t a, uint64_t b) {
  WGMMA_EACH_N
}

#define WGMMA_16BIT(shape, operands, ...)                                                                           \
  if constexpr (kIsSame<Type, F16>) asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" operands : __VA_ARGS__ : "memory"); \
  if constexpr (kIsSame<Type, BF16>) asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 {" operands : __VA_ARGS__ : "memory");

// Issues d = a * b, for 16-bit types.
template <class Type, int kN>
DEVICE void wgmma_zero_init(float (&d)[kN / 2], uint64_t a, uint64_t b) {
  static_assert(kSizeOf<Type> == 2 && (kN == 64 || kN == 128),
                "requires a 16-bit Type and kN of 64 or 128");
  if constexpr (kN == 64) {
    WGMMA_16BIT("m64n64k16", REGS30 "%30,%31}, %32, %33, 0, 1, 1, 0, 0;", ACC32(0) : "l"(a), "l"(b))
  } else {
    WGMMA_16BIT("m64n128k16", REGS60 "%60,%61,%62,%63}, %64, %65, 0, 1, 1, 0, 0;", ACC64(0) : "l"(a), "l"(b))
  }
}

// Issues d += a * b with an N-major `b`, for 16-bit types.
template <class Type, int kN>
DEVICE void wgmma_trans_b(float (&d)[kN / 2], uint64_t a, uint64_t b) {
  static_assert(kSizeOf<Type> == 2 && (kN == 64 || kN == 128),
                "requires a 16-bit Type and kN of 64 or 128");
  if constexpr (kN == 64) {
    WGMMA_16BIT("m64n64k16", REGS30 "%30,%31}, %32, %33, 1, 1, 1, 0, 1;", ACC32(0) : "l"(a), "l"(b))
  } else {
    WGMMA_16BIT("m64n128k16", REGS60 "%60,%61,%62,%63}, %64, %65, 1, 1, 1, 0, 1;", ACC64(0) : "l"(a), "l"(b))
  }
}

// Issues d += a * b with M = N = 64 and K = 16. `a` is in registers, in mma.sync's layout, and `b`
// describes an N-major tile in shared memory.
template <class Type>
DEVICE void wgmma_rs(float* d, const uint32_t (&a)[4], uint64_t b) {
  static_assert(kSizeOf<Type> == 2, "Type must be F16 or BF16");
  WGMMA_16BIT("m64n64k16", REGS30 "%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;",
               ACC32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}
// clang-format on

}  // namespace ptx
}  // namespace onnxopt::cuda
