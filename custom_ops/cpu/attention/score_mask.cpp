#include "cpu/attention/score_mask.h"

#include "cpu/index_types.h"
#include "cpu/microkernels/attention_table.h"
#include "cpu/partition.h"

namespace onnxopt::cpu {
namespace {

// An additive fill above this could leave a masked score among the largest.
constexpr float kMaxSkippableFill = -30000;
constexpr float kAllMasked[kKeyBlockSize] = {};

}  // namespace

ScoreMask::ScoreMask(const AttentionSpec& spec, const AttentionCall& call,
                     const BaseKernels& kernels, int64_t batch)
    : spec_(spec), call_(call), kernels_(kernels), batch_(batch) {}

KeyRange ScoreMask::select_keys(KeyRange keys, QueryIndex first_query, bool should_skip) {
  should_skip = should_skip && spec_.fill <= 0;
  can_skip_masked_ = should_skip && (spec_.fill_replaces || spec_.fill <= kMaxSkippableFill);
  const bool has_key_weights = spec_.mask == MaskKind::kKeyWeights;
  keys_ = keys;
  if (!has_key_weights && spec_.mask != MaskKind::kKeys) {
    const int skipped_count = skip_keys_before_window(first_query);
    return keys_ = {keys.first + skipped_count, keys.count - skipped_count};
  }

  float values[kKeyBlockSize];
  float *begin = values, *end = values + keys.count;
  read_mask({}, keys, values);
  if (has_key_weights) {
    for (float* value = begin; value < end; ++value) *value = (1 - *value) * spec_.weight_fill;
    // A positive bias could cancel a masked key's fill.
    can_skip_masked_ &= std::all_of(begin, end, [](float bias) { return bias <= 0; });
  }
  const auto try_skip = [&](float value) {
    const bool is_padding = has_key_weights ? should_skip && value <= kMaxSkippableFill
                                            : can_skip_masked_ && value == 0;
    if (is_padding) record_skipped_fill(has_key_weights ? value : spec_.fill);
    return is_padding;
  };
  begin += skip_keys_before_window(first_query);
  while (begin < end && try_skip(*begin)) ++begin;
  while (begin < end && try_skip(end[-1])) --end;
  // Counting is vectorized, unlike a search.
  const int zero_count = std::count(begin, end, 0.f);
  is_key_mask_active_ = has_key_weights ? zero_count < end - begin : zero_count > 0;
  std::copy(begin, end, key_mask_);
  return keys_ = {keys.first + (begin - values), int(end - begin)};
}

int ScoreMask::skip_keys_before_window(QueryIndex query) {
  const int count = can_skip_masked_ ? get_visible_begin(query, keys_.count) : 0;
  if (count) record_skipped_fill(spec_.fill);
  return count;
}

int ScoreMask::count_required_keys(QueryIndex query) {
  if (!can_skip_masked_) return keys_.count;
  if (is_query_masked(query)) {
    record_skipped_fill(spec_.fill);
    return 0;
  }
  int count = get_visible_end(query, keys_.count);
  if (get_visible_begin(query, keys_.count) == keys_.count) count = 0;
  if (spec_.mask == MaskKind::kFull) {
    dispatch_index_type(spec_.mask_type, call_.mask.data, [&](const auto* mask) {
      mask += get_offset(call_.mask, query, keys_.first);
      while (count > 0 && mask[(count - 1) * call_.mask.key_stride] == 0) --count;
    });
  }
  if (count < keys_.count) record_skipped_fill(spec_.fill);
  return count;
}

void ScoreMask::apply(QueryIndex query, float* scores, int count) const {
  if (is_query_masked(query)) return apply_fill(scores, kAllMasked, count);
  if (spec_.has_bias) add_bias(query, scores, count);

  // A key that is masked for two reasons gets the fill once.
  const int begin = get_visible_begin(query, count), end = get_visible_end(query, count);
  apply_fill(scores, kAllMasked, begin);
  if (spec_.mask == MaskKind::kFull) {
    float visible[kKeyBlockSize];
    read_mask(query, {keys_.first + begin, end - begin}, visible);
    apply_fill(scores + begin, visible, end - begin);
  } else if (spec_.mask == MaskKind::kKeys && is_key_mask_active_) {
    apply_fill(scores + begin, key_mask_ + begin, end - begin);
  }
  apply_fill(scores + end, kAllMasked, count - end);

  if (spec_.mask == MaskKind::kKeyWeights && is_key_mask_active_) {
    kernels_.accumulate(ElementType::kF32, key_mask_, count, scores);
  }
}

void ScoreMask::add_bias(QueryIndex query, float* scores, int count) const {
  const void* bias = get_element_ptr(call_.bias.data, spec_.output_type,
                                     get_offset(call_.bias, query, keys_.first));
  if (call_.bias.key_stride) return kernels_.accumulate(spec_.output_type, bias, count, scores);
  float value;
  kernels_.upcast(spec_.output_type, bias, 1, &value);
  for (int key = 0; key < count; ++key) scores[key] += value;
}

void ScoreMask::apply_transposed_operands(std::span<const QueryIndex> queries, float* scores,
                                          int stride, int count) const {
  alignas(kCacheLineBytes) float rows[kMaxQueryTileWidth * kMaxTransposedOperandKeys];
  alignas(kCacheLineBytes) float columns[kMaxTransposedOperandKeys * kMaxQueryTileWidth];
  // Padded to whole vectors, since the transpose's remainder loops are scalar.
  const int pitch = (count + kernels_.lanes - 1) & -kernels_.lanes;
  const MatrixView staged{rows, ElementType::kF32, pitch, stride, pitch};
  std::fill_n(rows, stride * pitch, 0.f);
  if (spec_.has_bias) {
    for (size_t i = 0; i < queries.size(); ++i) add_bias(queries[i], rows + i * pitch, count);
    kernels_.transpose(staged, columns, stride);
    kernels_.accumulate(ElementType::kF32, columns, count * stride, scores);
  }
  if (spec_.mask != MaskKind::kFull) return;
  bool has_masked_score = false;
  dispatch_index_type(spec_.mask_type, call_.mask.data, [&](const auto* mask) {
    for (const QueryIndex query : queries) {
      const auto* row = mask + get_offset(call_.mask, query, keys_.first);
      const int length = call_.mask.key_stride ? count : 1;
      uint8_t has_zero = 0;  // vectorizes, unlike a search
      for (int key = 0; key < length; ++key) has_zero |= row[key] == 0;
      has_masked_score |= has_zero;
    }
  });
  if (!has_masked_score) return;
  for (size_t i = 0; i < queries.size(); ++i) {
    read_mask(queries[i], {keys_.first, count}, rows + i * pitch);
  }
  kernels_.transpose(staged, columns, stride);
  apply_fill(scores, columns, count * stride);
}

void ScoreMask::apply_transposed(std::span<const QueryIndex> queries, float* scores, int stride,
                                 int skipped_count, int count) const {
  if (spec_.has_bias || spec_.mask == MaskKind::kFull) {
    apply_transposed_operands(queries, scores, stride, count);
  }
  const int query_count = queries.size();
  const bool has_masked_prefix = is_key_mask_active_ || get_visible_begin(queries.back(), count);
  const int first_key = has_masked_prefix ? 0 : get_visible_end(queries[0], count);
  // The queries that see a key are consecutive, and move up with it.
  int begin = 0, end = spec_.sliding_window ? 0 : query_count;
  for (int key = std::max(first_key, skipped_count); key < count; ++key) {
    float* key_scores = scores + (key - skipped_count) * stride;
    while (begin < query_count && get_visible_end(queries[begin], count) <= key) ++begin;
    while (end < query_count && get_visible_begin(queries[end], count) <= key) ++end;
    const bool is_masked = spec_.mask == MaskKind::kKeys && key_mask_[key] == 0;
    apply_fill(key_scores, kAllMasked, is_masked ? query_count : begin);
    if (!is_masked) apply_fill(key_scores + end, kAllMasked, query_count - end);
    if (spec_.mask == MaskKind::kKeyWeights && key_mask_[key] != 0) {
      for (int query = 0; query < query_count; ++query) key_scores[query] += key_mask_[key];
    }
  }
  for (int query = 0; spec_.masks_queries && query < query_count; ++query) {
    if (!is_query_masked(queries[query])) continue;
    for (int key = 0; key < count; ++key) scores[key * stride + query] = spec_.fill;
  }
}

bool ScoreMask::is_query_masked(QueryIndex query) const {
  if (!spec_.masks_queries) return false;
  float value;
  read_mask(query, {query.position, 1}, &value);
  return value == 0;
}

void ScoreMask::read_mask(QueryIndex query, KeyRange keys, float* values) const {
  dispatch_index_type(spec_.mask_type, call_.mask.data, [&](const auto* mask) {
    mask += get_offset(call_.mask, query, keys.first);
    if (call_.mask.key_stride) {
      std::copy_n(mask, keys.count, values);
    } else {
      std::fill_n(values, keys.count, *mask);
    }
  });
}

int64_t ScoreMask::get_offset(const ScoreOperand& operand, QueryIndex query, int64_t key) const {
  return batch_ * operand.batch_stride + query.head * operand.head_stride +
         query.position * operand.query_stride + key * operand.key_stride;
}

// As an index among the selected keys.
int64_t ScoreMask::get_diagonal(QueryIndex query) const {
  const int64_t key = query.position + call_.causal_shift;
  const bool is_clamped = call_.clamps_diagonal && key >= call_.keys;
  return (is_clamped ? call_.keys - 1 : key) - keys_.first;
}

// These two bound the keys, among the first `count` selected ones, that causality and the sliding
// window leave visible.
int ScoreMask::get_visible_begin(QueryIndex query, int count) const {
  if (!spec_.sliding_window) return 0;
  return std::clamp<int64_t>(get_diagonal(query) + 1 - call_.sliding_window, 0, count);
}

int ScoreMask::get_visible_end(QueryIndex query, int count) const {
  const int64_t distance = spec_.causal == Causality::kNone ? call_.sliding_window : 1;
  return distance ? std::clamp<int64_t>(get_diagonal(query) + distance, 0, count) : count;
}

void ScoreMask::apply_fill(float* scores, const float* visible, int count) const {
  const float fill = spec_.fill;
  if (spec_.fill_replaces) {
    for (int key = 0; key < count; ++key) scores[key] = visible[key] == 0 ? fill : scores[key];
  } else {
    for (int key = 0; key < count; ++key) scores[key] += visible[key] == 0 ? fill : 0.f;
  }
}

void ScoreMask::record_skipped_fill(float fill) {
  max_skipped_fill_ = std::max(fill, max_skipped_fill_.value_or(fill));
}

}  // namespace onnxopt::cpu
