// Prepares the operands of a Linear or Conv in Format::kAffine8.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/microkernels/affine_table.h"
#include "library/ops/formats.h"

namespace onnxopt::cpu {

// Reads the stored values in place, and owns the tables that the microkernels read beside them.
class AffineWeight {
 public:
  template <class Spec>
  AffineWeight(const Arena& arena, const Spec& spec)
      : AffineWeight(arena, spec.quantized_weight, spec.input_scale, spec.input_zero_point) {}

  // `columns` is the width of each interleaved matrix.
  PackedWeight get_packed_weight(int64_t columns, int interleave_count = 1) const;

  // The node's scale and zero point, or else those that DynamicQuantizeLinear gives `input`.
  AffineInput get_input_parameters(const RunContext& context, const float* input,
                                   int64_t count) const;

 private:
  AffineWeight(const Arena& arena, const QuantizedWeight& weight, float input_scale,
               int input_zero_point);
  void fill_table(int64_t panel, AffinePanelHeader header, bool has_block_sums);

  const AffineKernels& kernels_ = select_affine_kernels();
  QuantizedWeight weight_;
  float input_scale_;
  int input_zero_point_;
  int64_t block_count_;  // of a column; 0 if the kernels have no bounds
  int64_t table_words_;  // of a panel
  Buffer tables_;
};

}  // namespace onnxopt::cpu
