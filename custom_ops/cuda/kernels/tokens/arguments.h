// Arguments of the token kernels, shared with the launcher. A change requires a new plan version.
#pragma once

#include "common/kept_rows.h"
#include "common/token_strides.h"
#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda {

// As in RowCopy, but counted in accesses of `access_bytes`: 2 or kVectorBytes.
struct CopyPart {
  const void* source;
  void* destination;
  int64_t first_block, access_count;
  int64_t row_size, source_pitch, destination_pitch;
  int32_t access_bytes;
};

inline constexpr int kMaxCopyParts = 4;

struct CopyArguments {
  CopyPart parts[kMaxCopyParts];
  int32_t part_count;
};

// As in RowMapCall.
struct RowMapArguments {
  const void* mask;
  const int64_t* index;
  int32_t *offsets, *starts;
  int32_t batch, length;
  HeadRows head_rows;
};

struct PackRowsArguments {
  const void* input;
  void* output;
  RowMapPointers row_map;
  int64_t length;    // of a padded sequence
  int64_t row_size;  // in accesses of `access_bytes`: 2 or kVectorBytes
  uint32_t blocks_per_sequence;
  int32_t access_bytes;
};

// As in MaskRowsCall.
struct MaskRowsArguments {
  const void* input;
  const void* mask;
  void* output;
  RowMapPointers row_map;
  TokenStrides input_strides, mask_strides;
  int64_t length;
  int64_t row_size;  // in accesses of `access_bytes`: 2 or kVectorBytes
  uint32_t blocks_per_sequence;
  int32_t access_bytes;
};

// As in RotaryOperand. `data` is aligned to kVectorBytes.
struct RotaryOperandArguments {
  const void* data;
  int64_t batch_stride, row_stride;

  HOST_AND_DEVICE int64_t get_index(int64_t sequence, int row) const {
    return sequence * batch_stride + row * row_stride;
  }
};

// As in RotaryCall.
struct RotaryArguments {
  RotaryOperandArguments input, cos, sin;
  const void* scale;
  void* output;
  RowMapPointers row_map;
  float epsilon;
  int32_t length, offset;
  uint32_t vectors_per_row, blocks_per_sequence;  // of the output
};

// As in RotaryTablesCall.
struct RotaryTablesArguments {
  const void* positions;
  const float* frequencies;
  const void *cos_table, *sin_table;
  void *cos, *sin;
  int64_t table_rows, width, element_count;
  float scale;
};

// As in TokenPoolCall.
struct TokenPoolArguments {
  const void* input;
  const void* mask;
  const int64_t* index;
  void* output;
  RowMapPointers row_map;
  int64_t length, position, batch_stride, row_stride;
  int64_t mask_batch_stride, mask_column_stride, counted_columns;
  int32_t mask_type;  // a MaskType
  int32_t features, blocks_per_sequence;
  float min_count, fill;
};

}  // namespace onnxopt::cuda
