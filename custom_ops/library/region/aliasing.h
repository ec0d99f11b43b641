// Removes the copies of Concat and Slice, by putting a tensor inside the one that it is part of.
#pragma once

#include "library/region/plan.h"

namespace onnxopt {

// Where a variable is, within the memory of the owner `root`.
struct Alias {
  size_t root;
  int64_t byte_offset;
  int64_t row_stride;  // as in Tensor
};

// Returns an entry for each variable. `calls` must be prepared for `shapes`, with dense tensors.
std::vector<Alias> find_aliases(const RegionGraph& graph, const Shapes& shapes,
                                const PreparedCalls& calls);

}  // namespace onnxopt
