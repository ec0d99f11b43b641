// Task granularity, and helpers that partition index ranges.
#pragma once

#include <algorithm>

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// In multiply-accumulates (MACs): a few microseconds, several times the cost of dispatching a task.
inline constexpr int64_t kMinTaskMacs = 1 << 18;
// The task size for memory-bound passes.
inline constexpr int64_t kElementsPerTask = 16 * 1024;
// onnxruntime does not expose its thread count. This many tasks balance 16 threads, and barely slow
// down one.
inline constexpr int64_t kTargetTaskCount = 64;
// Above this M, packing B is faster than running one GEMV per row.
inline constexpr int64_t kMaxUnpackedRows = 3;

// Avoids the division where possible, because its latency shows in tiny GEMMs.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return a <= b ? a > 0 : (a + b - 1) / b; }
constexpr int64_t round_up_to_panel(int64_t count) {
  return (count + kPanelWidth - 1) & -kPanelWidth;
}

// Returns the panel-count index into BaseKernels::gemm for a tile of this many columns.
constexpr int get_panel_index(int64_t columns) {
  return columns <= kPanelWidth / 2 ? kHalfPanel : ceil_div(columns, kPanelWidth);
}

inline const void* get_element_ptr(const void* data, ElementType type, int64_t index) {
  return static_cast<const char*>(data) + index * get_element_size(type);
}

inline void* get_element_ptr(void* data, ElementType type, int64_t index) {
  return static_cast<char*>(data) + index * get_element_size(type);
}

// Splits `total` items into contiguous parts whose sizes differ by at most one, larger parts first.
class EvenPartition {
 public:
  EvenPartition() = default;
  EvenPartition(int64_t total, int64_t part_count)
      : part_count_(part_count),
        base_size_(part_count == 1 ? total : total / part_count),
        remainder_(total - part_count * base_size_) {}

  int64_t part_count() const { return part_count_; }
  int64_t begin(int64_t part) const { return part * base_size_ + std::min(part, remainder_); }
  int64_t size(int64_t part) const { return base_size_ + (part < remainder_); }

 private:
  int64_t part_count_ = 0, base_size_ = 0, remainder_ = 0;
};

// One part, or an even number of them where there are enough items, each of at most `max_size`.
inline EvenPartition partition_evenly(int64_t total, int64_t max_size) {
  const int64_t count = ceil_div(total, max_size);
  return {total, count == 1 ? 1 : std::min(total, count + count % 2)};
}

}  // namespace onnxopt::cpu
