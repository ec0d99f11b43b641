#include "cpu/gemm/block_gemm.h"

#include <cstring>

#include "cpu/gemm/row_workspace.h"
#include "cpu/operands.h"
#include "cpu/prefetch.h"

namespace onnxopt::cpu {
namespace {

// With more float32 rows, dequantizing a weight block in advance is faster.
constexpr int64_t kMaxFloatRows = 16;
// A task's accumulators are on its stack, and its rows of the input in L2.
constexpr int64_t kMaxTaskAccumulators = 4096, kMaxTaskRows = 64, kMaxTaskInputBytes = 192 * 1024;
// Loading a weight takes about as long as multiplying it by this many rows.
constexpr int64_t kWeightCostInRows = 3;

// Up to this many rows, memory bandwidth is the limit.
constexpr int64_t kMaxRowsForStreams = 4, kMaxStreamCount = 5;

constexpr int64_t kMaxPrefetchedInputBytes = 1536;

[[gnu::always_inline]] inline void prefetch_bytes(const void* data, int64_t size) {
  for (int64_t offset = 0; offset < size; offset += kCacheLineBytes) {
    __builtin_prefetch(static_cast<const char*>(data) + offset);
  }
}

// A core gets more bandwidth from several sequential streams than from one. Prefers a count that
// leaves two threads equal shares.
int64_t select_stream_count(int64_t rows, int64_t panel_count) {
  if (rows > kMaxRowsForStreams || panel_count < 8) return 1;
  for (int count : {4, 3, int{kMaxStreamCount}}) {
    if (panel_count % (2 * count) == 0) return count;
  }
  return 4;
}

// Reorders eight nibbles from MatMulNBits' order to that of panels.
uint32_t interleave_nibbles(uint32_t word) {
  const auto swap_bits = [&](uint32_t mask, int distance) {
    const uint32_t difference = (word ^ word >> distance) & mask;
    word ^= difference ^ difference << distance;
  };
  swap_bits(0x0000ff00, 8);
  swap_bits(0x00f000f0, 4);
  return word;
}

Buffer pack_panels(const BlockWeight& weight, const Arena& arena) {
  if (weight.layout == WeightLayout::kPanels) return {};
  const int64_t word_count = weight.words_per_column();
  Buffer packed = arena.allocate(weight.panel_count() * word_count * kPanelWidth * kWordBytes);
  for (int64_t column = 0; column < weight.panel_count() * kPanelWidth; ++column) {
    const uint8_t* src =
        weight.values + std::min(column, weight.columns - 1) * word_count * kWordBytes;
    uint32_t* dst =
        static_cast<uint32_t*>(packed.get()) + BlockWeight::get_panel_index(0, word_count, column);
    for (int64_t i = 0; i < word_count; ++i) {
      uint32_t word;
      std::memcpy(&word, src + i * kWordBytes, kWordBytes);
      dst[i * kPanelWidth] = weight.bits == 4 ? interleave_nibbles(word) : word;
    }
  }
  return packed;
}

BlockPanels get_panels(const BlockWeight& weight, const void* packed) {
  return {.values = static_cast<const char*>(packed ? packed : weight.values),
          .scales = static_cast<const char*>(weight.scales),
          .zero_points = static_cast<const char*>(weight.zero_points),
          .scale_type = weight.scale_type,
          .zero_point_type = weight.zero_point_type,
          .bits = weight.bits,
          .block_size = int(weight.block_size),
          .chunk_size = int(std::min<int64_t>(weight.block_size, kMaxChunkSize)),
          .features = weight.features,
          .block_count = weight.block_count(),
          .panel_bytes = weight.words_per_column() * kPanelWidth * kWordBytes};
}

}  // namespace

BlockGemm::BlockGemm(const LinearSpec& spec, const NodeInfo& node, const Arena& arena)
    : base_kernels_(select_base_kernels()),
      kernels_(select_block_kernels(
          spec.block_weight.bits,
          spec.may_quantize_input && node.find_config_entry("onnxopt.quantize_inputs") != "0")),
      packed_(pack_panels(spec.block_weight, arena)),
      weight_(get_panels(spec.block_weight, packed_.get())),
      columns_(spec.out_features),
      gemm_count_(spec.is_gated ? 2 : 1),
      row_bytes_(ceil_div(weight_.features, weight_.chunk_size) *
                 (weight_.chunk_size * kernels_.value_bytes + kChunkMetadataBytes) *
                 (1 + kernels_.has_residuals)) {}

PackedWeight BlockGemm::get_packed_weight() const {
  return {weight_.values,       ElementType::kF32, weight_.features, columns_, int(gemm_count_), {},
          {&kernels_, &weight_}};
}

bool BlockGemm::try_run(const RunContext& context, const Arena& arena, const float* input,
                        int64_t rows, const Epilogue& epilogue) const {
  const bool is_float = kernels_.value_bytes == sizeof(float);
  if (is_float && rows > kMaxFloatRows) return false;
  RowWorkspace workspace(context, arena, rows * row_bytes_ / sizeof(float));
  char* const converted = reinterpret_cast<char*>(workspace.data());
  const int64_t features = weight_.features;
  std::atomic<bool> is_in_range = true;
  parallel_for_ranges(context, rows, ceil_div(kElementsPerTask, features),
                      [&](int64_t row, int64_t end) {
                        for (; row < end; ++row) {
                          if (!kernels_.convert_row(input + row * features, weight_,
                                                    converted + row * row_bytes_)) {
                            is_in_range = false;
                          }
                        }
                      });
  if (!is_in_range) return false;
  run_tasks(context, converted, rows, epilogue);
  return true;
}

// The panels are split into equal streams, and a task takes the same range of each. Consecutive
// tasks, which onnxruntime gives to one thread, then continue all streams. A last task takes the
// remaining panels.
void BlockGemm::run_tasks(const RunContext& context, const char* input, int64_t rows,
                          const Epilogue& epilogue) const {
  const int64_t mr = kernels_.mr, tile_count = ceil_div(rows, mr);
  const int64_t max_tiles =
      std::clamp(kMaxTaskInputBytes / row_bytes_, int64_t{kMaxMr}, kMaxTaskRows) / mr;
  const EvenPartition m_blocks(tile_count, ceil_div(tile_count, max_tiles));
  const int64_t task_rows = std::min(rows, m_blocks.size(0) * mr);

  const int64_t panel_count = ceil_div(columns_, kPanelWidth);
  const int64_t stream_count = select_stream_count(rows, panel_count),
                stream_panels = panel_count / stream_count;
  const int64_t panel_macs =
      (task_rows + kWeightCostInRows) * weight_.features * kPanelWidth * gemm_count_;
  const int64_t task_panels =
      std::min(std::max(ceil_div(kMinTaskMacs, stream_count * panel_macs),
                        stream_panels / (4 * kTargetTaskCount)),
               kMaxTaskAccumulators / (stream_count * task_rows * kPanelWidth));
  const EvenPartition n_blocks = partition_evenly(stream_panels, task_panels);
  const int64_t remaining_panels = panel_count - stream_count * stream_panels;
  const int64_t n_block_count = n_blocks.part_count() + (remaining_panels > 0);

  parallel_for(context, m_blocks.part_count() * n_block_count, [&](int64_t index) {
    const int64_t m_block = index / n_block_count, n_block = index % n_block_count;
    const int64_t row = m_blocks.begin(m_block) * mr;
    const int row_count = std::min(rows - row, m_blocks.size(m_block) * mr);
    const auto get_region = [&](int64_t panel, int64_t count) {
      return Region{row, panel * kPanelWidth, row_count, int(count * kPanelWidth)};
    };
    run_task(input,
             n_block < n_blocks.part_count()
                 ? Task{get_region(n_blocks.begin(n_block), n_blocks.size(n_block)), stream_count,
                        stream_panels * kPanelWidth}
                 : Task{get_region(panel_count - remaining_panels, remaining_panels), 1, 0},
             epilogue);
  });
}

void BlockGemm::run_task(const char* input, const Task& task, const Epilogue& epilogue) const {
  alignas(kCacheLineBytes) float acc[2][kMaxTaskAccumulators + kMaxStreamCount * kEpiloguePadding];
  const Region& first = task.first_region;
  if (first.rows <= kMaxRowsForStreams) {
    // Another core has just written the input and `epilogue`, and the rest is in memory. A task
    // this short would wait longer for each of them in turn than for its weights.
    prefetch_bytes(input, std::min(first.rows * row_bytes_, kMaxPrefetchedInputBytes));
    prefetch_bytes(&epilogue, sizeof epilogue);
    prefetch_bytes(epilogue.ops, epilogue.op_count * sizeof(EpilogueOp));
    for (int64_t stream = 0; stream < task.stream_count; ++stream) {
      const Region region = get_region(task, stream);
      prefetch_epilogue(epilogue, region);
      for (int i = 0; i < epilogue.op_count; ++i) {
        const OperandView& operand = epilogue.operands[i];
        if (!operand.data || operand.row_stride || operand.row_offsets || operand.is_per_row)
          continue;
        prefetch_region(operand.data, 0, operand.type, {0, region.column, 1, region.columns});
      }
    }
  }
  BlockGemmArgs args{.weight = &weight_,
                     .panel = first.column / kPanelWidth * gemm_count_,
                     .panel_step = task.column_step / kPanelWidth * gemm_count_,
                     .stream_count = task.stream_count,
                     .a = nullptr,
                     .a_row_bytes = row_bytes_,
                     .c = nullptr,
                     .ldc = first.columns,
                     .c_step = first.rows * first.columns + kEpiloguePadding};
  for (int gemm = 0; gemm < gemm_count_; ++gemm)
    std::fill_n(acc[gemm], task.stream_count * args.c_step, 0.f);
  for (int column = 0; column < first.columns; column += kPanelWidth) {
    for (int gemm = 0; gemm < gemm_count_; ++gemm, ++args.panel) {
      for (int row = 0; row < first.rows; row += kernels_.mr) {
        args.a = input + (first.row + row) * row_bytes_;
        args.c = acc[gemm] + row * args.ldc + column;
        kernels_.gemm[std::min(kernels_.mr, first.rows - row)](args);
      }
    }
  }
  apply_epilogue(epilogue, task, acc[0], acc[1], args.c_step);
}

void BlockGemm::apply_epilogue(const Epilogue& epilogue, const Task& task, float* acc,
                               float* gate_acc, int64_t acc_step) const {
  if (gemm_count_ == 1) {
    for (int64_t stream = 0; stream < task.stream_count; ++stream, acc += acc_step) {
      base_kernels_.apply_epilogue(epilogue, 0, get_region(task, stream), acc);
    }
    return;
  }
  Epilogue add_bias = make_gate_epilogue(epilogue, {}), gated = epilogue;
  OperandView& gate = gated.operands[find_gate_op(epilogue)];
  for (int64_t stream = 0; stream < task.stream_count;
       ++stream, acc += acc_step, gate_acc += acc_step) {
    const Region region = get_region(task, stream);
    add_bias.output = make_region_output(gate_acc, task.first_region.columns, region);
    base_kernels_.apply_epilogue(add_bias, 0, region, gate_acc);
    gate = {add_bias.output.data, ElementType::kF32, add_bias.output.stride, nullptr, false};
    base_kernels_.apply_epilogue(gated, 0, region, acc);
  }
}

Region BlockGemm::get_region(const Task& task, int64_t stream) const {
  Region region = task.first_region;
  region.column += stream * task.column_step;
  region.columns = std::min<int64_t>(region.columns, columns_ - region.column);
  return region;
}

}  // namespace onnxopt::cpu
