// GroupNorm's microkernels. The table exists once per ISA.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// Per column: its rounded mean, and the sums of the deviations from that and of their squares.
struct ColumnMoments {
  float *centers, *sums, *square_sums;
};

// Column i becomes (x - centers[i]) * scales[i] + biases[i].
struct ColumnTransform {
  float *centers, *scales, *biases;
};

// All per-column arrays, and the rows of `dst`, are padded to whole panels.
struct GroupNormKernels {
  void (*compute_moments)(const MatrixView&, const ColumnMoments&);
  void (*transform_columns)(const MatrixView&, const ColumnTransform&, float* dst);
};

}  // namespace onnxopt::cpu
