// Validates Embedding. schema/embedding.py defines it.
#pragma once

#include "library/ops/formats.h"
#include "schema_attributes.h"

namespace onnxopt {

struct EmbeddingCall {
  int64_t rows;  // at least one
  const void* indices;
  const void* scales;  // of a block format, on the node's device, as are the zero points
  const void* zero_points;
  void* output;  // rows x features
};

struct EmbeddingSpec : EmbeddingAttributes {
  using Call = EmbeddingCall;

  // Both are in host memory, as GemmWeight describes.
  std::span<const std::byte> weight;
  BlockWeight block_weight;  // of a block format
  WeightStrides strides;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
