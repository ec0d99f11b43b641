// A cache-blocked GEMM with a prepacked weight and a fused epilogue, split into independent tasks.
#pragma once

#include <algorithm>

#include "cpu/gemm/paired_weight.h"
#include "cpu/microkernels/block_table.h"
#include "cpu/microkernels/quantized_table.h"
#include "cpu/partition.h"

namespace onnxopt::cpu {

// The block scales of a quantized weight.
struct PanelScales {
  const QuantizedKernels* kernels = nullptr;  // null for a float weight
  const float* data = nullptr;
  int64_t block_count = 0;  // per column
  // `data` is then each panel's table of block_count x kPanelWidth words; see affine_table.h.
  bool is_affine = false;
};

// A block-quantized weight, which a task dequantizes to float32 one weight block at a time.
struct BlockSource {
  const BlockKernels* kernels = nullptr;  // null for any other weight
  const BlockPanels* panels = nullptr;
};

// A k_size x columns matrix in WeightLayout::kPanels. A quantized weight has the type kF32, counts
// k_size in 32-bit words, and multiplies quantized rows.
struct PackedWeight {
  const void* data;
  ElementType type;
  int64_t k_size, columns;
  int interleave_count = 1;  // matrices whose panels alternate; `data` points at the first
  PanelScales scales = {};
  BlockSource blocks = {};
  const PairedWeight* paired = nullptr;  // allows the paired GEMM

  int64_t panel_count() const { return ceil_div(columns, kPanelWidth); }
  int64_t k_stride_bytes() const {
    return blocks.panels ? kPanelWidth * blocks.panels->bits / 8
                         : kPanelWidth * get_element_size(type);
  }
  int64_t stored_panel_bytes() const {
    return blocks.panels ? blocks.panels->panel_bytes : k_size * k_stride_bytes();
  }
  int64_t panel_bytes() const { return interleave_count * stored_panel_bytes(); }
  int64_t scale_stride() const { return interleave_count * scales.block_count * kPanelWidth; }
  // Returns the submatrix of `columns` columns that starts at stored panel `panel`.
  PackedWeight slice_panels(int64_t panel, int64_t columns) const {
    return {static_cast<const char*>(data) + panel * stored_panel_bytes(),
            type,
            k_size,
            columns,
            interleave_count,
            {scales.kernels, scales.data + panel * scales.block_count * kPanelWidth,
             scales.block_count, scales.is_affine},
            blocks,
            paired};
  }
  PackedWeight get_second_matrix() const { return slice_panels(1, columns); }
};

// An A operand that is read through an indirection buffer, such as a convolution's im2col matrix.
// Each row consists of segment_count() contiguous segments of equal length.
class IndirectInput {
 public:
  virtual int64_t segment_count() const = 0;
  // Each group has its own weight panels and output columns, which follow those of the previous
  // group. Its segments start where the previous group's end.
  virtual int64_t group_count() const = 0;
  // Writes a pointer to element `offset` of each requested segment, as [segment][row].
  virtual void fill_indirection(int64_t first_row, int64_t rows, int64_t first_segment,
                                int64_t segment_count, int64_t offset,
                                const float** indirection) const = 0;

 protected:
  ~IndirectInput() = default;
};

// A band chain's results must not depend on its bands, as a paired GEMM's would.
inline PackedWeight allow_pairs(const RunContext& context, PackedWeight weight,
                                const PairedWeight* paired) {
  weight.paired = context.is_in_band_chain() ? nullptr : paired;
  return weight;
}

// `segment_count` is that of an indirect input, or 0. A K block is then a whole number of
// segments, or part of one.
int64_t select_block_k(const PackedWeight& weight, int64_t segment_count);

// In a full model, weights come from DRAM. Each of the `tile_count` tiles of a weight block
// prefetches its part of the next block, which has `k_size` rows, and then advances the address.
PrefetchPlan plan_shared_prefetch(const PackedWeight& weight, const char* next_weights,
                                  int64_t k_size, int64_t tile_count);
inline void advance_prefetch(GemmArgs& args) {
  args.prefetch.address +=
      args.k_size / kPrefetchInterval * args.segment_count * args.prefetch.increment;
}

// For a gated node: the index of the op that reads the second GEMM's result, and an epilogue that
// adds that GEMM's bias.
int find_gate_op(const Epilogue& epilogue);
Epilogue make_gate_epilogue(const Epilogue& epilogue, const OutputView& output);

// A task computes one M block by one N block. It runs all its tiles on one weight block at a time,
// so weights are read from memory once per M block and are not packed at run time.
//
// The summation order depends only on K, so a row's result does not depend on the thread count nor,
// unless the weight is paired, on the other rows.
class Gemm {
 public:
  // `indirect_input`, if not null, replaces `a`. `a_row_stride` is as in Tensor.
  Gemm(const BaseKernels& kernels, const float* a, int64_t m, const PackedWeight& weight,
       const Epilogue& epilogue, const IndirectInput* indirect_input = nullptr,
       int64_t a_row_stride = 0);

  int64_t task_count() const { return m_blocks_.part_count() * n_blocks_.part_count(); }
  // What each task needs for an upcast weight block, or for the rows that it scales.
  int64_t workspace_bytes() const;
  void run_task(int64_t task, float* workspace) const;
  // Runs all tasks on onnxruntime's thread pool. A paired weight requires this.
  void run(const RunContext& context, const Arena& arena);

 private:
  // block_k_ x NR weights, starting at row `k`.
  struct WeightBlock {
    int64_t n_tile, k;
  };

  // A task's buffers for its M block and the current K block.
  struct TaskState {
    int64_t m_block;
    const float* const* indirection;  // for an indirect input
    float* partial_sums;
    const float* scaled_rows;  // for a paired weight
  };

  void plan_tasks(int64_t m);
  int64_t count_tiles_per_n_block(int64_t n_tile_count) const;
  void scale_tiles(int64_t first_tile, int64_t end_tile, int64_t k, const float* const* indirection,
                   float* dst) const;
  void fill_indirection(int64_t first_row, int64_t rows, int64_t k,
                        const float** indirection) const;
  void run_block(int64_t m_block, int64_t n_block, const char* next_task_weights,
                 float* workspace) const;
  void run_gated_block(int64_t m_block, int64_t n_block, const char* next_weights,
                       float* workspace) const;
  GemmArgs prepare_gemm_args(WeightBlock weight_block, float* workspace) const;
  PrefetchPlan plan_prefetch(WeightBlock weight_block, const char* next_weights,
                             int64_t tile_count) const;
  PrefetchPlan plan_input_prefetch(int64_t m_block, int64_t n_tile) const;
  void run_weight_block(GemmArgs& args, ElementType weight_type, WeightBlock weight_block,
                        TaskState state) const;

  bool has_multiple_k_blocks() const { return block_k_ < weight_.k_size; }
  int64_t get_group(WeightBlock weight_block) const {
    return weight_block.n_tile < n_tiles_per_group_ ? 0 : weight_block.n_tile / n_tiles_per_group_;
  }
  int64_t get_panel_in_group(WeightBlock weight_block) const {
    return (weight_block.n_tile - get_group(weight_block) * n_tiles_per_group_) * nr_panels_;
  }
  // A tile of n rows has n times this many floats, which includes its terms.
  int64_t scaled_row_stride() const { return block_k_ + kPairPeriod; }
  int64_t max_block_rows() const { return m_blocks_.size(0) * m_tiles_.size(0); }
  int nr() const { return nr_panels_ * kPanelWidth; }
  int64_t float_weight_block_bytes() const { return block_k_ * nr() * sizeof(float); }
  const char* get_weight_ptr(WeightBlock weight_block) const;
  const float* get_scales_ptr(WeightBlock weight_block) const;
  void prefetch_scales(WeightBlock weight_block) const;
  // Returns the length of the part of an input segment that `k_size` weight rows multiply.
  int64_t get_input_length(int64_t k_size) const {
    return weight_.scales.kernels ? weight_.scales.kernels->get_row_length(k_size) : k_size;
  }
  int64_t get_k_size(WeightBlock weight_block) const {
    const bool is_segment_split = indirect_input_ && block_k_ < segment_length_;
    return std::min(block_k_, is_segment_split ? segment_length_ - weight_block.k % segment_length_
                                               : weight_.k_size - weight_block.k);
  }
  int64_t count_segments(WeightBlock weight_block) const {
    return ceil_div(get_k_size(weight_block), segment_length_);
  }
  int64_t get_first_row(int64_t m_block) const { return m_tiles_.begin(m_blocks_.begin(m_block)); }
  int64_t count_rows(int64_t m_block) const {
    return get_first_row(m_block + 1) - get_first_row(m_block);
  }
  int count_columns(WeightBlock weight_block) const {
    return std::min<int64_t>(nr(),
                             weight_.columns - get_panel_in_group(weight_block) * kPanelWidth);
  }

  const BaseKernels& kernels_;
  const float* a_;
  const IndirectInput* indirect_input_;
  PackedWeight weight_;
  int64_t lda_;
  const Epilogue* epilogue_;
  RegisterEpilogue register_epilogue_;

  const PairedWeight* paired_ = nullptr;
  // Either all rows are scaled beforehand, as [K block][row], or each task computes whole rows and
  // scales them in its own cache.
  float* shared_scaled_rows_ = nullptr;
  bool do_tasks_scale_rows_ = false;
  bool is_gated_ = false;
  bool is_input_streamed_;
  int64_t segment_length_;
  int nr_panels_;  // tile width in panels
  int64_t n_tiles_per_group_;
  int64_t block_k_;
  EvenPartition m_tiles_;   // partitions the rows
  EvenPartition m_blocks_;  // partitions the M tiles
  EvenPartition n_blocks_;  // partitions the N tiles
};

inline void run_gemm(const RunContext& context, const Arena& arena, Gemm gemm) {
  gemm.run(context, arena);
}

}  // namespace onnxopt::cpu
