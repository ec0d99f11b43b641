// Attention microkernels. With transposed scores each vector lane belongs to one query, so the
// softmax needs no horizontal reductions, and keys and values need no transpose.
#pragma once

#include "cpu/microkernels/prefetch_queue.h"

namespace onnxopt::cpu {

// A third vector fills all of AVX2's registers, and is slower.
inline constexpr int kMaxQueryVectors = 2;
inline constexpr int kMaxQueryTileWidth = kMaxQueryVectors * kPanelWidth;
// compute_scores rounds its key count up to a divisor of this.
inline constexpr int kKeyAlignment = 8;

// The state of a few vectors of queries. Every matrix has one column per query.
struct QueryTile {
  int64_t head_size;
  float* queries;     // head_size rows
  float* scores;      // one row per key
  float* output_acc;  // head_size rows
  float* maxima;      // running max of each query's scores
  float* sums;        // running softmax denominator
  // compute_scores takes one row from it per panel of a register tile.
  PrefetchQueue* prefetch_queue;
};

// Consecutive keys or values, in the layout of BaseKernels::pack_rows.
struct PackedRows {
  const float* data;
  int64_t panel_stride;
  int count;
};

struct QueryTileKernels {
  // Transposes and scales `row_count` queries. The remaining columns repeat the last query.
  void (*load_queries)(const QueryTile&, ElementType, const void* const* rows, int row_count,
                       float scale);
  void (*compute_scores)(const QueryTile&, const PackedRows& keys);
  // One online softmax step, followed by the PV GEMM. The first step initializes the state.
  void (*accumulate_values)(const QueryTile&, const PackedRows& values, bool is_first);
  // Divides output_acc by the sums, and transposes it into `row_count` rows.
  void (*store_output)(const QueryTile&, ElementType, void* const* rows, int row_count);
};

// Every matrix has one row per query. Rows of scores and of output_acc are padded to whole panels.
struct FewQueries {
  int count;
  const float* queries;
  float *scores, *output_acc;
  int64_t score_stride, output_stride;
};

struct KeyValueBytes {
  const char *keys, *values;
  int64_t count;  // of each
};

struct AttentionKernels {
  QueryTileKernels by_vector_count[kMaxQueryVectors + 1];
  // Both prefetch `next` as they compute.
  void (*compute_few_scores)(const FewQueries&, const MatrixView& keys, const KeyValueBytes& next);
  void (*accumulate_few_values)(const FewQueries&, const MatrixView& values,
                                const KeyValueBytes& next);
  // `count` is a whole number of vectors.
  void (*apply_softcap)(float* scores, int64_t count, float softcap);
};

}  // namespace onnxopt::cpu
