// FlashAttention-style attention on the CPU. A task iterates one block of queries over the blocks
// of keys with an online softmax, so only a few rows of scores exist at once.
#pragma once

#include <cmath>
#include <limits>
#include <utility>

#include "cpu/attention/disentangled_bias.h"
#include "cpu/attention/quantized_attention.h"
#include "cpu/attention/score_mask.h"
#include "cpu/microkernels/attention_table.h"
#include "cpu/partition.h"

namespace onnxopt::cpu {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
// Each task packs its keys and values again, which costs about as much as five queries.
inline constexpr int64_t kMinTaskRows = 64, kMaxTaskRows = 256;
// Up to this many rows, reading the keys in place is faster than packing them.
inline constexpr int kMaxFewQueries = 8;
// A task's first block is not prefetched, so it should be short.
inline constexpr int kFewQueryKeyBlockSize = 64;
// The rows whose row-major scores exist at once: a whole number of tiles that fits in L1.
inline constexpr int kGroupRows = 24;
// With transposed scores, a longer block of keys is no faster, and crowds L2.
inline constexpr int kTransposedKeyBlockSize = 128;
static_assert(kGroupRows <= kMaxQueryTileWidth,
              "scratch memory is sized for kMaxQueryTileWidth rows");
inline constexpr int kMaxGroups = kMaxTaskRows / 8;  // for two 128-bit vectors of queries per group

// Splits the rows into tiles before grouping them, so that as many tiles as possible are full.
class RowGroups {
 public:
  // The tiles divide `padded_rows` evenly, and the last one ends at `rows`.
  RowGroups(int rows, int padded_rows, int tile_rows, int tiles_per_group) {
    const EvenPartition tiles(padded_rows, ceil_div(padded_rows, tile_rows));
    const EvenPartition groups(tiles.part_count(), ceil_div(tiles.part_count(), tiles_per_group));
    part_count_ = groups.part_count();
    for (int group = 0; group < part_count_; ++group) {
      offsets_[group] = tiles.begin(groups.begin(group));
    }
    offsets_[part_count_] = rows;
  }

  int part_count() const { return part_count_; }
  int row_count() const { return offsets_[part_count_]; }
  int begin(int group) const { return offsets_[group]; }
  int size(int group) const { return offsets_[group + 1] - offsets_[group]; }

 private:
  int part_count_, offsets_[kMaxGroups + 1];
};

struct KernelTables {
  const BaseKernels& base;
  const AttentionKernels& attention;
  const QuantizedKernels* quantized;  // null for a float node
};

// A range of query rows of one key-value head. The rows are the queries of all heads that share it,
// ordered by position and then by head.
struct QueryBlock {
  int64_t batch, key_value_head, first_row;
  int rows;
  int64_t first_key, key_end;
};

// The online softmax's state after a range of keys, for at most kMaxFewQueries rows.
struct PartialAttention {
  std::optional<float> max_skipped_fill;
  float maxima[kMaxFewQueries], sums[kMaxFewQueries];
  float output_acc[kMaxFewQueries * kMaxHeadSize];
};

class AttentionTask {
 public:
  static int64_t get_workspace_size(const AttentionSpec& spec, int64_t rows, int64_t keys) {
    const int64_t bias_size = get_bias_workspace_size(spec, rows, keys);
    const int64_t head_size = round_up_to_panel(spec.head_size);
    if (rows <= kMaxFewQueries) return bias_size + rows * (2 * head_size + kFewQueryKeyBlockSize);
    const int64_t block_keys = round_up_to_panel(std::min<int64_t>(keys, kKeyBlockSize));
    return bias_size + 2 * (round_up_to_panel(rows) + block_keys) * head_size +
           kMaxQueryTileWidth * block_keys;
  }

  AttentionTask(const AttentionSpec& spec, const AttentionCall& call, const KernelTables& kernels,
                const QueryBlock& block, const QueryBlock& next_block, float* workspace)
      : spec_(spec),
        call_(call),
        kernels_(kernels.base),
        attention_kernels_(kernels.attention),
        block_(block),
        next_block_(next_block),
        mask_(spec, call, kernels.base, block.batch),
        disentangled_bias_(spec, call, kernels.base, workspace),
        output_stride_(round_up_to_panel(spec.head_size)),
        should_pack_(block.rows > kMaxFewQueries) {
    const int64_t padded_rows = should_pack_ ? round_up_to_panel(block.rows) : block.rows;
    const int64_t packed_size = should_pack_ *
                                round_up_to_panel(std::min<int64_t>(call.keys, kKeyBlockSize)) *
                                output_stride_;
    scaled_queries_ = workspace + get_bias_workspace_size(spec, block.rows, call.keys);
    output_acc_ = scaled_queries_ + padded_rows * output_stride_;
    packed_keys_ = output_acc_ + padded_rows * output_stride_;
    packed_values_ = packed_keys_ + packed_size;
    scores_ = packed_values_ + packed_size;
    if (kernels.quantized &&
        QuantizedAttention::is_profitable(block.rows, call.keys, spec.head_size)) {
      quantized_.emplace(*kernels.quantized, spec.head_size);
    }
    is_transposed_ = should_pack_ && !quantized_ &&
                     ScoreMask::supports_transposed_scores(spec, call.keys) &&
                     is_transposing_profitable();
    key_block_size_ = is_transposed_ ? kTransposedKeyBlockSize
                      : should_pack_ ? kKeyBlockSize
                                     : kFewQueryKeyBlockSize;
  }

  void run() {
    compute_rows(block_.first_row, block_.rows, true);
    const auto is_exact = [&, fill = mask_.get_max_skipped_fill()](int row) {
      return ScoreMask::is_skipping_exact(fill, row_maxima_[row]);
    };
    // A fully masked row spreads its weight over the masked keys, so it is recomputed with no
    // skipping.
    int first = 0, end = block_.rows;
    while (first < end && is_exact(first)) ++first;
    while (first < end && is_exact(end - 1)) --end;
    if (first < end) compute_rows(block_.first_row + first, end - first, false);
  }

  // For a block with a part of the keys.
  void run_partially(PartialAttention& result) {
    accumulate_rows(block_.first_row, block_.rows, true);
    result.max_skipped_fill = mask_.get_max_skipped_fill();
    std::copy_n(row_maxima_, block_.rows, result.maxima);
    std::copy_n(row_sums_, block_.rows, result.sums);
    std::copy_n(output_acc_, block_.rows * output_stride_, result.output_acc);
  }

  // For a block with all keys: stores the result of its parts. A row that is fully masked or not
  // finite is rare, so the block then runs again as a whole.
  void combine(std::span<const PartialAttention> parts) {
    initialize_rows(block_.first_row, block_.rows);
    for (int row = 0; row < block_.rows; ++row) {
      float& maximum = row_maxima_[row];
      for (const PartialAttention& part : parts) maximum = std::max(maximum, part.maxima[row]);
      float* row_acc = output_acc_ + row * output_stride_;
      for (const PartialAttention& part : parts) {
        if (!ScoreMask::is_skipping_exact(part.max_skipped_fill, maximum)) return run();
        const float weight = std::exp(part.maxima[row] - maximum);
        row_sums_[row] += weight * part.sums[row];
        const MatrixView part_acc{part.output_acc + row * output_stride_, ElementType::kF32, 0, 1,
                                  spec_.head_size};
        kernels_.gemv_transposed(part_acc, &weight, row_acc);
      }
      if (!(row_sums_[row] > 0)) return run();
    }
    store_output(0, block_.rows);
  }

 private:
  static int64_t get_bias_workspace_size(const AttentionSpec& spec, int64_t rows, int64_t keys) {
    if (!spec.is_disentangled) return 0;
    return DisentangledBias::get_workspace_size(rows, std::min<int64_t>(keys, kKeyBlockSize),
                                                spec.head_size);
  }

  // Transposed scores pad the rows to whole vectors. In exchange they save the transpose of the
  // keys and the per-row reductions, which dominate where there are few keys.
  bool is_transposing_profitable() const {
    const int padding = round_up_to_vector(block_.rows) - block_.rows;
    return padding <= (call_.keys <= 4 * block_.rows ? block_.rows : block_.rows / 6);
  }

  template <class Data>
  Data* get_row(const HeadsView<Data>& heads, int64_t batch, QueryIndex row) const {
    return get_element_ptr(heads.data, spec_.output_type,
                           batch * heads.batch_stride + row.head * heads.head_stride +
                               row.position * heads.row_stride);
  }

  template <class Data>
  MatrixView get_rows(const HeadsView<Data>& heads, const QueryBlock& block, int64_t first,
                      int64_t count) const {
    return {get_row(heads, block.batch, {block.key_value_head, first}), spec_.output_type,
            heads.row_stride, count, spec_.head_size};
  }

  MatrixView get_rows(const HeadsView<const void>& heads, KeyRange keys) const {
    return get_rows(heads, block_, keys.first, keys.count);
  }

  int count_block_keys(const QueryBlock& block, int64_t first) const {
    return std::min<int64_t>(key_block_size_, block.key_end - first);
  }

  // The block of keys or values after the one at `start`, which may be the next task's first.
  MatrixView get_next_rows(const HeadsView<const void>& heads, int64_t start) const {
    const bool is_last = start + key_block_size_ >= block_.key_end;
    const QueryBlock& block = is_last ? next_block_ : block_;
    const int64_t first = is_last ? block.first_key : start + key_block_size_;
    return get_rows(heads, block, first, count_block_keys(block, first));
  }

  // Prefetches what follows the key block at `start`: the next key block, or the output and the
  // next task's inputs.
  void plan_prefetch(int64_t start, int64_t mac_count) {
    prefetcher_.clear();
    if (start + key_block_size_ >= block_.key_end && spec_.heads == spec_.key_value_heads) {
      prefetcher_.add(get_rows(call_.output, block_, block_.first_row, block_.rows));
      prefetcher_.add(get_rows(call_.query, next_block_, next_block_.first_row, next_block_.rows));
    }
    prefetcher_.add(get_next_rows(call_.key, start));
    prefetcher_.add(get_next_rows(call_.value, start));
    prefetcher_.set_rate(mac_count);
  }

  void initialize_rows(int64_t first_row, int rows) {
    const int64_t group_size = spec_.heads / spec_.key_value_heads;
    int64_t position = first_row / group_size, head = first_row % group_size;
    for (int row = 0; row < rows; ++row) {
      queries_[row] = {block_.key_value_head * group_size + head, position};
      if (++head == group_size) head = 0, ++position;
    }
    std::fill_n(row_maxima_, round_up_to_vector(rows), kMinusInfinity);
    std::fill_n(row_sums_, round_up_to_vector(rows), 0.f);
    if (!should_pack_) std::fill_n(output_acc_, rows * output_stride_, 0.f);
  }

  RowGroups accumulate_rows(int64_t first_row, int rows, bool should_skip) {
    initialize_rows(first_row, rows);
    const RowGroups groups =
        is_transposed_ ? RowGroups(rows, round_up_to_vector(rows), kernels_.lanes, kMaxQueryVectors)
                       : RowGroups(rows, rows, kernels_.mr, kGroupRows / kernels_.mr);
    process_key_blocks(groups, should_skip);
    return groups;
  }

  void compute_rows(int64_t first_row, int rows, bool should_skip) {
    const RowGroups groups = accumulate_rows(first_row, rows, should_skip);
    for (int group = 0; group < groups.part_count(); ++group) {
      store_output(groups.begin(group), groups.size(group));
    }
    zero_nan_rows(rows);
  }

  int round_up_to_vector(int rows) const { return (rows + kernels_.lanes - 1) & -kernels_.lanes; }

  QueryTile get_query_tile(int first) {
    const int64_t offset = first * spec_.head_size;
    return {spec_.head_size,        scaled_queries_ + offset, scores_,
            output_acc_ + offset,   row_maxima_ + first,      row_sums_ + first,
            prefetcher_.get_queue()};
  }

  const QueryTileKernels& get_tile_kernels(int rows) const {
    return attention_kernels_.by_vector_count[ceil_div(rows, kernels_.lanes)];
  }

  template <class Data>
  void get_row_pointers(const HeadsView<Data>& heads, int first, int rows, Data** pointers) const {
    if (spec_.heads != spec_.key_value_heads) {
      for (int i = 0; i < rows; ++i)
        pointers[i] = get_row(heads, block_.batch, queries_[first + i]);
      return;
    }
    Data* const first_row = get_row(heads, block_.batch, queries_[first]);
    for (int i = 0; i < rows; ++i)
      pointers[i] = get_element_ptr(first_row, spec_.output_type, i * heads.row_stride);
  }

  void load_queries(int first, int rows) {
    const void* pointers[kMaxQueryTileWidth];
    get_row_pointers(call_.query, first, rows, pointers);
    if (is_transposed_) {
      return get_tile_kernels(rows).load_queries(get_query_tile(first), spec_.output_type, pointers,
                                                 rows, spec_.scale);
    }
    for (int i = 0; i < rows; ++i) {
      kernels_.upcast_and_scale(spec_.output_type, pointers[i], spec_.head_size,
                                scaled_queries_ + (first + i) * spec_.head_size, spec_.scale);
    }
    if (quantized_) quantized_->quantize_queries(scaled_queries_ + first * spec_.head_size, rows);
  }

  void process_key_blocks(const RowGroups& groups, bool should_skip) {
    bool is_started[kMaxGroups] = {};
    for (int64_t start = block_.first_key; start < block_.key_end; start += key_block_size_) {
      KeyRange keys =
          mask_.select_keys({start, count_block_keys(block_, start)}, queries_[0], should_skip);
      int key_counts[kMaxGroups], max_key_count = 0;
      int64_t score_count = 0;
      for (int group = 0; group < groups.part_count(); ++group) {
        const QueryIndex* queries = queries_ + groups.begin(group);
        int count = 0;
        for (int row = groups.size(group) - 1; row >= 0 && count < keys.count; --row) {
          count = std::max(count, mask_.count_required_keys(queries[row]));
        }
        key_counts[group] = count;
        max_key_count = std::max(max_key_count, count);
        score_count += count * groups.size(group);
      }
      keys.count = max_key_count;
      if (keys.count == 0) continue;
      if (spec_.is_disentangled) compute_disentangled_bias(groups.row_count(), keys);
      if (should_pack_) {
        pack_key_block(keys);
        plan_prefetch(start, 2 * score_count * spec_.head_size);
      }
      for (int group = 0; group < groups.part_count(); ++group) {
        if (key_counts[group] == 0) continue;
        const KeyRange group_keys{keys.first, key_counts[group]};
        const bool should_accumulate = std::exchange(is_started[group], true);
        const int first = groups.begin(group), rows = groups.size(group);
        if (!should_accumulate) load_queries(first, rows);
        if (is_transposed_) {
          process_query_tile(first, rows, group_keys.count, keys.count, should_accumulate);
        } else if (should_pack_) {
          process_row_group(first, rows, group_keys.count, keys.count, should_accumulate);
        } else {
          process_few_queries(first, rows, group_keys, start);
        }
      }
    }
  }

  void compute_disentangled_bias(int rows, KeyRange keys) {
    const int64_t position = queries_[0].position;
    disentangled_bias_.compute(block_.key_value_head, get_rows(call_.query, block_, position, rows),
                               get_rows(call_.key, keys), position - keys.first);
  }

  void pack_key_block(KeyRange keys) {
    if (is_transposed_) {
      kernels_.pack_rows(get_rows(call_.key, keys), packed_keys_);
      // compute_scores reads these rows, and stale values could be slow subnormals.
      std::fill_n(packed_keys_ + keys.count * output_stride_,
                  (-keys.count & (kKeyAlignment - 1)) * kPanelWidth, 0.f);
    } else {
      kernels_.pack_transposed(get_rows(call_.key, keys), packed_keys_);
    }
    kernels_.pack_rows(get_rows(call_.value, keys), packed_values_);
    if (quantized_) quantized_->quantize_key_value_block(packed_keys_, packed_values_, keys.count);
  }

  void process_query_tile(int first, int rows, int key_count, int packed_count,
                          bool should_accumulate) {
    const QueryTileKernels& kernels = get_tile_kernels(rows);
    const QueryTile tile = get_query_tile(first);
    const int64_t panel_stride = packed_count * kPanelWidth;
    const int window_start =
        spec_.is_disentangled ? 0 : mask_.skip_keys_before_window(queries_[first]);
    const int skipped_count = std::min(window_start, key_count - 1) & -kKeyAlignment;
    const int count = key_count - skipped_count, offset = skipped_count * kPanelWidth;
    const int stride = round_up_to_vector(rows);
    kernels.compute_scores(tile, {packed_keys_ + offset, panel_stride, count});
    apply_softcap(count * stride);
    add_disentangled_bias(first, rows, count, stride);
    mask_.apply_transposed({queries_ + first, size_t(rows)}, scores_, stride, skipped_count,
                           key_count);
    kernels.accumulate_values(tile, {packed_values_ + offset, panel_stride, count},
                              !should_accumulate);
  }

  void process_row_group(int first, int rows, int key_count, int packed_count,
                         bool should_accumulate) {
    const int64_t head_size = spec_.head_size, stride = round_up_to_panel(key_count);
    const SmallGemmArgs qk_args{.a = scaled_queries_ + first * head_size,
                                .lda = head_size,
                                .packed_b = packed_keys_,
                                .packed_k = head_size,
                                .c = scores_,
                                .ldc = stride,
                                .m = rows,
                                .k = head_size,
                                .n = key_count,
                                .should_accumulate = false};
    run_small_gemm(kernels_, quantized_ ? quantized_->make_qk_args(qk_args) : qk_args, prefetcher_);
    mask_rows(first, rows, key_count);
    update_softmax(first, rows, key_count);
    const SmallGemmArgs pv_args{.a = scores_,
                                .lda = stride,
                                .packed_b = packed_values_,
                                .packed_k = packed_count,
                                .c = output_acc_ + first * output_stride_,
                                .ldc = output_stride_,
                                .m = rows,
                                .k = key_count,
                                .n = head_size,
                                .should_accumulate = should_accumulate};
    run_small_gemm(kernels_, quantized_ ? quantized_->make_pv_args(pv_args) : pv_args, prefetcher_);
  }

  // Each GEMM prefetches half of the block after the one at `start`, if its rows are contiguous.
  void process_few_queries(int first, int rows, KeyRange keys, int64_t start) {
    const FewQueries queries{.count = rows,
                             .queries = scaled_queries_ + first * spec_.head_size,
                             .scores = scores_,
                             .output_acc = output_acc_ + first * output_stride_,
                             .score_stride = round_up_to_panel(keys.count),
                             .output_stride = output_stride_};
    const MatrixView next_keys = get_next_rows(call_.key, start);
    const MatrixView next_values = get_next_rows(call_.value, start);
    const bool is_contiguous =
        next_keys.stride == spec_.head_size && next_values.stride == spec_.head_size;
    KeyValueBytes next{
        static_cast<const char*>(next_keys.data), static_cast<const char*>(next_values.data),
        is_contiguous * next_keys.rows * spec_.head_size * get_element_size(spec_.output_type) / 2};
    attention_kernels_.compute_few_scores(queries, get_rows(call_.key, keys), next);
    mask_rows(first, rows, keys.count);
    update_softmax(first, rows, keys.count);
    next.keys += next.count, next.values += next.count;
    attention_kernels_.accumulate_few_values(queries, get_rows(call_.value, keys), next);
  }

  void apply_softcap(int64_t score_count) {
    if (spec_.softcap) attention_kernels_.apply_softcap(scores_, score_count, spec_.softcap);
  }

  void add_disentangled_bias(int first, int rows, int key_count, int64_t stride) {
    if (!spec_.is_disentangled) return;
    disentangled_bias_.add_to_scores(scores_, stride, is_transposed_, first, rows, key_count);
  }

  // For row-major scores.
  void mask_rows(int first, int rows, int key_count) {
    const int64_t stride = round_up_to_panel(key_count);
    apply_softcap(rows * stride);
    add_disentangled_bias(first, rows, key_count, stride);
    for (int row = 0; row < rows; ++row) {
      float* scores = scores_ + row * stride;
      mask_.apply(queries_[first + row], scores, key_count);
      std::fill(scores + key_count, scores + stride, kMinusInfinity);
    }
  }

  // Exponentiates the scores relative to each row's running max, and rescales the earlier results.
  void update_softmax(int first, int rows, int keys) {
    float previous_maxima[kGroupRows], block_sums[kGroupRows];
    std::copy_n(row_maxima_ + first, rows, previous_maxima);
    if (quantized_) {
      quantized_->exponentiate_scores(scores_, rows, keys, row_maxima_ + first, block_sums);
    } else {
      kernels_.exponentiate_scores(scores_, rows, round_up_to_panel(keys), row_maxima_ + first,
                                   block_sums);
    }
    for (int i = 0, row = first; i < rows; ++i, ++row) {
      if (previous_maxima[i] < row_maxima_[row] && previous_maxima[i] != kMinusInfinity) {
        const float correction = std::exp(previous_maxima[i] - row_maxima_[row]);
        row_sums_[row] *= correction;
        float* row_acc = output_acc_ + row * output_stride_;
        kernels_.upcast_and_scale(ElementType::kF32, row_acc, output_stride_, row_acc, correction);
      }
      row_sums_[row] += block_sums[i];
    }
  }

  void store_output(int first, int rows) {
    void* pointers[kMaxQueryTileWidth];
    get_row_pointers(call_.output, first, rows, pointers);
    if (is_transposed_) {
      return get_tile_kernels(rows).store_output(get_query_tile(first), spec_.output_type, pointers,
                                                 rows);
    }
    for (int i = 0, row = first; i < rows; ++i, ++row) {
      kernels_.scale_and_downcast(spec_.output_type, output_acc_ + row * output_stride_,
                                  spec_.head_size, pointers[i], 1 / row_sums_[row]);
    }
  }

  // Overwrites the output rows whose NaN weights the node replaces by zeros.
  void zero_nan_rows(int rows) {
    const bool should_zero_masked_rows = spec_.zeros_nan_rows || call_.keys == 0;
    const bool should_zero_nan_rows = spec_.zeros_nan_rows && !spec_.zeros_only_masked_rows;
    const float* zeroed_row = nullptr;
    for (int row = 0; row < rows; ++row) {
      const float sum = row_sums_[row];
      if (sum > 0 || !(sum == 0 ? should_zero_masked_rows : should_zero_nan_rows)) continue;
      if (!zeroed_row) zeroed_row = apply_zero_weights(output_acc_);
      kernels_.downcast(spec_.output_type, zeroed_row, spec_.head_size,
                        get_row(call_.output, block_.batch, queries_[row]));
    }
  }

  // The result is zero, but NaN in each column where a value is not finite.
  const float* apply_zero_weights(float* row_acc) const {
    static constexpr float kZeros[kKeyBlockSize] = {};
    std::fill_n(row_acc, output_stride_, 0.f);
    for (int64_t start = 0; start < call_.keys; start += key_block_size_) {
      kernels_.gemv_transposed(get_rows(call_.value, {start, count_block_keys(block_, start)}),
                               kZeros, row_acc);
    }
    return row_acc;
  }

  const AttentionSpec& spec_;
  const AttentionCall& call_;
  const BaseKernels& kernels_;
  const AttentionKernels& attention_kernels_;
  // next_block_ is the one that this thread is likely to run next.
  const QueryBlock block_, next_block_;
  Prefetcher prefetcher_;
  ScoreMask mask_;
  DisentangledBias disentangled_bias_;
  std::optional<QuantizedAttention> quantized_;
  const int64_t output_stride_;
  const bool should_pack_;
  bool is_transposed_;  // scores have one row per key; see attention_table.h
  int key_block_size_;

  float *scaled_queries_, *output_acc_, *packed_keys_, *packed_values_, *scores_;
  QueryIndex queries_[kMaxTaskRows];
  float row_maxima_[kMaxTaskRows];  // running max of each row's scores
  float row_sums_[kMaxTaskRows];    // running softmax denominator
};

}  // namespace onnxopt::cpu
