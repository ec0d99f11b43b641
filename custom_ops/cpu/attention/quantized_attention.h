// Attention's QK and PV GEMMs in int16. Each operand is quantized in place.
#pragma once

#include "cpu/attention/score_mask.h"
#include "cpu/gemm/small_gemm.h"

namespace onnxopt::cpu {

class QuantizedAttention {
 public:
  // The saving per score grows with the head size, while every query and key must be quantized.
  static bool is_profitable(int64_t rows, int64_t keys, int64_t head_size) {
    return head_size >= 32 && rows * head_size >= 4096 && keys * head_size >= 8192;
  }

  QuantizedAttention(const QuantizedKernels& kernels, int64_t head_size)
      : kernels_(kernels), head_size_(head_size) {}

  void quantize_queries(float* queries, int64_t rows) const;
  void quantize_key_value_block(float* packed_keys, float* packed_values, int keys);
  void exponentiate_scores(float* scores, int rows, int keys, float* row_maxima,
                           float* row_sums) const;

  // Both convert the arguments of a float32 GEMM to those of the equivalent quantized GEMM.
  SmallGemmArgs make_qk_args(SmallGemmArgs args) const;
  SmallGemmArgs make_pv_args(SmallGemmArgs args) const;

 private:
  SmallGemmArgs make_quantized_args(SmallGemmArgs args, const float* scales) const;

  const QuantizedKernels& kernels_;
  int64_t head_size_;
  float key_scales_[kKeyBlockSize], value_scales_[kMaxHeadSize];
  // Each value row's absmax is folded into its softmax weight. Otherwise an outlier row would set
  // the scale for all others, even where its weight is zero.
  float value_absmax_[kKeyBlockSize];
};

}  // namespace onnxopt::cpu
