// Indexes the token rows of a tensor that may broadcast, for the CPU and CUDA alike.
#pragma once

#include <stdint.h>

#include "common/inline.h"

namespace onnxopt {

// In rows of a [batch, length, ...] tensor, and 0 along an axis that broadcasts.
struct TokenStrides {
  int64_t sequence_stride, position_stride;

  ONNXOPT_INLINE int64_t get_row(int64_t sequence, int64_t position) const {
    return sequence * sequence_stride + position * position_stride;
  }
};

}  // namespace onnxopt
