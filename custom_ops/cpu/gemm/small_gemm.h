// Single-threaded GEMM on operands that are already in cache.
#pragma once

#include "cpu/microkernels/prefetch_queue.h"
#include "cpu/microkernels/quantized_table.h"

namespace onnxopt::cpu {

// Prefetches upcoming matrices a few cache lines at a time, between tiles. Short rows with a large
// stride defeat the hardware prefetcher; contiguous matrices are left to it.
class Prefetcher {
 public:
  void clear() { queue_.begin = queue_.end = 0; }
  void add(const MatrixView& matrix);
  // Spreads the added matrices over GEMMs with `mac_count` multiply-accumulates in total.
  void set_rate(int64_t mac_count);
  void advance(int64_t mac_count);
  // For microkernels that prefetch between their own tiles, instead of advance().
  PrefetchQueue* get_queue() { return &queue_; }

 private:
  PrefetchQueue queue_;
  float bytes_per_mac_ = 0;
  int64_t pending_bytes_ = 0;
};

// C = A @ B, or C += A @ B.
struct SmallGemmArgs {
  const float* a;
  int64_t lda;
  const float* packed_b;
  int64_t packed_k;  // rows per panel of B; at least k
  float* c;          // rows are padded to whole panels
  int64_t ldc;
  int64_t m, k, n;
  bool should_accumulate;
  const float* output_scale = nullptr;  // null for none
  // For quantized operands with a single block. `k` and `packed_k` then count 32-bit words.
  const QuantizedKernels* quantized_kernels = nullptr;
  const float* b_scales = nullptr;
};

void run_small_gemm(const BaseKernels& kernels, const SmallGemmArgs& gemm, Prefetcher& prefetcher);

}  // namespace onnxopt::cpu
