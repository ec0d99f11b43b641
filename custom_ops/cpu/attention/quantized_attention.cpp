#include "cpu/attention/quantized_attention.h"

#include <array>

#include "cpu/partition.h"

namespace onnxopt::cpu {

static_assert(kKeyBlockSize <= kInt16Block && kMaxHeadSize <= kInt16Block,
              "kKeyBlockSize and kMaxHeadSize must each fit one int16 quantization block");

void QuantizedAttention::quantize_queries(float* queries, int64_t rows) const {
  static constexpr auto kOnes = [] {
    std::array<float, kMaxHeadSize> ones{};
    ones.fill(1);
    return ones;
  }();
  kernels_.quantize_rows(
      {queries, head_size_, rows, head_size_, kOnes.data(), queries, head_size_});
}

void QuantizedAttention::quantize_key_value_block(float* packed_keys, float* packed_values,
                                                  int keys) {
  const int64_t key_panels = ceil_div(keys, kPanelWidth),
                value_panels = ceil_div(head_size_, kPanelWidth);
  kernels_.quantize_panels(packed_keys, key_panels, head_size_, packed_keys, key_scales_);
  kernels_.equalize_panels(packed_values, value_panels, keys, value_absmax_);
  kernels_.quantize_panels(packed_values, value_panels, keys, packed_values, value_scales_);
}

void QuantizedAttention::exponentiate_scores(float* scores, int rows, int keys, float* row_maxima,
                                             float* row_sums) const {
  const int64_t stride = round_up_to_panel(keys);
  kernels_.exponentiate_and_quantize({scores, stride, rows, keys, value_absmax_, scores, stride},
                                     row_maxima, row_sums);
}

SmallGemmArgs QuantizedAttention::make_qk_args(SmallGemmArgs args) const {
  return make_quantized_args(args, key_scales_);
}

SmallGemmArgs QuantizedAttention::make_pv_args(SmallGemmArgs args) const {
  return make_quantized_args(args, value_scales_);
}

SmallGemmArgs QuantizedAttention::make_quantized_args(SmallGemmArgs args,
                                                      const float* scales) const {
  args.k = kernels_.count_words(args.k);
  args.packed_k = kernels_.count_words(args.packed_k);
  args.quantized_kernels = &kernels_;
  args.b_scales = scales;
  return args;
}

}  // namespace onnxopt::cpu
