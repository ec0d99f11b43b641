// Reads indices and masks in their own types.
#pragma once

#include "library/error.h"

namespace onnxopt::cpu {

// Calls visit(data), with `data` cast to a pointer to `type`.
void dispatch_index_type(IndexType type, const void* data, auto visit) {
  switch (type) {
    case IndexType::kBool:
      return visit(static_cast<const uint8_t*>(data));
    case IndexType::kI32:
      return visit(static_cast<const int32_t*>(data));
    case IndexType::kI64:
      return visit(static_cast<const int64_t*>(data));
    case IndexType::kF32:
      return visit(static_cast<const float*>(data));
  }
}

// Reads an int32 or int64 index into a table, where a negative one counts from the end.
inline int64_t read_table_index(IndexType type, const void* indices, int64_t position,
                                int64_t table_rows) {
  const int64_t index = type == IndexType::kI32 ? static_cast<const int32_t*>(indices)[position]
                                                : static_cast<const int64_t*>(indices)[position];
  require(index >= -table_rows && index < table_rows, "lookup index ", index,
          " is out of range for a table of ", table_rows, " rows");
  return index < 0 ? index + table_rows : index;
}

}  // namespace onnxopt::cpu
