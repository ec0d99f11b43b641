// Software prefetching. All functions are force-inlined because GCC drops calls to functions that
// only prefetch.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// kForWrite also takes exclusive ownership of the cache lines, which is slow between dies.
template <bool kForWrite = false>
[[gnu::always_inline]] inline void prefetch_region(const void* matrix, int64_t stride,
                                                   ElementType type, const Region& region) {
  const int64_t element_bytes = get_element_size(type);
  const char* line =
      static_cast<const char*>(matrix) + (region.row * stride + region.column) * element_bytes;
  for (const char* end = line + region.columns * element_bytes; line < end;
       line += kCacheLineBytes) {
    for (int row = 0; row < region.rows; ++row) {
      __builtin_prefetch(line + row * stride * element_bytes, kForWrite, 2);
    }
  }
}

[[gnu::always_inline]] inline void prefetch_floats(const float* values, int count) {
  prefetch_region(values, 0, ElementType::kF32, {0, 0, 1, count});
}

// Prefetches the output, and the operands that vary by row.
[[gnu::always_inline]] inline void prefetch_epilogue(const Epilogue& epilogue,
                                                     const Region& region) {
  prefetch_region<true>(epilogue.output.data, epilogue.output.stride, epilogue.output.type, region);
  for (int i = 0; i < epilogue.op_count; ++i) {
    const OperandView& operand = epilogue.operands[i];
    if (operand.row_stride == 0 || operand.row_offsets) continue;
    prefetch_region(operand.data, operand.row_stride, operand.type, region);
  }
}

}  // namespace onnxopt::cpu
