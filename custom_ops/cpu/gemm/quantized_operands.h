// Converts both operands of a quantized GEMM to the form that Gemm takes.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/parallel.h"
#include "library/ops/formats.h"

namespace onnxopt::cpu {

// Returns a view of an int16 or int8 weight. `columns` is the width of each interleaved matrix.
PackedWeight get_packed_weight(const QuantizedWeight& weight, int64_t columns,
                               int interleave_count = 1);

// Contiguous rows, quantized in parallel into workspace memory. If `kernels` is null, a view of the
// float rows.
class QuantizedRows {
 public:
  QuantizedRows(const RunContext& context, const Arena& arena, const QuantizedKernels* kernels,
                const float* values, int64_t rows, int64_t features, const float* smoothing_scales);

  const float* data() const { return data_; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  FloatWorkspace copy_;
  const float* data_;
};

}  // namespace onnxopt::cpu
