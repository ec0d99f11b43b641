// Splits a Gemm into tiles, cache blocks and tasks.
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "cpu/gemm/gemm.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

// Microkernels stream both operands from L2 at full speed, so K blocks can be long.
constexpr int64_t kMaxBlockK = 1024;
// Computing an indirection pointer costs about three K steps of its row, so a task amortizes it
// over many more.
constexpr int64_t kMinKStepsPerPointer = 128;
// Fewer rows than this cannot hide the latency of loading their weights from memory.
constexpr int64_t kMinBlockM = 32;
// Loading a weight takes about as long as multiplying it by this many rows.
constexpr int64_t kWeightCostInRows = 4;
// Upcasting a weight block in advance costs about as much as two tiles that upcast in registers.
constexpr int64_t kMinTilesToPreUpcast = 4;
// With fewer rows, a GEMM waits for its weights, and tiles have too few rows to gain from pairs.
constexpr int64_t kMinPairedRows = 20;
// A smaller GEMM does not make up for the parallel loop that scales its rows.
constexpr int64_t kMinPairedMacs = 1 << 24;
// With more columns, a separate pass that scales the rows costs little in comparison.
constexpr int64_t kMaxColumnsToScaleInTask = 1024;
// That pass writes a convolution's whole im2col matrix.
constexpr int64_t kMaxSharedIm2colSize = 1 << 22;

int64_t get_l2_cache_bytes() {
  constexpr int64_t kMinBytes = 512 * 1024;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return std::max(reported_bytes, kMinBytes);
#else
  return kMinBytes;
#endif
}

// Whether whole rows are enough tasks, even if onnxruntime uses every core.
bool is_enough_tasks(int64_t task_count) {
  static const int64_t core_count = std::thread::hardware_concurrency();
  return task_count >= 4 * core_count;
}

}  // namespace

int64_t select_block_k(const PackedWeight& weight, int64_t segment_count) {
  if (weight.scales.is_affine) return weight.k_size;  // float32 partial sums would round integers
  const int64_t length = segment_count ? weight.k_size / segment_count : weight.k_size;
  if (!segment_count || length > kMaxBlockK) {
    const int64_t alignment =
        weight.scales.kernels ? weight.scales.kernels->block_words : kPanelWidth;
    return ceil_div(length, ceil_div(length, kMaxBlockK) * alignment) * alignment;
  }
  const int64_t max_segments = std::min(kMaxBlockK / length, Gemm::kMaxBlockSegments);
  return ceil_div(segment_count, ceil_div(segment_count, max_segments)) * length;
}

Gemm::Gemm(const BaseKernels& kernels, const float* a, int64_t m, const PackedWeight& weight,
           const Epilogue& epilogue, const IndirectInput* indirect_input, int64_t a_row_stride)
    : kernels_(kernels),
      a_(a),
      indirect_input_(indirect_input),
      weight_(weight),
      lda_(resolve_stride(a_row_stride, get_input_length(weight.k_size))),
      epilogue_(&epilogue),
      register_epilogue_(extract_register_epilogue(epilogue)),
      segment_length_(indirect_input ? weight.k_size / indirect_input->segment_count()
                                     : weight.k_size) {
  block_k_ = select_block_k(weight, indirect_input ? indirect_input->segment_count() : 0);
  if (weight.paired && m >= kMinPairedRows &&
      m * weight.k_size * weight.columns >= kMinPairedMacs &&
      weight.paired->block_k() == block_k_ && !(indirect_input && block_k_ < segment_length_)) {
    paired_ = weight.paired;
  }
  // 32 rows split as 6 + 6 + 5 + 5 + 5 + 5, because a last tile of 2 would be latency-bound.
  m_tiles_ = EvenPartition(m, ceil_div(m, paired_ ? paired_->kernels().mr : kernels.mr));
  nr_panels_ = kernels.nr_panels[m_tiles_.size(0)];
  // With few rows a layer has few tiles, and an odd count would leave one of two threads idle.
  if (nr_panels_ == kMaxNrPanels && weight.panel_count() % (2 * kMaxNrPanels) &&
      weight.panel_count() % (2 * (kMaxNrPanels - 1)) == 0) {
    --nr_panels_;
  }
  n_tiles_per_group_ = ceil_div(weight.panel_count(), nr_panels_);
  for (int i = 0; i < epilogue.op_count; ++i) {
    is_gated_ |= epilogue.ops[i].kind == OperandKind::kGemm;
  }
  plan_tasks(m);
}

void Gemm::plan_tasks(int64_t m) {
  const int64_t group_count = indirect_input_ ? indirect_input_->group_count() : 1;
  const int64_t n_tile_count = group_count * n_tiles_per_group_, tile_m = m_tiles_.size(0);
  const int64_t tile_acc_count = tile_m * nr();

  // An M block of the input stays in L2, beside the current and the prefetched weight block.
  const int64_t input_budget_bytes = get_l2_cache_bytes() * 3 / 4 - 2 * float_weight_block_bytes();
  const int64_t max_rows =
      std::max(input_budget_bytes / (block_k_ * int{sizeof(float)}), kMinBlockM);
  int64_t max_tiles = std::min(ceil_div(max_rows, tile_m), kMaxBlockAccumulators / tile_acc_count);
  if (weight_.columns >= kLargeN) max_tiles = std::min(max_tiles, kMaxBlockMForLargeN / tile_m);
  if (indirect_input_) {
    max_tiles = std::min(max_tiles, kMaxIndirectionSize / (count_segments({}) * tile_m));
  }
  // Small weights stay in L2 across M blocks, so a large input is what comes from memory.
  const int64_t quarter_l2_bytes = get_l2_cache_bytes() / 4,
                row_bytes = get_input_length(weight_.k_size) * sizeof(float);
  is_input_streamed_ = !indirect_input_ && !has_multiple_k_blocks() && !is_gated_ &&
                       weight_.k_size >= weight_.columns &&
                       lda_ == get_input_length(weight_.k_size) &&
                       weight_.panel_count() * weight_.panel_bytes() <= 2 * quarter_l2_bytes &&
                       m * row_bytes > 16 * quarter_l2_bytes;
  if (is_input_streamed_) {
    max_tiles = std::min(max_tiles, ceil_div(quarter_l2_bytes / 2, tile_m * row_bytes));
  }
  const int64_t blocks_for_cache = ceil_div(m_tiles_.part_count(), max_tiles);
  const int64_t blocks_for_threads =
      std::min(ceil_div(kTargetTaskCount, n_tile_count), m / kMinBlockM);
  const int64_t blocks_for_work = (m + kWeightCostInRows) * weight_.k_size * group_count *
                                  weight_.panel_count() * kPanelWidth / kMinTaskMacs;
  int64_t m_block_count = std::max(blocks_for_cache, std::min(blocks_for_threads, blocks_for_work));
  // Threads take consecutive tasks. If each thread computes whole rows, the next layer finds them
  // in that thread's cache.
  const bool is_activation_bound =
      2 * m * (weight_.k_size + weight_.columns) >= weight_.k_size * weight_.columns;
  if (is_activation_bound && blocks_for_work > 1 && m >= (m_block_count + 1) * kMinBlockM) {
    m_block_count += m_block_count % 2;
  }
  do_tasks_scale_rows_ =
      paired_ && !is_gated_ &&
      ((weight_.columns <= kMaxColumnsToScaleInTask && is_enough_tasks(m_block_count)) ||
       (indirect_input_ && m * weight_.k_size > kMaxSharedIm2colSize));
  if (do_tasks_scale_rows_) m_block_count += m_block_count % 2;
  m_blocks_ = EvenPartition(m_tiles_.part_count(), std::min(m_block_count, m_tiles_.part_count()));

  const int64_t tiles_per_n_block = count_tiles_per_n_block(n_tile_count);
  n_blocks_ = m_blocks_.part_count() == 1
                  ? partition_evenly(n_tile_count, tiles_per_n_block)
                  : EvenPartition(n_tile_count, ceil_div(n_tile_count, tiles_per_n_block));
}

int64_t Gemm::count_tiles_per_n_block(int64_t n_tile_count) const {
  if (is_input_streamed_ || do_tasks_scale_rows_) return n_tile_count;
  const int64_t n_tile_acc_count = max_block_rows() * nr();
  const int64_t n_tile_macs = (n_tile_acc_count + kWeightCostInRows * nr()) * weight_.k_size;
  int64_t tiles_per_n_block = ceil_div(kMinTaskMacs, n_tile_macs);
  if (indirect_input_) {
    tiles_per_n_block =
        std::max(tiles_per_n_block, ceil_div(kMinKStepsPerPointer, segment_length_));
  }
  // A K block of the input is reused from cache only by the N tiles of the same task.
  if (has_multiple_k_blocks()) {
    tiles_per_n_block =
        std::max(tiles_per_n_block, n_tile_count * m_blocks_.part_count() / kTargetTaskCount);
  }
  if (has_multiple_k_blocks() || is_gated_) {
    tiles_per_n_block = std::min(tiles_per_n_block, kMaxBlockAccumulators / n_tile_acc_count);
  }
  return tiles_per_n_block;
}

int64_t Gemm::workspace_bytes() const {
  if (do_tasks_scale_rows_) {
    const int64_t partial_sum_count = has_multiple_k_blocks() ? n_tiles_per_group_ * nr() : 0;
    return max_block_rows() * (scaled_row_stride() + partial_sum_count) * sizeof(float);
  }
  const bool should_upcast = weight_.type != ElementType::kF32 && !is_upcast_free(kernels_) &&
                             m_blocks_.size(0) >= kMinTilesToPreUpcast;
  return should_upcast || weight_.blocks.panels ? float_weight_block_bytes() : 0;
}

}  // namespace onnxopt::cpu
