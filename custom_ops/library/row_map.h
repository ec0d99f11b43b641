// The rows that a packed tensor holds. schema/packing.py defines them.
#pragma once

#include "library/error.h"

namespace onnxopt {

// The arrays are on the node's device, and only a kernel may read them: a prepared call and a CUDA
// graph serve every mask of a shape.
struct RowMap {
  int64_t batch, length;
  const int32_t* offsets;  // batch + 1: each sequence's first packed row, and then the row count
  const int32_t* starts;   // batch: each sequence's first kept position

  const int32_t* row_count() const { return offsets + batch; }
  int64_t count_kept_rows(int64_t sequence) const {
    return offsets[sequence + 1] - offsets[sequence];
  }

  // For a kernel that indexes a tensor by sequence, whatever a malformed region has wired to it.
  void require_sizes(int64_t tensor_batch, int64_t tensor_length) const {
    require(tensor_batch == batch && tensor_length == length,
            "a packed tensor has batch=", tensor_batch, " and length=", tensor_length,
            ", but the mask has shape [", batch, ", ", length, "]");
  }
};

}  // namespace onnxopt
