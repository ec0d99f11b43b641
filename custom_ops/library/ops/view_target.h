// The axes of a View's output. schema/view.py defines the stored form.
#pragma once

#include "library/ort/api.h"

namespace onnxopt {

struct ViewAxis {
  ViewAxisKind kind;
  int64_t value;
};

std::vector<ViewAxis> read_target(const NodeInfo& node);

}  // namespace onnxopt
