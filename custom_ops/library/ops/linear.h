// Validates Linear. schema/linear.py defines it.
#pragma once

#include "library/ops/formats.h"
#include "schema_attributes.h"

namespace onnxopt {

struct LinearCall {
  int64_t rows;   // at least one
  Operand input;  // rows x in_features
  // A column or a gate's bias has out_features values, and a tensor has rows x out_features.
  EpilogueOperands operands;
  void* output;  // rows x out_features
  CallStrides strides = {};
};

struct LinearSpec : LinearAttributes, GemmWeight {
  using Call = LinearCall;

  // One epilogue op has a GEMM operand, and the panels of the two GEMMs alternate in the weight.
  bool is_gated;
  // With `input_norm`: the scale, then any bias, in the memory of the node's device.
  const float* norm_parameters;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;

  // For a gated node, `n` counts the columns of all panels as they are stored.
  int64_t get_weight_index(int64_t k, int64_t n) const {
    return get_weight_strides(weight_layout, in_features, out_features).get_index(k, n);
  }
};

}  // namespace onnxopt
