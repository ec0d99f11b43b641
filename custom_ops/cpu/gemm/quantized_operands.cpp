#include "cpu/gemm/quantized_operands.h"

namespace onnxopt::cpu {

PackedWeight get_packed_weight(const QuantizedWeight& weight, int64_t columns,
                               int interleave_count) {
  const QuantizedLayout& layout = weight.layout;
  const PanelScales scales{&select_quantized_kernels(layout.format), weight.scales,
                           layout.blocks_per_column()};
  return {weight.values, ElementType::kF32, layout.words_per_column(),
          columns,       interleave_count,  scales};
}

QuantizedRows::QuantizedRows(const RunContext& context, const Arena& arena,
                             const QuantizedKernels* kernels, const float* values, int64_t rows,
                             int64_t features, const float* smoothing_scales)
    : stride_(kernels ? kernels->get_row_length(kernels->count_words(features)) : features),
      copy_(context, arena, kernels ? rows * stride_ : 0),
      data_(kernels ? copy_.data() : values) {
  if (!kernels) return;
  parallel_for_ranges(
      context, rows, ceil_div(kElementsPerTask, features), [&](int64_t row, int64_t end) {
        kernels->quantize_rows({values + row * features, features, end - row, features,
                                smoothing_scales, copy_.data() + row * stride_, stride_});
      });
}

}  // namespace onnxopt::cpu
