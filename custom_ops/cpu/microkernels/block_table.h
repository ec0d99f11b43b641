// The microkernels for block-quantized weights, which they dequantize in registers.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// An input row is converted to chunks of 32 features, or of 16 where the weight's blocks have 16.
// A chunk holds its values, their scale, and minus their scaled sum, by which a zero point is
// multiplied. The values are floats or integers, in the order and scale that the tiles need.
//
// An int8 chunk is followed by a second one with its rounding errors, where it holds an outlier.
// Elsewhere that residual chunk has the scale 0, and is skipped.
inline constexpr int kMaxChunkSize = 32;
inline constexpr int kChunkMetadataBytes = 2 * sizeof(float);

// A weight in WeightLayout::kPanels. Panel indices count the panels as they are stored.
struct BlockPanels {
  const char *values, *scales, *zero_points;
  ElementType scale_type;
  ZeroPointType zero_point_type;
  int bits, block_size;
  int chunk_size;
  int64_t features, block_count;
  int64_t panel_bytes;  // of the values
};

// C += A @ B, for `stream_count` panels of the weight that are read in turn, chunk by chunk.
struct BlockGemmArgs {
  const BlockPanels* weight;
  int64_t panel, panel_step;  // the first stream's, and the distance to the next stream's
  int64_t stream_count;
  const char* a;  // converted rows
  int64_t a_row_bytes;
  float* c;
  int64_t ldc, c_step;
};

// For one bit width of the weight and one type of the input's values.
struct BlockKernels {
  int value_bytes;
  bool has_residuals;
  int mr;
  // Returns false if float32 tiles cannot take the row, because a value is too large or is not
  // finite. Integer tiles give NaN for a row that is not finite.
  bool (*convert_row)(const float* row, const BlockPanels&, char* dst);
  void (*gemm[kMaxMr + 1])(const BlockGemmArgs&);  // by row count
  // Writes rows [k, k + k_size) of a panel as float32, and up to 15 more. `k` is a multiple of 16.
  void (*dequantize)(const BlockPanels&, int64_t panel, int64_t k, int64_t k_size, float* dst);
};

// Each array has the kernels for 4 bits, and then those for 8.
struct BlockKernelVariants {
  const BlockKernels *float32[2], *integer[2], *vnni[2];
};

const BlockKernels& select_block_kernels(int bits, bool may_quantize_input);

}  // namespace onnxopt::cpu
