// Attention kernel arguments, shared with the launcher. A change here requires a new plan version.
#pragma once

#include "cuda/kernels/tokens/arguments.h"

namespace onnxopt::cuda {

// Masked keys can be skipped only if the fill is at most this, or replaces the score.
inline constexpr float kMaxSkippableFill = -30000;

// Strides are in bytes. They and the pointer are multiples of 16.
template <class Byte>
struct HeadTensor {
  Byte* data;
  int64_t batch_stride, head_stride, row_stride;

  HOST_AND_DEVICE Byte* get_row(int batch, int head, int row = 0) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// A bias or a mask. Strides are in elements.
struct ScoreTensor {
  const void* data;
  int64_t batch_stride, head_stride, query_stride;
  int32_t key_stride;      // 0 or 1
  bool has_aligned_pairs;  // each even key and the next can be read in one aligned access
};

// One sequence's rows in a key-value cache. Those before `first_new_row` are its past.
struct CachedSequence {
  int32_t first_new_row, new_row_count, key_count;
};

// As in CachedAttentionCall.
struct CacheRows {
  const int32_t* last_indices;
  int32_t length, first_new_row, present_rows;
  int32_t max_first_new_row;  // that fits the past, the present, cos and sin
  bool new_rows_end_at_last_index;

  // An invalid last index gives a sequence with no rows, whose output is NaN.
  template <bool kHasLengths>
  HOST_AND_DEVICE CachedSequence load_sequence(uint32_t index) const {
    if (!kHasLengths) return {first_new_row, length, first_new_row + length};
    const uint32_t last = last_indices[index];
    const uint32_t first = new_rows_end_at_last_index ? last + 1 - length : 0, end = first + length;
    if (last >= uint32_t(present_rows) || first > uint32_t(max_first_new_row)) return {};
    return {int32_t(first), length, int32_t(last < end ? last + 1 : end)};
  }
};

// Grouped-query attention packs the query heads of one key head as the rows of one matrix, so that
// they share its loads: row r is query r / group_size of head r % group_size.
struct AttentionArguments {
  HeadTensor<const char> query, key, value;
  HeadTensor<char> output;
  ScoreTensor bias, mask;
  // If set, the head tensors are packed and have batch_stride 0. The bias and mask stay padded.
  RowMapPointers row_map;
  void* partials;  // workspace, if split_count > 1
  int32_t key_value_heads, group_size;
  uint32_t group_multiplier, group_shift;  // r / group_size = (2 * r * multiplier) >> (32 + shift)
  int32_t rows, row_tiles;                 // of a padded sequence, as is `keys`
  int32_t keys;
  int32_t split_count, blocks_per_split;  // split-KV: thread blocks per tile, key blocks of each
  int32_t splits_to_combine;              // nonzero only in the launch that combines the splits
  int32_t causal_shift;
  float scale, fill, weight_fill;
  float skip_threshold;  // masked keys add nothing to a row whose maximum exceeds this
  bool can_skip_blocks;
  bool zeros_masked_rows;  // a row whose scores are all -inf gets zero weights, not NaN
  bool zeros_nan_rows;     // and so does a row with a NaN or +inf score
  int32_t sliding_window;
  float tanh_scale;      // with soft-capping, a score is scale * tanh(tanh_scale * query . key)
  CacheRows cache_rows;  // only for CachedAttention
};

// `row_tiles` counts the square tiles along each side of `bias`, which this kernel writes.
struct DisentangledBiasArguments : AttentionArguments {
  HeadTensor<const char> tables;  // its batch axis selects the term
  const int32_t* indices;
  int32_t table_rows, max_distance;
  float position_scale;
};

// The keys or the values of a cache.
struct CacheOperands {
  HeadTensor<const char> new_rows, past;
  HeadTensor<char> present;
  bool is_in_place;
};

// The query is not rotated yet. For the decode kernel, `key` and `value` are the past.
struct CachedAttentionArguments : AttentionArguments {
  CacheOperands caches[2];  // the keys, then the values
  RotaryOperandArguments cos, sin;
  const float* norm_scale;
  float epsilon;
  int32_t past_rows;

  // For the decode kernel: one per tile, in the workspace. See split_counter.cuh.
  uint64_t* counters;
  uint64_t counter_tag;

  // For the append kernel. Each sequence has `blocks_per_sequence` thread blocks: `token_blocks`
  // for the new tokens, and then those that copy the past.
  HeadTensor<char> rotated_query;  // null if the queries are not rotated
  uint32_t token_blocks, blocks_per_sequence;
};

}  // namespace onnxopt::cuda
