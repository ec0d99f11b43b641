// Runs a Gemm's tasks, which gemm_plan.cpp has sized.
#include "cpu/gemm/gemm.h"

#include <algorithm>
#include <utility>

#include "cpu/operands.h"
#include "cpu/prefetch.h"

namespace onnxopt::cpu {
namespace {

// The epilogue runs on this many rows at once: enough to amortize its dispatch, and still in cache.
constexpr int kEpilogueBatchRows = 48;

}  // namespace

PrefetchPlan plan_shared_prefetch(const PackedWeight& weight, const char* next_weights,
                                  int64_t k_size, int64_t tile_count) {
  // With few tiles, each must prefetch more than one cache line per interval, and several streams
  // get more memory bandwidth than one.
  const int stream_count = tile_count < kPrefetchInterval ? kPrefetchInterval : 1;
  return {
      .address = reinterpret_cast<uintptr_t>(next_weights),
      .panel_bytes = weight.panel_bytes(),
      .increment = ceil_div(kPrefetchInterval * weight.k_stride_bytes(), tile_count * stream_count),
      .stream_stride = stream_count > 1 ? k_size * weight.k_stride_bytes() / stream_count : 0};
}

int find_gate_op(const Epilogue& epilogue) {
  int index = 0;
  while (epilogue.ops[index].kind != OperandKind::kGemm) ++index;
  return index;
}

Epilogue make_gate_epilogue(const Epilogue& epilogue, const OutputView& output) {
  static constexpr EpilogueOp kAddBias{Operation::kAdd, OperandKind::kColumn};
  return {&kAddBias, 1, {epilogue.operands[find_gate_op(epilogue)]}, output};
}

void Gemm::run(const RunContext& context, const Arena& arena) {
  const int64_t m = get_first_row(m_blocks_.part_count()), block_size = m * scaled_row_stride();
  const bool should_scale = paired_ && !do_tasks_scale_rows_;
  const FloatWorkspace scaled_rows(
      context, arena, should_scale ? ceil_div(weight_.k_size, block_k_) * block_size : 0);
  if ((shared_scaled_rows_ = scaled_rows.data())) {
    const int64_t max_rows =
        std::min(kElementsPerTask / weight_.k_size, kMaxIndirectionSize / kMaxBlockSegments);
    const int64_t max_tiles = std::max<int64_t>(max_rows / m_tiles_.size(0), 1);
    parallel_for_even_ranges(
        context, m_tiles_.part_count(), max_tiles, [&](int64_t tile, int64_t end) {
          const float* indirection[kMaxIndirectionSize];
          const int64_t row = m_tiles_.begin(tile);
          float* dst = shared_scaled_rows_ + row * scaled_row_stride();
          for (int64_t k = 0; k < weight_.k_size; k += block_k_, dst += block_size) {
            fill_indirection(row, m_tiles_.begin(end) - row, k, indirection);
            scale_tiles(tile, end, k, indirection, dst);
          }
        });
  }
  const int64_t workspace_size = workspace_bytes() / sizeof(float);
  parallel_for(context, task_count(), [&](int64_t task) {
    run_task(task, TaskWorkspace(context, arena, workspace_size).data());
  });
}

void Gemm::fill_indirection(int64_t first_row, int64_t rows, int64_t k,
                            const float** indirection) const {
  if (!indirect_input_) return;
  indirect_input_->fill_indirection(first_row, rows, k / segment_length_, count_segments({0, k}),
                                    get_input_length(k % segment_length_), indirection);
}

void Gemm::scale_tiles(int64_t first_tile, int64_t end_tile, int64_t k,
                       const float* const* indirection, float* dst) const {
  const int64_t first_row = m_tiles_.begin(first_tile);
  GemmArgs args = prepare_gemm_args({0, k}, nullptr);
  args.lda = indirect_input_ ? m_tiles_.begin(end_tile) - first_row : lda_;
  for (int64_t tile = first_tile; tile < end_tile; ++tile) {
    const int64_t row = m_tiles_.begin(tile);
    if (indirect_input_) {
      args.indirection = indirection + (row - first_row);
    } else {
      args.a = a_ + row * lda_ + k;
    }
    paired_->kernels().scale_tile(args, m_tiles_.size(tile), paired_->rms(),
                                  dst + (row - first_row) * scaled_row_stride());
  }
}

void Gemm::run_task(int64_t task, float* workspace) const {
  const int64_t n_block_count = n_blocks_.part_count(), m_block = task / n_block_count,
                n_block = task % n_block_count;
  // onnxruntime gives each thread consecutive tasks.
  const char* next_weights =
      get_weight_ptr({n_block + 1 < n_block_count ? n_blocks_.begin(n_block + 1) : 0, 0});
  if (is_gated_) return run_gated_block(m_block, n_block, next_weights, workspace);
  run_block(m_block, n_block, next_weights, workspace);
}

// The second GEMM writes its block to the stack, where the first GEMM's epilogue reads it.
void Gemm::run_gated_block(int64_t m_block, int64_t n_block, const char* next_weights,
                           float* workspace) const {
  alignas(kCacheLineBytes) float gate[kMaxBlockAccumulators];
  const int64_t n_tile = n_blocks_.begin(n_block), stride = n_blocks_.size(n_block) * nr();
  const OutputView output =
      make_region_output(gate, stride, {get_first_row(m_block), n_tile * nr(), 0, 0});

  Epilogue epilogue = make_gate_epilogue(*epilogue_, output);
  Gemm pass = *this;
  pass.epilogue_ = &epilogue;
  pass.register_epilogue_ = extract_register_epilogue(epilogue);
  pass.weight_ = weight_.get_second_matrix();
  pass.run_block(m_block, n_block, get_weight_ptr({n_tile, 0}), workspace);

  epilogue = *epilogue_;
  epilogue.operands[find_gate_op(epilogue)] = {output.data, ElementType::kF32, stride, nullptr,
                                               false};
  pass.register_epilogue_ = extract_register_epilogue(epilogue);
  pass.weight_ = weight_;
  pass.run_block(m_block, n_block, next_weights + weight_.panel_bytes() / 2, workspace);
}

// `next_task_weights` is the weight block that this thread is likely to need next.
void Gemm::run_block(int64_t m_block, int64_t n_block, const char* next_task_weights,
                     float* workspace) const {
  const int64_t first = n_blocks_.begin(n_block), end = first + n_blocks_.size(n_block);
  const int64_t first_row = get_first_row(m_block), rows = count_rows(m_block);
  const int64_t n_tile_acc_count = has_multiple_k_blocks() ? max_block_rows() * nr() : 0;
  alignas(kCacheLineBytes) float stack_sums[kMaxBlockAccumulators];
  float* const partial_sums =
      do_tasks_scale_rows_ ? workspace + max_block_rows() * scaled_row_stride() : stack_sums;
  float* const upcast_weights = paired_ ? nullptr : workspace;
  const float* indirection[kMaxIndirectionSize];

  for (int64_t k = 0, next_k; k < weight_.k_size; k = next_k) {
    next_k = k + get_k_size({first, k});
    const char* next_k_block_weights =
        next_k < weight_.k_size ? get_weight_ptr({first, next_k}) : next_task_weights;
    fill_indirection(first_row, rows, k, indirection);
    const float* scaled_rows = nullptr;
    if (do_tasks_scale_rows_) {
      scale_tiles(m_blocks_.begin(m_block), m_blocks_.begin(m_block + 1), k, indirection,
                  workspace);
      scaled_rows = workspace;
    } else if (paired_) {
      const int64_t m = get_first_row(m_blocks_.part_count());
      scaled_rows = shared_scaled_rows_ + (k / block_k_ * m + first_row) * scaled_row_stride();
    }
    for (int64_t n_tile = first; n_tile < end; ++n_tile) {
      const WeightBlock weight_block{n_tile, k};
      const char* next_weights =
          n_tile + 1 < end ? get_weight_ptr({n_tile + 1, k}) : next_k_block_weights;
      if (weight_.scales.kernels) prefetch_scales({n_tile + 1, k});
      GemmArgs args = prepare_gemm_args(weight_block, upcast_weights);
      args.prefetch = is_input_streamed_
                          ? plan_input_prefetch(m_block, n_tile)
                          : plan_prefetch(weight_block, next_weights, m_blocks_.size(m_block));
      run_weight_block(
          args, upcast_weights ? ElementType::kF32 : weight_.type, weight_block,
          {m_block, indirection, partial_sums + (n_tile - first) * n_tile_acc_count, scaled_rows});
    }
  }
}

const char* Gemm::get_weight_ptr(WeightBlock weight_block) const {
  return static_cast<const char*>(weight_.data) +
         (get_group(weight_block) * weight_.panel_count() + get_panel_in_group(weight_block)) *
             weight_.panel_bytes() +
         weight_block.k * weight_.k_stride_bytes();
}

const float* Gemm::get_scales_ptr(WeightBlock weight_block) const {
  const QuantizedKernels& kernels = *weight_.scales.kernels;
  const int64_t scale_block =
      weight_block.k / segment_length_ * kernels.count_blocks(segment_length_) +
      kernels.count_blocks(weight_block.k % segment_length_);
  return weight_.scales.data + weight_block.n_tile * nr_panels_ * weight_.scale_stride() +
         scale_block * kPanelWidth;
}

[[gnu::always_inline]] inline void Gemm::prefetch_scales(WeightBlock weight_block) const {
  const int panels =
      std::min<int64_t>(nr_panels_, weight_.panel_count() - weight_block.n_tile * nr_panels_);
  if (panels <= 0) return;
  const int scale_block_count =
      weight_.scales.is_affine
          ? weight_.scales.block_count
          : count_segments(weight_block) * weight_.scales.kernels->count_blocks(
                                               std::min(get_k_size(weight_block), segment_length_));
  prefetch_region(get_scales_ptr(weight_block), weight_.scale_stride(), ElementType::kF32,
                  {0, 0, panels, scale_block_count * kPanelWidth});
}

GemmArgs Gemm::prepare_gemm_args(WeightBlock weight_block, float* workspace) const {
  GemmArgs args{};
  args.segment_count = count_segments(weight_block);
  args.a_offset = get_group(weight_block) * get_input_length(segment_length_);
  args.k_size = std::min(get_k_size(weight_block), segment_length_);
  args.b = get_weight_ptr(weight_block);
  args.panel_bytes = weight_.panel_bytes();
  if (weight_.scales.kernels) {
    args.b_scales = get_scales_ptr(weight_block);
    args.b_scale_stride = weight_.scale_stride();
  }
  if (!workspace) return args;
  const int64_t count = get_k_size(weight_block) * kPanelWidth;
  for (int64_t panel = 0; panel < ceil_div(count_columns(weight_block), kPanelWidth); ++panel) {
    const char* source = args.b + panel * args.panel_bytes;
    if (const BlockPanels* blocks = weight_.blocks.panels) {
      weight_.blocks.kernels->dequantize(*blocks, (source - blocks->values) / blocks->panel_bytes,
                                         weight_block.k, get_k_size(weight_block),
                                         workspace + panel * count);
    } else {
      kernels_.upcast(weight_.type, source, count, workspace + panel * count);
    }
  }
  args.b = reinterpret_cast<const char*>(workspace);
  args.panel_bytes = count * sizeof(float);
  return args;
}

PrefetchPlan Gemm::plan_prefetch(WeightBlock weight_block, const char* next_weights,
                                 int64_t tile_count) const {
  // A single wide tile streams enough panels that the hardware prefetcher does better alone.
  if (tile_count == 1 && nr_panels_ > 2) {
    return {reinterpret_cast<uintptr_t>(get_weight_ptr(weight_block)), 0, 0, 0};
  }
  return plan_shared_prefetch(weight_, next_weights, get_k_size(weight_block), tile_count);
}

// Each N tile prefetches its part of the next M block of the input.
PrefetchPlan Gemm::plan_input_prefetch(int64_t m_block, int64_t n_tile) const {
  const int64_t length = get_input_length(weight_.k_size);
  const int64_t bytes_per_n_tile =
      count_rows(m_block) * length * sizeof(float) / n_tiles_per_group_;
  const int64_t interval_count =
      m_blocks_.size(m_block) * ceil_div(weight_.k_size, kPrefetchInterval);
  const auto next_input = reinterpret_cast<uintptr_t>(a_ + get_first_row(m_block + 1) * length);
  return {.address = next_input + n_tile * bytes_per_n_tile,
          .panel_bytes = 0,
          .increment = ceil_div(bytes_per_n_tile, interval_count),
          .stream_stride = 0};
}

void Gemm::run_weight_block(GemmArgs& args, ElementType weight_type, WeightBlock weight_block,
                            TaskState state) const {
  const int64_t first_tile = m_blocks_.begin(state.m_block),
                end_tile = first_tile + m_blocks_.size(state.m_block);
  const int64_t column =
      get_group(weight_block) * weight_.columns + get_panel_in_group(weight_block) * kPanelWidth;
  Region tile{m_tiles_.begin(first_tile), column, 0, count_columns(weight_block)};
  const QuantizedKernels* quantized_kernels = weight_.scales.kernels;
  const int width = round_up_to_panel(tile.columns),
            panels = get_panel_index(quantized_kernels ? width : tile.columns);
  const Epilogue& epilogue = *epilogue_;

  // Microkernels access whole or half panels, so other remainders go through apply_epilogue.
  const bool is_last_k_block = weight_block.k + get_k_size(weight_block) == weight_.k_size;
  const int computed_columns =
      panels == kHalfPanel ? std::max(kPanelWidth / 2, kernels_.lanes) : width;
  const RegisterEpilogue register_epilogue =
      is_last_k_block && tile.columns == computed_columns ? register_epilogue_ : RegisterEpilogue{};
  const bool is_direct_store = args.should_skip_padding = register_epilogue.is_complete;

  // With small K and N, the stores are almost sequential and a prefetch has no time to complete.
  const bool should_prefetch =
      is_last_k_block && (weight_.k_size >= 64 || epilogue.output.stride >= kLargeN);

  Region batch = tile;
  alignas(kCacheLineBytes) float
      batch_acc[(kEpilogueBatchRows + kMaxMr) * kMaxNrPanels * kPanelWidth + kEpiloguePadding];

  args.lda = indirect_input_ ? count_rows(state.m_block) : lda_;
  const int64_t segment_k = args.k_size, block_k = get_k_size(weight_block);
  if (paired_) args.b_scales = paired_->find_products(args.b);
  const bool is_block_paired = paired_ && args.b_scales && tile.columns == kPanelWidth;
  const int64_t input_offset = get_input_length(weight_block.k);
  args.epilogue = offset_addends(register_epilogue, tile.row, tile.column);
  args.ldc = is_direct_store ? epilogue.output.stride : width;
  for (int64_t index = first_tile; index < end_tile; ++index, tile.row += tile.rows) {
    tile.rows = m_tiles_.size(index);
    const bool is_paired = is_block_paired && reinterpret_cast<const PairedTileTerms*>(
                                                  state.scaled_rows + tile.rows * block_k)
                                                  ->is_accepted;
    args.k_size = is_paired ? block_k : segment_k;
    if (indirect_input_) {
      args.indirection = std::exchange(state.indirection, state.indirection + tile.rows);
    } else {
      args.a = a_ + tile.row * args.lda + input_offset;
    }
    if (is_paired) args.a = state.scaled_rows;
    if (is_block_paired) state.scaled_rows += tile.rows * scaled_row_stride();
    if (weight_block.k > 0) args.partial_sums = {state.partial_sums, width};
    if (is_direct_store) {
      args.c = static_cast<float*>(epilogue.output.data) + tile.row * epilogue.output.stride +
               tile.column;
    } else {
      args.c = is_last_k_block ? batch_acc + batch.rows * width : state.partial_sums;
    }
    if (should_prefetch) prefetch_epilogue(epilogue, tile);

    (quantized_kernels ? quantized_kernels->gemm[tile.rows][panels]
     : is_paired       ? paired_->kernels().gemm[tile.rows]
                       : kernels_.gemm[tile.rows][panels][int(weight_type)])(args);

    args.k_size = segment_k;
    advance_prefetch(args);
    // Updated in place: copying the RegisterEpilogue again would stall on the tile's stores.
    for (Addend& addend : args.epilogue.addends) {
      if (addend.data) addend.data += tile.rows * addend.stride;
    }
    if (has_multiple_k_blocks()) state.partial_sums += tile.rows * width;
    if (is_direct_store || !is_last_k_block) continue;
    batch.rows += tile.rows;
    if (batch.rows >= kEpilogueBatchRows || index + 1 == end_tile) {
      kernels_.apply_epilogue(epilogue, register_epilogue.op_count, batch, batch_acc);
      batch.row += batch.rows;
      batch.rows = 0;
    }
  }
}

}  // namespace onnxopt::cpu
