// Validates Pool. schema/pool.py defines it.
#pragma once

#include "library/ops/kernel.h"
#include "schema_attributes.h"

namespace onnxopt {

struct PoolSpec : PoolAttributes {
  using Call = SpatialCall;

  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;

  bool is_global() const {
    return kind == PoolKind::kGlobalMax || kind == PoolKind::kGlobalAverage;
  }
};

}  // namespace onnxopt
