// Validates CachedAttention. schema/cached_attention.py defines it.
#pragma once

#include "library/ops/attention.h"
#include "library/ops/rotary.h"

namespace onnxopt {

// The keys or the values.
struct CacheTensors {
  HeadsView<const void> new_rows, past;
  HeadsView<void> present;

  bool is_in_place() const { return past.data == present.data; }
};

struct CachedAttentionCall {
  // Its queries are not rotated yet, and its keys and values are the present's first `keys` rows.
  // With CacheKind::kLengths, `keys` and `causal_shift` are upper bounds. Empty if there is no
  // query.
  std::optional<AttentionCall> attention;
  int64_t batch, length;  // of the new rows
  int64_t past_rows, present_rows;
  CacheTensors key, value;
  // Where the new rows start. With `new_rows_end_at_last_index`, it is only an estimate.
  int64_t first_new_row;
  // These two are for CacheKind::kLengths. A kernel must bound what it reads from `last_indices`.
  const int32_t* last_indices;
  bool new_rows_end_at_last_index;
  bool requires_in_place;
  // With CacheKind::kLengths, the row index is that of the cache, and less than `row_count`.
  RotaryOperand cos, sin;
  const float* scale;  // the query heads' and then the key heads'; null without a norm

  // A kernel calls this first. `dispatch` cannot, because a region plans without addresses.
  void require_valid_aliasing() const;
};

struct CachedAttentionSpec : CachedAttentionAttributes {
  using Call = CachedAttentionCall;

  AttentionSpec attention;  // over the present, and over rotated queries that start at column 0
  RotarySpec query_rotation, key_rotation;  // if rotary_size is not 0

  size_t past_key_input() const { return kBiasInput + has_bias + (mask != MaskKind::kNone); }
  size_t cos_input() const { return past_key_input() + (cache == CacheKind::kLengths ? 4 : 2); }
  size_t past_reference_input() const { return cos_input() + (rotary_size ? 2 + has_norm : 0); }
  size_t get_cache_axis(size_t index) const;
  void validate(const NodeInfo& node);
  void dispatch(const RunContext& context, const Kernel<Call>& kernel) const;
};

}  // namespace onnxopt
