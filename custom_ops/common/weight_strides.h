// Indexes a Linear's weight in any WeightLayout, for the CPU and CUDA alike.
#pragma once

#include <stdint.h>

#include "common/inline.h"

namespace onnxopt {

// In elements, or for a block format in words of consecutive features.
struct WeightStrides {
  int64_t panel_stride, column_stride, feature_stride;
  uint32_t panel_width;

  ONNXOPT_INLINE int64_t get_index(int64_t feature, int64_t column) const {
    const uint32_t column32 = column;  // for a 32-bit division
    return column32 / panel_width * panel_stride + column32 % panel_width * column_stride +
           feature * feature_stride;
  }
};

}  // namespace onnxopt
