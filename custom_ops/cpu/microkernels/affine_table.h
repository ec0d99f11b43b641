// The microkernels of Format::kAffine8: uint8 inputs times int8 weights, summed exactly.
#pragma once

#include "cpu/microkernels/quantized_table.h"

namespace onnxopt::cpu {

// Without VNNI, 16-bit accumulators are twice as fast as 32-bit ones, but may overflow. So each
// block of an input row has two bounds, and each block of a weight panel has limits for them.
//
// A "half" is the even or the odd feature pairs of a block, which share a 16-bit accumulator. A
// "quad" is the four features that a half has in words i and i + 4.
inline constexpr int kAffineBlockWords = 8;
inline constexpr int kAffineBlockSize = kAffineBlockWords * kWordBytes;
// A word of bounds has two 15-bit fields. The low one is the largest squared norm of a half, after
// subtracting the zero point. The high one is that of a quad if the zero point is 0, and otherwise
// the largest byte. Squared norms are divided by kSquaredNormUnit and rounded up.
inline constexpr int kSquaredNormUnit = 4;
inline constexpr uint32_t kMaxBound = 0x7fff;  // a saturated bound, which is over every limit
// Blocks whose bounds are compared at once. Such a load may extend past the last bound or limit.
inline constexpr int kAffineCheckedBlocks = 8;

// The `smoothing_scales` of QuantizeArgs point at `values`.
struct AffineInput {
  enum Index { kScale, kZeroPoint, kNeedsRowSums, kCount };
  float values[kCount];
};

// A quantized row is this header, then any word of bounds for each block, then the bytes.
struct AffineRowHeader {
  float scale;
  int32_t zero_point;
  int32_t sum;  // of the bytes minus the zero point; 0 unless kNeedsRowSums
};

// Starts the table of a panel, at which GemmArgs::b_scales points.
struct AffinePanelHeader {
  float scales[kPanelWidth];
  int32_t zero_points[kPanelWidth];  // of the signed weights
  int32_t column_sums[kPanelWidth];
  // The rest are the same in every panel. The offsets are in bytes, of arrays by block.
  uint32_t has_zero_points;
  // Of words like the bounds, for an input zero point of 0 and for any other.
  uint32_t limit_offsets[2];
  // From the first of those arrays to one whose high fields keep pairs of products from saturating.
  uint32_t pair_limit_distance;
  uint32_t sums_offset;  // of AffineBlockSums
};

// Only read if the input's zero point is nonzero.
struct AffineBlockSums {
  int16_t halves[kPanelWidth][2];
};

// An epilogue op that a strip applies in registers.
struct StripOp {
  enum { kQuantize, kAdd, kMultiply } kind;
  float scalar, zero_point;
  Addend addend;  // points at the strip's first element
};

// A strip is a row of tiles of the largest shape. `gemm` has no epilogue and no indirection, and
// its `b`, `b_scales` and `c` are those of the first tile.
struct StripArgs {
  GemmArgs gemm;
  int64_t panel_count;  // at least that of a tile; the last tile may overlap the previous one
  StripOp ops[kMaxEpilogueOps];
  int op_count;
};

struct ValueRange {
  float min, max;
};

struct AffineKernels : QuantizedKernels {
  // Advances the prefetch address.
  void (*run_strip)(StripArgs&);
  // The range includes 0, and ignores NaNs.
  ValueRange (*find_range)(const float* values, int64_t count);
};

struct AffineKernelVariants {
  const AffineKernels* kernels[2];  // indexed by whether the CPU has VNNI
};

const AffineKernels& select_affine_kernels();

}  // namespace onnxopt::cpu
