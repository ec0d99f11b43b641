#include "cpu/attention/attention.h"

#include "cpu/attention/packed_sequence.h"
#include "cpu/factories.h"
#include "cpu/row_workspace.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kTargetAttentionTaskCount = 24;
constexpr int64_t kMinSplitKeys = 64;

// Splits a call into tasks, and groups those into chunks that are worth dispatching.
class TaskPartition {
 public:
  // `batch` counts the sequences of the whole node, which all run in one parallel loop.
  TaskPartition(const AttentionSpec& spec, const AttentionCall& call, const KernelTables& kernels,
                int64_t batch)
      : spec_(spec),
        call_(call),
        kernels_(kernels),
        heads_(spec.key_value_heads),
        rows_(call.queries * (spec.heads / heads_)),
        // With transposed scores, only the last block should have a partial vector of queries.
        alignment_(!kernels.quantized && ScoreMask::supports_transposed_scores(spec, call.keys)
                       ? kPanelWidth
                       : 1) {
    const int64_t tasks_per_head = ceil_div(kTargetAttentionTaskCount, batch * heads_);
    blocks_ = EvenPartition(
        ceil_div(rows_, alignment_),
        std::max(ceil_div(rows_, kMaxTaskRows), std::min(tasks_per_head, rows_ / kMinTaskRows)));
    if (rows_ <= kMaxFewQueries) split_keys(tasks_per_head);
    const int64_t max_block_rows = std::min(rows_, blocks_.size(0) * alignment_);
    workspace_size_ = AttentionTask::get_workspace_size(spec, max_block_rows, call.keys);
    task_count_ = call.batch * heads_ * blocks_.part_count() * split_count_;
    chunk_size_ = has_split_keys()
                      ? 1
                      : ceil_div(kMinTaskMacs, 2 * (max_block_rows + 8) *
                                                   (call.keys / split_count_ + 8) * spec.head_size);
  }

  int64_t chunk_count() const { return ceil_div(task_count_, chunk_size_); }
  int64_t workspace_size() const { return workspace_size_; }
  bool has_split_keys() const { return split_count_ > 1; }

  void run_chunk(int64_t chunk, float* workspace) const {
    const int64_t end = std::min(task_count_, (chunk + 1) * chunk_size_);
    for (int64_t index = chunk * chunk_size_; index < end; ++index) {
      const QueryBlock next_block = get_block(std::min(index + 1, task_count_ - 1));
      AttentionTask task(spec_, call_, kernels_, get_block(index), next_block, workspace);
      has_split_keys() ? task.run_partially(partials_[index]) : task.run();
    }
  }

  void combine_splits(float* workspace) const {
    for (int64_t first = 0; first < task_count_; first += split_count_) {
      QueryBlock block = get_block(first);
      block.key_end = call_.keys;
      AttentionTask(spec_, call_, kernels_, block, block, workspace)
          .combine({&partials_[first], size_t(split_count_)});
    }
  }

 private:
  // Decoding has too few rows to occupy the threads. The first split also takes the keys before a
  // sliding window, which it normally skips.
  void split_keys(int64_t max_split_count) {
    if (spec_.sliding_window) {
      const int64_t diagonal = std::min(call_.causal_shift, call_.keys - 1);
      first_visible_key_ = std::max<int64_t>(0, diagonal + 1 - call_.sliding_window);
    }
    split_count_ =
        std::clamp<int64_t>((call_.keys - first_visible_key_) / kMinSplitKeys, 1, max_split_count);
    if (!has_split_keys()) return;
    split_count_ -= split_count_ % 2;  // so that two threads get equal shares
    partials_ =
        std::make_unique_for_overwrite<PartialAttention[]>(call_.batch * heads_ * split_count_);
  }

  int64_t get_split_end(int64_t split) const {
    return first_visible_key_ + (call_.keys - first_visible_key_) * (split + 1) / split_count_;
  }

  // Under a causal mask the last rows take longest, so they start first.
  QueryBlock get_block(int64_t task) const {
    const int64_t block = task / split_count_, split = task % split_count_;
    const int64_t head = block / blocks_.part_count(),
                  part = blocks_.part_count() - 1 - block % blocks_.part_count();
    const int64_t first_row = blocks_.begin(part) * alignment_;
    return {.batch = head / heads_,
            .key_value_head = head % heads_,
            .first_row = first_row,
            .rows = int(std::min(rows_ - first_row, blocks_.size(part) * alignment_)),
            .first_key = split ? get_split_end(split - 1) : 0,
            .key_end = get_split_end(split)};
  }

  const AttentionSpec& spec_;
  const AttentionCall& call_;
  const KernelTables& kernels_;
  int64_t heads_, rows_, alignment_;
  EvenPartition blocks_;
  int64_t split_count_ = 1, first_visible_key_ = 0;
  std::unique_ptr<PartialAttention[]> partials_;  // by task
  int64_t workspace_size_, task_count_, chunk_size_;
};

}  // namespace

CpuAttention::CpuAttention(const AttentionSpec& spec, const NodeInfo& node)
    : spec_(spec),
      // Int8 also uses int16: K is too short for int8 to gain much.
      kernels_{select_base_kernels(), get_kernel_table<AttentionKernels>(),
               has_integer_gemm(spec.format) && has_integer_gemm(Format::kInt16)
                   ? &select_quantized_kernels(Format::kInt16)
                   : nullptr},
      arena_(node.get_arena()) {}

void CpuAttention::run(const RunContext& context, const AttentionCall& call) const {
  if (!call.row_map || *call.row_map->row_count() == call.batch * call.queries)
    return run_calls(context, {&call, 1});
  std::vector<AttentionCall> sequences;
  for (int64_t index = 0; index < call.batch; ++index) {
    sequences.push_back(slice_sequence(spec_, call, index));
  }
  run_calls(context, sequences);
}

void CpuAttention::run_calls(const RunContext& context,
                             std::span<const AttentionCall> calls) const {
  std::vector<TaskPartition> partitions;
  std::vector<int64_t> chunk_ends;
  int64_t chunk_count = 0;
  for (const AttentionCall& call : calls) {
    partitions.emplace_back(spec_, call, kernels_, call.batch * calls.size());
    chunk_ends.push_back(chunk_count += partitions.back().chunk_count());
  }
  parallel_for(context, chunk_count, [&](int64_t chunk) {
    const size_t index = std::ranges::upper_bound(chunk_ends, chunk) - chunk_ends.begin();
    const TaskPartition& tasks = partitions[index];
    RowWorkspace workspace(context, arena_, tasks.workspace_size());
    tasks.run_chunk(chunk - (index ? chunk_ends[index - 1] : 0), workspace.data());
  });
  for (const TaskPartition& tasks : partitions) {
    if (!tasks.has_split_keys()) continue;
    tasks.combine_splits(RowWorkspace(context, arena_, tasks.workspace_size()).data());
  }
}

}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::AttentionSpec> onnxopt::make_cpu_kernel(const AttentionSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cpu::CpuAttention>(spec, node);
}
