// The mean and variance of a row, for Norm and for the input norm of the few-row GEMM.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

struct RowStatistics {
  float mean, mean_error;  // zero unless the mean is subtracted
  float square_sum, variance;

  DEVICE float center(float value) const { return value - mean - mean_error; }
};

// `for_each_value(visit)` calls `visit(value, is_valid)` on the thread's part of the row, in which
// invalid values are zero. `reduce(pair, pass)` sums two values over the row's threads.
template <int kFeatures, bool kSubtractsMean, class ForEachValue, class Reduce>
DEVICE RowStatistics compute_row_statistics(ForEachValue for_each_value, Reduce reduce) {
  float mean = 0;
  if constexpr (kSubtractsMean) {
    float row_sum[2] = {};
    for_each_value([&](float value, bool) { row_sum[0] += value; });
    reduce(row_sum, 0);
    mean = row_sum[0] * (1.f / kFeatures);
  }

  // Far from zero, the mean's rounding error matters. The sum of the deviations recovers it.
  float moments[2] = {};
  for_each_value([&](float value, bool is_valid) {
    const float deviation = is_valid ? value - mean : 0;
    moments[0] = fmaf(deviation, deviation, moments[0]);
    if constexpr (kSubtractsMean) moments[1] += deviation;
  });
  reduce(moments, 1);
  const float mean_error = kSubtractsMean ? moments[1] * (1.f / kFeatures) : 0;
  return {mean, mean_error, moments[0],
          ptx::max_nan(moments[0] * (1.f / kFeatures) - mean_error * mean_error, 0)};
}

}  // namespace onnxopt::cuda
