#include "cpu/gemm/affine_strips.h"

#include <thread>

#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

// Each task reads the whole weight, which takes too long beside fewer rows.
constexpr int64_t kMinTaskRows = 24, kMaxTaskRows = 96;
// A strip's accumulators stay in L1, and its weights in L2.
constexpr int64_t kMaxStripPanels = 16, kMaxStripWeightBytes = 128 * 1024;

// Returns the leading ops that a strip can apply, with addends that point at their first element.
std::vector<StripOp> extract_strip_ops(const Epilogue& epilogue) {
  std::vector<StripOp> ops;
  for (int i = 0; i < epilogue.op_count; ++i) {
    const EpilogueOp& op = epilogue.ops[i];
    const OperandView& operand = epilogue.operands[i];
    if (op.operation == Operation::kQuantize) {
      ops.push_back({StripOp::kQuantize, op.parameters[0], op.parameters[1], {}});
    } else if (op.operation == Operation::kMul && op.kind == OperandKind::kScalar) {
      ops.push_back({StripOp::kMultiply, op.parameters[0], 0, {}});
    } else if (op.operation == Operation::kAdd && op.reads_input() &&
               operand.type == ElementType::kF32 && !operand.row_offsets) {
      ops.push_back(
          {StripOp::kAdd, 0, 0, {static_cast<const float*>(operand.data), operand.row_stride}});
    } else {
      break;
    }
  }
  return ops;
}

class StripRunner {
 public:
  StripRunner(const BaseKernels& kernels, const StripInput& input, const PackedWeight& weight,
              const Epilogue& epilogue)
      : kernels_(kernels),
        affine_kernels_(static_cast<const AffineKernels&>(*weight.scales.kernels)),
        input_(input),
        weight_(weight),
        epilogue_(epilogue),
        // Microkernels read and write whole panels.
        has_whole_panels_(weight.columns % kPanelWidth == 0),
        ops_(has_whole_panels_ ? extract_strip_ops(epilogue) : std::vector<StripOp>{}),
        row_length_(affine_kernels_.get_row_length(weight.k_size)),
        n_blocks_(weight.panel_count(),
                  ceil_div(weight.panel_count(),
                           std::clamp<int64_t>(kMaxStripWeightBytes / weight.panel_bytes(),
                                               2 * kMaxNrPanels, kMaxStripPanels))) {}

  // The microkernel's loads of bounds may extend past the last row.
  int64_t get_workspace_size(int64_t rows) const {
    return rows * row_length_ + kAffineCheckedBlocks;
  }

  // The last strip overlaps the previous one, so `rows` must be at least a tile's.
  void run_task(int64_t first_row, int64_t rows, float* quantized) const {
    quantize_rows(first_row, rows, quantized);
    StripArgs strip{};
    strip.op_count = ops_.size();
    std::ranges::copy(ops_, strip.ops);
    GemmArgs& args = strip.gemm;
    args.lda = row_length_;
    args.segment_count = 1;
    args.k_size = weight_.k_size;
    args.panel_bytes = weight_.panel_bytes();
    args.b_scale_stride = weight_.scale_stride();
    for (int64_t block = 0; block < n_blocks_.part_count(); ++block) {
      const int64_t panel = n_blocks_.begin(block), column = panel * kPanelWidth;
      strip.panel_count = n_blocks_.size(block);
      const int columns = std::min(strip.panel_count * kPanelWidth, weight_.columns - column);
      args.b = static_cast<const char*>(weight_.data) + panel * args.panel_bytes;
      args.b_scales = weight_.scales.data + panel * args.b_scale_stride;
      args.prefetch = plan_prefetch(first_row + rows, rows, block);
      for (int64_t next = 0; next < rows; next += kernels_.mr) {
        const int64_t row = std::min(next, rows - kernels_.mr);
        args.a = quantized + row * row_length_;
        run_strip(strip, {first_row + row, column, kernels_.mr, columns});
      }
    }
  }

 private:
  void quantize_rows(int64_t first_row, int64_t rows, float* dst) const {
    const int64_t features = input_.features, rows_per_call = input_.get_row ? 1 : rows;
    for (int64_t row = first_row; row < first_row + rows; row += rows_per_call) {
      const float* src = input_.get_row ? input_.get_row(row) : input_.data + row * features;
      affine_kernels_.quantize_rows({src, features, rows_per_call, features,
                                     input_.parameters.values,
                                     dst + (row - first_row) * row_length_, row_length_});
    }
  }

  // An N block prefetches the next one's weights, and the last one the next task's input.
  PrefetchPlan plan_prefetch(int64_t next_row, int64_t rows, int64_t block) const {
    const int64_t interval_count =
        ceil_div(rows, kernels_.mr) *
        ceil_div(n_blocks_.size(block), kernels_.nr_panels[kernels_.mr]) *
        ceil_div(weight_.k_size, kPrefetchInterval);
    const auto make_plan = [=](uintptr_t address, int64_t bytes) {
      return PrefetchPlan{address, 0,
                          std::min<int64_t>(ceil_div(bytes, interval_count), kCacheLineBytes), 0};
    };
    if (block + 1 < n_blocks_.part_count()) {
      return make_plan(uintptr_t(weight_.data) + n_blocks_.begin(block + 1) * weight_.panel_bytes(),
                       n_blocks_.size(block + 1) * weight_.panel_bytes());
    }
    if (input_.get_row) return make_plan(uintptr_t(weight_.data), 0);
    const int64_t row_bytes = input_.features * sizeof(float);
    return make_plan(uintptr_t(input_.data) + next_row * row_bytes, rows * row_bytes);
  }

  void run_strip(StripArgs& strip, const Region& region) const {
    for (int i = 0; i < strip.op_count; ++i) {
      const auto [data, stride] = ops_[i].addend;
      if (data) strip.ops[i].addend.data = data + region.row * stride + region.column;
    }
    const OutputView& output = epilogue_.output;
    if (has_whole_panels_ && strip.op_count == epilogue_.op_count &&
        output.type == ElementType::kF32) {
      strip.gemm.c = static_cast<float*>(output.data) + region.row * output.stride + region.column;
      strip.gemm.ldc = output.stride;
      return affine_kernels_.run_strip(strip);
    }
    alignas(kCacheLineBytes) float acc[kMaxMr * kMaxStripPanels * kPanelWidth + kEpiloguePadding];
    strip.gemm.c = acc;
    strip.gemm.ldc = strip.panel_count * kPanelWidth;
    affine_kernels_.run_strip(strip);
    kernels_.apply_epilogue(epilogue_, strip.op_count, region, acc);
  }

  const BaseKernels& kernels_;
  const AffineKernels& affine_kernels_;
  const StripInput& input_;
  const PackedWeight& weight_;
  const Epilogue& epilogue_;
  bool has_whole_panels_;
  std::vector<StripOp> ops_;
  int64_t row_length_;
  EvenPartition n_blocks_;  // partitions the panels
};

}  // namespace

bool try_run_in_strips(const RunContext& context, const Arena& arena, const BaseKernels& kernels,
                       const StripInput& input, const PackedWeight& weight,
                       const Epilogue& epilogue) {
  // onnxruntime does not expose its thread count.
  static const int64_t thread_count = std::max(std::thread::hardware_concurrency(), 2u);
  if (input.rows < kMinTaskRows * thread_count || weight.interleave_count > 1 ||
      weight.panel_count() < kernels.nr_panels[kernels.mr])
    return false;
  const int64_t task_count = ceil_div(input.rows, kMaxTaskRows * thread_count) * thread_count;
  const EvenPartition tasks(ceil_div(input.rows, kernels.mr), task_count);
  const StripRunner runner(kernels, input, weight, epilogue);
  parallel_for(context, task_count, [&](int64_t task) {
    const int64_t first_row = tasks.begin(task) * kernels.mr,
                  rows = std::min(tasks.size(task) * kernels.mr, input.rows - first_row);
    runner.run_task(first_row, rows,
                    TaskWorkspace(context, arena, runner.get_workspace_size(rows)).data());
  });
  return true;
}

}  // namespace onnxopt::cpu
