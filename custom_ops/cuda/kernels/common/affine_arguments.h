// Arguments of the kernels that quantize an affine8 GEMM's input, shared with the launcher. A
// change here requires a new plan version.
#pragma once

#include "cuda/kernels/common/nhwc_arguments.h"

namespace onnxopt::cuda {

struct alignas(8) ValueRange {
  float min, max;
};

struct AffineArguments {
  const void* input;  // dense rows
  void* output;       // rows padded with zeros to a multiple of kVectorBytes
  int32_t rows;       // of the output
  RowLimit row_limit;
  // A convolution's output includes the padding. `out_height` and `out_width` are its sizes.
  Geometry geometry;

  InputQuantization quantization;        // unless it is dynamic
  InputQuantization* gemm_quantization;  // receives the values that were used
  int32_t* row_sums;                     // of the output, if the weight has zero points

  // A dynamic quantization takes each block's range of the input from an earlier kernel.
  int64_t element_count;
  ValueRange* partial_ranges;
  int32_t partial_count;
};

}  // namespace onnxopt::cuda
