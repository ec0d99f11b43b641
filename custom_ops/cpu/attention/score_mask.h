// Applies the bias, the mask, causality and the sliding window to attention scores, and finds the
// keys to skip.
#pragma once

#include <span>

#include "cpu/microkernels/base_table.h"
#include "library/ops/attention.h"

namespace onnxopt::cpu {

inline constexpr int kKeyBlockSize = 256;
inline constexpr int kMaxTransposedOperandKeys = 128;

// Identifies a row of scores.
struct QueryIndex {
  int64_t head, position;
};

struct KeyRange {
  int64_t first;
  int count;  // at most kKeyBlockSize
};

// Handles one batch entry, one block of keys at a time.
//
// Skipping a masked key speculates that its weight is zero. is_skipping_exact verifies that.
class ScoreMask {
 public:
  ScoreMask(const AttentionSpec& spec, const AttentionCall& call, const BaseKernels& kernels,
            int64_t batch);

  // A bias or a full mask has to be transposed too, which pays only for short rows.
  static bool supports_transposed_scores(const AttentionSpec& spec, int64_t key_count) {
    if (!spec.has_bias && spec.mask != MaskKind::kFull) return true;
    const bool is_banded = spec.causal != Causality::kNone || spec.sliding_window;
    return key_count <= kMaxTransposedOperandKeys && !is_banded;
  }

  // Selects a block of keys. With `should_skip`, returns it without leading and trailing padding,
  // and without the keys before the window of `first_query`.
  KeyRange select_keys(KeyRange keys, QueryIndex first_query, bool should_skip);
  // Returns how many of the selected keys `query` needs, after skipping trailing masked keys.
  int count_required_keys(QueryIndex query);
  // Returns how many of the first selected keys lie before the window of `query`, and may be
  // skipped.
  int skip_keys_before_window(QueryIndex query);
  // Applies the bias and the masks to the scores of the first `count` selected keys.
  void apply(QueryIndex query, float* scores, int count) const;
  // The same for transposed scores, with `stride` floats per key. `queries` are ordered by
  // position, and `scores` starts at the selected key `skipped_count`. Requires
  // supports_transposed_scores.
  void apply_transposed(std::span<const QueryIndex> queries, float* scores, int stride,
                        int skipped_count, int count) const;
  std::optional<float> get_max_skipped_fill() const { return max_skipped_fill_; }
  // Whether a row with this max score gives zero weight to the keys that were skipped. Halving the
  // fill leaves a margin for the score that it is added to.
  static bool is_skipping_exact(std::optional<float> max_skipped_fill, float row_max) {
    return !max_skipped_fill || *max_skipped_fill / 2 - row_max < kExpUnderflowThreshold;
  }

 private:
  // Below this, exp() is zero in float32.
  static constexpr float kExpUnderflowThreshold = -104;

  void add_bias(QueryIndex query, float* scores, int count) const;
  void apply_transposed_operands(std::span<const QueryIndex> queries, float* scores, int stride,
                                 int count) const;
  void read_mask(QueryIndex query, KeyRange keys, float* values) const;
  int64_t get_offset(const ScoreOperand& operand, QueryIndex query, int64_t key) const;
  bool is_query_masked(QueryIndex query) const;
  int64_t get_diagonal(QueryIndex query) const;
  int get_visible_begin(QueryIndex query, int count) const;
  int get_visible_end(QueryIndex query, int count) const;
  void apply_fill(float* scores, const float* visible, int count) const;
  void record_skipped_fill(float fill);

  const AttentionSpec& spec_;
  const AttentionCall& call_;
  const BaseKernels& kernels_;
  int64_t batch_;

  KeyRange keys_{};
  float key_mask_[kKeyBlockSize];  // mask values, or the bias that key weights add
  bool is_key_mask_active_ = false;
  bool can_skip_masked_ = false;
  std::optional<float> max_skipped_fill_;
};

}  // namespace onnxopt::cpu
