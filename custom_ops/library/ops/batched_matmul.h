// Validates BatchedMatMul. schema/batched_matmul.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

// GEMM b reads dense matrix b, or the one that `batch_broadcast` maps b to.
struct BatchedMatrix {
  const void* data;
  std::optional<StridedLayout> batch_broadcast;
};

struct BatchedMatMulCall {
  int64_t batch, rows, columns;  // at least one
  int64_t gemm_k;                // may be zero
  BatchedMatrix left;            // rows x gemm_k
  BatchedMatrix right;           // gemm_k x columns, or its transpose
  EpilogueOperands operands;     // only tensors: batch x rows x columns
  void* output;
};

struct BatchedMatMulSpec : BatchedMatMulAttributes {
  using Call = BatchedMatMulCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
