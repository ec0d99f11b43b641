// Shapes, tensors and broadcasting, independent of onnxruntime and of the device.
#pragma once

#include <optional>

#include "library/error.h"

#define ONNXOPT_EXPORT extern "C" __attribute__((visibility("default")))

namespace onnxopt {

using Shape = std::vector<int64_t>;

struct Tensor {
  const void* data = nullptr;
  int onnx_type = 0;
  Shape shape;
  // The elements from one row to the next, where a row is the last axis, or 0 if they are dense.
  // It is set only in a region, and only for a kernel with StrideSupport.
  int64_t row_stride = 0;
};

// Which tensors of a call may have a row stride. Their addresses and pitches are then multiples of
// 16 bytes, and they do not broadcast.
struct StrideSupport {
  bool input = false, operands = false, output = false;
};

// Of a call's data input and output, as in Tensor.
struct CallStrides {
  int64_t input = 0, output = 0;
};

constexpr int64_t resolve_stride(int64_t row_stride, int64_t columns) {
  return row_stride ? row_stride : columns;
}

constexpr int get_element_size(ElementType type) { return kElementSizes[static_cast<int>(type)]; }

constexpr int get_onnx_type(ElementType type) { return kOnnxTypes[static_cast<int>(type)]; }
constexpr int get_onnx_type(IndexType type) { return kOnnxIndexTypes[static_cast<int>(type)]; }
constexpr int get_onnx_type(MaskType type) { return kOnnxMaskTypes[static_cast<int>(type)]; }
constexpr int get_onnx_type(Format format) { return kOnnxFormatTypes[static_cast<int>(format)]; }
constexpr int get_onnx_type(ZeroPointType type) {
  return kOnnxZeroPointTypes[static_cast<int>(type)];
}

template <class Type>
void require_type(const Tensor& tensor, Type type, const char* name) {
  require(tensor.onnx_type == get_onnx_type(type), name, " has ONNX type ", tensor.onnx_type,
          ", but must be ", type);
}

// `expected` describes the shapes for which `is_valid` holds.
template <class... Parts>
void require_shape(bool is_valid, const Tensor& tensor, const char* name,
                   const Parts&... expected) {
  require(is_valid, name, " has shape ", tensor.shape, ", but must be ", expected...);
}

// Both throw on overflow.
int64_t count_elements(const Shape& shape);
int64_t count_bytes(const Shape& shape, int element_size);

// Replaces `shape` with its broadcast against `other`, or throws.
void broadcast_with(Shape& shape, const Shape& other);

// Element (i0, i1, ...), counted in row-major order over `sizes`, is at offset
// i0 * strides[0] + i1 * strides[1] + ... in the source. A broadcast axis has stride 0.
struct StridedLayout {
  static constexpr int kMaxRank = 8;  // after coalescing adjacent axes
  int rank = 0;
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxRank] = {};
};

// A tensor that is read through `broadcast` if it is smaller than the op's shape.
struct Operand {
  const void* data = nullptr;
  std::optional<StridedLayout> broadcast;
  int64_t row_stride = 0;  // as in Tensor
};

// Empty when `source` is already laid out as `target`. The last axis is never coalesced.
std::optional<StridedLayout> make_broadcast_layout(const Shape& source, const Shape& target);

}  // namespace onnxopt
