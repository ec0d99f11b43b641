// Provides the dense, aligned matrices that kernels require, through a workspace copy in the rare
// cases where a tensor is not one already.
#pragma once

#include "cuda/launcher/device.h"
#include "cuda/launcher/launch_queue.h"

namespace onnxopt::cuda {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t align_to_vector(int64_t bytes) {
  return ceil_div(bytes, kVectorBytes) * kVectorBytes;
}

FastDivisor make_divisor(int64_t value);  // from 1 to 2^31

IndexMap make_index_map(const std::optional<StridedLayout>& broadcast);

// The number of source elements that are read when it is broadcast to `element_count`.
int64_t count_source_elements(const std::optional<StridedLayout>& broadcast, int64_t element_count);

// The access size of a copy kernel: kVectorBytes if all of these are multiples of it, or else 2.
int select_access_bytes(std::initializer_list<const void*> pointers,
                        std::initializer_list<int64_t> byte_counts);

struct Matrix {
  int64_t rows;
  int64_t columns;
  ElementType type;

  int64_t row_bytes() const { return columns * get_element_size(type); }
  // Converts a Tensor's row stride to a member of RowGaps.
  int32_t get_gap(int64_t row_stride) const { return row_stride ? row_stride - columns : 0; }
};

// `pitch_bytes` is the row pitch that the kernel requires; zero means dense rows.
class Staging {
 public:
  // `gather.blocks` is the maximum grid size of the gather kernel.
  Staging(LaunchQueue& queue, const LaunchParams& gather) : queue_(queue), gather_(gather) {}

  // Returns the operand, without a row stride, and with any padding after each row zero-filled.
  const void* stage_input(const Operand& operand, const Matrix& matrix, int64_t pitch_bytes = 0);

  // Returns the buffer to write a result to. If it is not `output`, `copy_back` copies it there.
  void* stage_output(void* output, const Matrix& matrix, int64_t pitch_bytes = 0);
  void copy_back(const void* staged, void* output, const Matrix& matrix,
                 int64_t pitch_bytes = 0) const;

  void* allocate_workspace(int64_t bytes) { return queue_.allocate_workspace(bytes); }
  const void* allocate_zeros(const Matrix& matrix);

 private:
  void gather(const void* source, const StridedLayout& layout, void* destination,
              const Matrix& matrix, int64_t pitch_bytes) const;

  LaunchQueue& queue_;
  const LaunchParams& gather_;
};

}  // namespace onnxopt::cuda
