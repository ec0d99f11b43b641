// The rows of strided matrices that remain to be prefetched.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

struct PrefetchQueue {
  static constexpr int kCapacity = 4;

  struct Rows {
    uintptr_t address;
    int64_t stride_bytes, row_bytes, count;
  };

  // Prefetches the next row, and returns its size in bytes, or 0 if the queue is empty.
  // Force-inlined, because microkernels call it.
  [[gnu::always_inline]] int64_t prefetch_row() {
    if (begin == end) return 0;
    Rows& rows = matrices[begin];
    int64_t byte = 0;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(rows.address + byte), 0, 2);
    } while ((byte += kCacheLineBytes) < rows.row_bytes);
    rows.address += rows.stride_bytes;
    if (--rows.count == 0) ++begin;
    return rows.row_bytes;
  }

  Rows matrices[kCapacity];
  int begin = 0, end = 0;
};

}  // namespace onnxopt::cpu
