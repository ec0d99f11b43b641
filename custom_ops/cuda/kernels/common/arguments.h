// Kernel arguments, shared with the launcher. A change here requires a new plan version.
#pragma once

#include <stdint.h>

// For kernels, LaunchPlan.source defines the constants of planning/constants.py.
#ifndef __CUDACC__
#include <schema.h>
#endif

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__
#else
#define HOST_AND_DEVICE
#endif

namespace onnxopt::cuda {

// The packed weight's columns are padded to a multiple of this.
inline constexpr int kWeightColumnAlignment = 32;

// Returns the output column at a packed position. Of every 8 packed columns, tensor cores give 2 to
// each of 4 lanes. A lane's pairs from vector_size / 2 such fragments must be adjacent in the
// output.
HOST_AND_DEVICE inline uint32_t get_column_at(uint32_t position, int vector_size) {
  const uint32_t index_in_group = position % (4 * vector_size), fragment = index_in_group / 8,
                 lane = index_in_group % 8 / 2;
  return position - index_in_group + lane * vector_size + fragment * 2 + index_in_group % 2;
}

// TMA loads a batched GEMM's B operand in panels of this many columns.
inline constexpr int kPanelN = 64;

// A quantized weight's arrays follow the epilogue's operands. A gated GEMM has two of each. e4m3
// has only the scales. For affine8, the sums are of the values minus the zero point, and both are
// int32.
inline constexpr int kColumnScaleIndex = kMaxEpilogueOps, kColumnSumIndex = kColumnScaleIndex + 2,
                     kColumnZeroPointIndex = kColumnSumIndex + 2,
                     kMaxGemmOperands = kColumnZeroPointIndex + 2;

// The features that share a scale in the int8 format.
inline constexpr int kScaledBlockK = 64;

struct alignas(8) InputQuantization {
  float scale;
  int32_t zero_point;
};

// Divides values below 2^31 with one multiplication. See make_divisor in launcher/staging.h.
struct FastDivisor {
  uint32_t value, multiplier, shift;
};

// Maps an index of a broadcast tensor to a source offset, like StridedLayout in library/tensor.h.
// Rank 0 is the identity.
struct IndexMap {
  static constexpr int kMaxRank = 8;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
  int32_t rank;
};

// The kept rows of one sequence.
struct PackedSequence {
  int32_t offset;  // the first of them in a packed tensor
  int32_t start;   // its position in the padded sequence
  int32_t length;
};

// The arrays of library/row_map.h, or null if the tensors are not packed. They are complete before
// any kernel of a packed node starts: see launcher/packing.cpp.
struct RowMapPointers {
  const int32_t *offsets, *starts;

  HOST_AND_DEVICE PackedSequence load_sequence(uint32_t index) const {
    return {offsets[index], starts[index], offsets[index + 1] - offsets[index]};
  }
};

// A launch starts at `first_row` of a packed tensor, and skips the rows from `*row_count` on.
struct RowLimit {
  const int32_t* row_count;  // null if the tensor is not packed
  int32_t first_row;
};

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// The elements between the end of a row and the start of the next, where a region has put a tensor
// inside a wider one. They belong to other tensors. Each is a multiple of kVectorBytes in size.
struct RowGaps {
  int32_t input, output;
  int32_t operands[kMaxEpilogueOps];
};

// Every pointer is aligned to kVectorBytes.
struct GemmArguments {
  TensorMap input_map;  // the maps are set only for kernels that use TMA
  TensorMap weight_map;
  const void* input;   // rows padded with zeros to a multiple of kVectorBytes
  const void* weight;  // [K block][column][kBlockKBytes]: see launcher/packed_weight.h
  void* output;
  const void* operands[kMaxGemmOperands];
  float parameters[kMaxEpilogueOps][2];
  RowGaps gaps;
  int32_t rows;
  int32_t columns;          // only for kernels that do not have them compiled in
  const float* row_scales;  // dequantization scales of an e4m3 or int8 input
  FastDivisor rows_per_scale;
  uint32_t prefetch_bytes;  // of `next_weight`: a multiple of kVectorBytes, and 0 for no prefetch
  const void* next_weight;
  RowLimit row_limit;  // only for Linear
  // For the few-row kernel, which reads `input` as dense rows of its own type and normalizes them.
  const void* norm_parameters;
  float epsilon;
  // For affine8. The sums of the GEMM's rows are needed only if the weight has zero points.
  const InputQuantization* input_quantization;
  const int32_t* row_sums;
};

inline constexpr int kQuantizeVectorSize = 8;  // elements per thread and access

struct QuantizeArguments {
  const void* input;
  const void* smoothing_scales;
  void* output;  // rows padded with zeros to a multiple of kVectorBytes
  float* scales;
  int32_t rows;           // in total, or per image
  int32_t split_count;    // thread blocks per image
  float* partial_absmax;  // [image][split]
  RowLimit row_limit;     // not for images
};

// A batch of matrices with `rows` rows, each zero-padded to `pitch` bytes.
struct BatchedOperand {
  const void* data;
  int64_t pitch;
  int32_t rows;
  IndexMap batch_map;
};

struct BatchedGemmArguments {
  GemmArguments gemm;  // for the epilogue, which sees one [batch * M, N] output
  BatchedOperand a;
  BatchedOperand b;
  int32_t batch;
};

struct TermArguments {
  const void* data;
  const void* indices;
  int64_t table_rows;
  IndexMap row_map;
};

struct NormArguments {
  const void* scale;
  const void* bias;
  void* output;
  void* sum;
  int64_t rows;
  RowLimit row_limit;
  float epsilon;
  TermArguments terms[kMaxTerms];
};

// Copies a strided tensor into zero-padded rows. `pitch`, `columns` and the strides are in accesses
// of `access_bytes`: 2, 4 or kVectorBytes.
struct GatherArguments {
  const void* source;
  void* destination;
  int64_t access_count;  // in the destination
  int64_t pitch;
  IndexMap rows;
  int64_t columns;
  int64_t column_stride;
  int32_t access_bytes;
};

}  // namespace onnxopt::cuda
