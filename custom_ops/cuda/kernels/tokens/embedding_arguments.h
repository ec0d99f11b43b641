// Arguments of the Embedding kernel, shared with the launcher. A change needs a new plan version.
#pragma once

#include "common/weight_strides.h"

namespace onnxopt::cuda {

// As in EmbeddingCall.
struct EmbeddingArguments {
  const void* weight;
  const void* indices;
  const void* scales;
  const void* zero_points;
  void* output;
  WeightStrides strides, scale_strides;
  int32_t vocabulary_size, features;
  int32_t log2_block_size;
  uint32_t blocks_per_row;
  float scale;
  bool is_in_panels;  // which changes the order of a word's 4-bit values
};

}  // namespace onnxopt::cuda
