// GatherRows' kernel arguments, shared with the launcher. A change requires a new plan version.
#pragma once

#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda {

// As in GatherRowsCall.
struct GatherRowsArguments {
  const int32_t* indices;
  const void* input;
  void* output;
  FastDivisor row_size;  // in accesses of `access_bytes`: 2 or kVectorBytes
  FastDivisor blocks_per_item;
  int32_t row_count, index_count;
  int32_t access_bytes;
};

}  // namespace onnxopt::cuda
