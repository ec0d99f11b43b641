// The arguments of the ops that only copy bytes.
#pragma once

#include "library/ops/kernel.h"

namespace onnxopt {

// Pitches are in bytes. A source pitch of 0 repeats one row.
struct RowCopy {
  const void* source;
  void* destination;
  int64_t rows, row_bytes;  // at least one
  int64_t source_pitch, destination_pitch;
};

// No two of its destinations overlap.
struct CopyCall {
  std::vector<RowCopy> copies;

  // Omits a copy that is empty, or whose source a region has put at its destination.
  void add(const RowCopy& copy) {
    if (copy.rows && copy.row_bytes && copy.source != copy.destination) copies.push_back(copy);
  }
  void run_on(const RunContext& context, const Kernel<CopyCall>& kernel) const {
    if (!copies.empty()) kernel.run(context, *this);
  }
};

// A non-empty tensor as a matrix, whose rows hold `axis` and all later axes.
struct AxisRows {
  // `row_stride` is as in Tensor, and must be 0 unless `axis` is the last.
  AxisRows(const Shape& shape, size_t axis, ElementType type, int64_t row_stride = 0)
      : count(count_elements({shape.begin(), shape.begin() + axis})),
        index_bytes(count_bytes({shape.begin() + axis + 1, shape.end()}, get_element_size(type))),
        pitch(count_elements({resolve_stride(row_stride, shape[axis]), index_bytes})) {}

  int64_t count;
  int64_t index_bytes;  // per index of `axis`
  int64_t pitch;
};

// The specs whose Call is a CopyCall.
#define ONNXOPT_FOR_EACH_COPY_SPEC(X) \
  X(ConcatSpec) X(SliceSpec) X(ViewSpec) X(DynamicViewSpec) X(PrependTokensSpec)

}  // namespace onnxopt
