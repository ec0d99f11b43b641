// The addends of a Norm. schema/norm.py defines the stored form.
#pragma once

#include "library/ort/api.h"

namespace onnxopt {

struct Term {
  TermKind kind;
  ElementType element_type;
  IndexType index_type = IndexType::kI64;  // of a lookup: kI32 or kI64

  size_t input_count() const { return kind == TermKind::kLookup ? 2 : 1; }
};

std::vector<Term> read_terms(const NodeInfo& node);

}  // namespace onnxopt
