#include "library/tensor.h"

#include <algorithm>

namespace onnxopt {

int64_t count_elements(const Shape& shape) { return count_bytes(shape, 1); }

int64_t count_bytes(const Shape& shape, int element_size) {
  int64_t count = element_size;
  for (int64_t size : shape) {
    if (__builtin_mul_overflow(count, size, &count)) {
      throw_error("shape ", shape, " has too many elements");
    }
  }
  return count;
}

void broadcast_with(Shape& shape, const Shape& other) {
  if (other.size() > shape.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  auto size = shape.end() - other.size();
  for (int64_t other_size : other) {
    if (*size == 1) {
      *size = other_size;
    } else if (other_size != 1 && other_size != *size) {
      throw_error("shape ", other, " does not broadcast with ", shape);
    }
    ++size;
  }
}

std::optional<StridedLayout> make_broadcast_layout(const Shape& source, const Shape& target) {
  if (count_elements(source) == count_elements(target)) return std::nullopt;
  StridedLayout layout;
  int64_t dense_stride = 1;
  for (size_t from_end = 1; from_end <= target.size(); ++from_end) {
    const int64_t size = target[target.size() - from_end];
    const int64_t source_size = from_end <= source.size() ? source[source.size() - from_end] : 1;
    const int64_t stride = source_size == size ? dense_stride : 0;
    dense_stride *= source_size;
    if (size == 1 && from_end > 1) continue;
    const int inner = layout.rank - 1;
    if (inner > 0 && stride == layout.strides[inner] * layout.sizes[inner]) {
      layout.sizes[inner] *= size;
      continue;
    }
    require(layout.rank < StridedLayout::kMaxRank, "cannot broadcast ", source, " to ", target,
            " with at most ", StridedLayout::kMaxRank, " coalesced axes");
    layout.sizes[layout.rank] = size;
    layout.strides[layout.rank++] = stride;
  }
  std::reverse(layout.sizes, layout.sizes + layout.rank);
  std::reverse(layout.strides, layout.strides + layout.rank);
  return layout;
}

}  // namespace onnxopt
