// The two position terms of disentangled attention, for one block of queries and keys.
//
// Each term multiplies its rows by the table rows of all distances in the block. A row needs only a
// band of that product, which is then read with a stride of one less than the row pitch.
#pragma once

#include "cpu/attention/score_mask.h"

namespace onnxopt::cpu {

class DisentangledBias {
 public:
  // For blocks of at most this many queries and keys.
  static int64_t get_workspace_size(int64_t query_count, int64_t key_count, int64_t head_size);

  DisentangledBias(const AttentionSpec& spec, const AttentionCall& call, const BaseKernels& kernels,
                   float* workspace)
      : spec_(spec), call_(call), kernels_(kernels), workspace_(workspace) {}

  // `queries` and `keys` have the rows of one head. `distance` is the first query's position minus
  // the first key's.
  void compute(int64_t head, const MatrixView& queries, const MatrixView& keys, int64_t distance);

  // Adds the bias of `query_count` queries from `first_query` on, and of the first `key_count`
  // keys. Transposed scores have `stride` floats per key, and others that many per query.
  void add_to_scores(float* scores, int64_t stride, bool is_transposed, int first_query,
                     int query_count, int key_count) const;

 private:
  struct Term {
    const float* data;
    int64_t stride;
  };

  void pack_table(int term, int64_t head, int64_t first_distance, int step, int64_t count);
  Term multiply_band(const MatrixView& rows, int64_t column_count, float* product);

  const AttentionSpec& spec_;
  const AttentionCall& call_;
  const BaseKernels& kernels_;
  float* const workspace_;
  float *staged_rows_, *packed_table_, *transposed_term_;
  Term by_query_, by_key_;  // with one row per query, and one per key
};

}  // namespace onnxopt::cpu
