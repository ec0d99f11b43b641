// The microkernels that all ops share. The table exists once per ISA; its callers are
// ISA-independent.
#pragma once

#include <cstdint>

#include "cpu/isa/dispatch.h"
#include "library/ops/epilogue.h"

namespace onnxopt::cpu {

inline constexpr int kCacheLineBytes = 64;
inline constexpr int kElementTypeCount = sizeof(kElementSizes) / sizeof(int);
inline constexpr int kMaxMr = 8;
inline constexpr int kMaxNrPanels = 4;
inline constexpr int kHalfPanel = 0;  // as a panel count: one panel whose upper half is padding
inline constexpr int kMaxRegisterAddends = 2;
inline constexpr int kPrefetchInterval = 4;  // in K steps
// The number of floats past the end of its accumulators that apply_epilogue may overwrite.
inline constexpr int kEpiloguePadding = 6 * kPanelWidth;

// A float32 matrix to add to the accumulators. A stride of 0 broadcasts one row.
struct Addend {
  const float* data;  // null if there is nothing to add
  int64_t stride;
};

// The leading ops of an epilogue, which microkernels apply in registers: for example a bias, a
// residual and a Relu. The addends point at the first element that the microkernel writes.
struct RegisterEpilogue {
  Addend addends[kMaxRegisterAddends];
  const float *clamp_min, *clamp_max;  // either may be null
  int op_count;
  bool is_complete;  // covers all ops and the output is float32, so apply_epilogue is not needed
};

// Prefetches the weights of a later tile. Every kPrefetchInterval K steps, one cache line of each
// panel is prefetched and `address` advances by `increment` bytes. The address may be invalid.
struct PrefetchPlan {
  uintptr_t address;
  int64_t panel_bytes;
  int64_t increment;
  int64_t stream_stride;  // if not 0, kPrefetchInterval lines this far apart are prefetched
};

// C = epilogue(A @ B + partial_sums) * output_scale, for one MR x NR register tile.
struct GemmArgs {
  const float* a;
  int64_t lda;
  // Replaces `a` for an indirect GEMM, whose rows consist of `segment_count` segments of `k_size`
  // elements. Holds a pointer to each row's first segment and, `lda` entries later, to its next.
  const float* const* indirection;
  int64_t segment_count;
  int64_t a_offset;        // added to every pointer in `indirection`
  const char* b;           // per panel, k_size x kPanelWidth elements
  int64_t panel_bytes;     // stride between panels
  const float* b_scales;   // quantized B only: per panel, kPanelWidth scales per block
  int64_t b_scale_stride;  // stride between panels
  int64_t k_size;
  Addend partial_sums;
  RegisterEpilogue epilogue;
  const float* output_scale;  // null for none
  float* c;
  int64_t ldc;
  bool should_skip_padding;  // otherwise a half panel's unused vectors are stored as zeros
  PrefetchPlan prefetch;
};

// The second operand of a binary epilogue op, broadcast to the output's shape.
struct OperandView {
  const void* data;
  ElementType type;
  int64_t row_stride;          // 0 for one value per column
  const int64_t* row_offsets;  // if not null, replaces row_stride
  bool is_per_row;
};

struct OutputView {
  void* data;
  int64_t stride;
  ElementType type;
};

// The ops to apply to the final accumulators, and the output to store them in.
struct Epilogue {
  const EpilogueOp* ops;
  int op_count;
  OperandView operands[kMaxEpilogueOps];
  OutputView output;
};

// A rectangle of the output.
struct Region {
  int64_t row, column;
  int rows, columns;
};

struct MatrixView {
  const void* data;
  ElementType type;
  int64_t stride, rows, columns;
};

struct NormParams {
  int64_t count;
  NormKind kind;
  float epsilon;
  const float *scale, *bias;  // either may be null
};

using GemmMicrokernel = void (*)(const GemmArgs&);

struct BaseKernels {
  IsaId isa;
  int lanes;
  int mr;
  // NR in panels, by row count. Tiles with few rows have registers for more panels, and need them
  // to hide FMA latency.
  int nr_panels[kMaxMr + 1];
  // Indexed by row count, panel count and B's element type.
  GemmMicrokernel gemm[kMaxMr + 1][kMaxNrPanels + 1][kElementTypeCount];
  // Applies the ops from `first_op` on and stores the region. The rows of `acc` are padded to whole
  // panels. Overwrites `acc` and the kEpiloguePadding floats after it.
  void (*apply_epilogue)(const Epilogue&, int first_op, const Region&, float* acc);

  void (*upcast)(ElementType, const void* src, int64_t count, float* dst);
  void (*downcast)(ElementType, const float* src, int64_t count, void* dst);
  void (*upcast_and_scale)(ElementType, const void* src, int64_t count, float* dst, float scale);
  void (*scale_and_downcast)(ElementType, const float* src, int64_t count, void* dst, float scale);
  void (*accumulate)(ElementType, const void* src, int64_t count, float* dst);
  void (*accumulate_max)(ElementType, const void* src, int64_t count, float* dst);
  // Both pack B into contiguous panels, from a K x N and an N x K matrix respectively.
  void (*pack_rows)(const MatrixView&, float* panels);
  void (*pack_transposed)(const MatrixView&, float* panels);
  void (*transpose)(const MatrixView&, float* dst, int64_t dst_stride);
  // dst = matrix @ vector, and acc += weights @ matrix. Neither needs packing.
  void (*gemv)(const MatrixView&, const float* vector, float* dst);
  void (*gemv_transposed)(const MatrixView&, const float* weights, float* acc);
  void (*normalize)(const NormParams&, const float* src, float* dst);  // may be in place
  // One online softmax step: raises `row_maxima` to each row's max score, replaces each score by
  // exp(score - max) and writes `row_sums`. Rows are padded to whole panels.
  void (*exponentiate_scores)(float* scores, int rows, int width, float* row_maxima,
                              float* row_sums);

  // Runs only FMA instructions, and returns the number of FLOPs.
  int64_t (*run_fma_benchmark)(int64_t iteration_count);
};

const BaseKernels& select_base_kernels();

// Whether the CPU upcasts 16-bit weights on execution ports that the FMAs leave idle.
bool is_upcast_free(const BaseKernels& kernels);

}  // namespace onnxopt::cpu
