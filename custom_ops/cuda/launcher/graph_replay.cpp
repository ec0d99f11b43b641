#include "cuda/launcher/graph_replay.h"

#include <algorithm>
#include <utility>

#include "cuda/launcher/capture.h"

namespace onnxopt::cuda {
namespace {

// A graph launch with its event costs about as much as three direct launches.
constexpr size_t kMinGraphKernels = 4;
// Copying an input is cheaper than updating more kernels than this, as for an attention mask.
constexpr size_t kMaxUpdatedConsumers = 2;
constexpr int64_t kMaxStagedBytes = 1 << 20;

}  // namespace

bool GraphReplay::try_launch(const RunContext& context, const RegionGraph& region, RunState& state,
                             WorkspacePool::Lease& lease, abi::Handle stream) {
  const std::optional<bool> use_tf32 = context.query_use_tf32();
  if (use_tf32 != std::exchange(use_tf32_, use_tf32)) graph_.reset();
  if (graph_) stage_moved_inputs(context, region, state);

  Run run{context, region, *state.plan, state.shapes, state.cache_lengths, state.addresses};
  // A recording may find that it needs more scratch memory, and then starts again.
  for (int64_t reserved_bytes = -1; !graph_ || reserved_bytes != scratch_bytes_;) {
    reserved_bytes = scratch_bytes_;
    std::byte* const workspace = lease.reserve(get_scratch_offset(run.plan) + scratch_bytes_);
    if (!workspace) return false;
    if (workspace != std::exchange(workspace_, workspace)) graph_.reset();
    for (const StagedInput& input : staged_inputs_) {
      run.addresses[input.variable] = workspace + input.offset;
    }
    run.plan.assign_addresses(region, workspace, run.addresses);
    if (graph_ && try_update(run)) continue;

    const std::vector<RecordedLaunch> launches = record_all(run);
    if (launches.size() < kMinGraphKernels) return false;
    if (reserved_bytes != scratch_bytes_) continue;
    const RelaxedCaptureScope relaxed;
    graph_.emplace(launches);
  }

  for (const auto& [variable, offset, bytes] : staged_inputs_) {
    check_result(
        get_driver().cuMemcpyDtoDAsync_v2(uint64_t(workspace_ + offset),
                                          uint64_t(state.addresses[variable]), bytes, stream),
        "copy an input", kReplayHint);
  }
  graph_->launch(stream);
  return true;
}

// An input that stays at one address, as with IOBinding, is never copied.
void GraphReplay::stage_moved_inputs(const RunContext& context, const RegionGraph& region,
                                     const RunState& state) {
  for (size_t index = 0; index < state.inputs.size(); ++index) {
    const Variable& variable = region.variables()[index];
    if (variable.consumer_count <= kMaxUpdatedConsumers || variable.sets_shapes ||
        variable.cache_axis || state.addresses[index] == addresses_[index] ||
        std::ranges::count(staged_inputs_, index, &StagedInput::variable)) {
      continue;
    }
    const int64_t bytes = context.get_input_bytes(region.input_indices()[index]);
    if (bytes == 0 || bytes > kMaxStagedBytes) continue;
    staged_inputs_.push_back({index, get_scratch_offset(*state.plan), bytes});
    graph_.reset();  // the scratch memory has moved
  }
}

int64_t GraphReplay::get_scratch_offset(const ExecutionPlan& plan) const {
  if (staged_inputs_.empty()) return plan.workspace_bytes;
  return staged_inputs_.back().offset + align_to_workspace(staged_inputs_.back().bytes);
}

LaunchRecorder GraphReplay::record_node(const Run& run, const RegionNode& node) {
  LaunchRecorder recorder(workspace_ + get_scratch_offset(run.plan));
  name_errors(node.op_type, node.name, [&] {
    node.op->run(InnerRunContext(run.context, run.region, node, run.plan, run.shapes, run.addresses,
                                 &recorder));
  });
  scratch_bytes_ = std::max(scratch_bytes_, recorder.workspace_bytes());
  return recorder;
}

// Drops the graph unless it succeeds. An address's alignment can change a node's kernels.
bool GraphReplay::try_update(const Run& run) {
  const bool is_resized = run.cache_lengths != cache_lengths_;
  if (!is_resized && run.addresses == addresses_) return true;
  KernelGraph graph = *std::exchange(graph_, std::nullopt);
  for (size_t index = 0; index < run.region.nodes().size(); ++index) {
    const RegionNode& node = run.region.nodes()[index];
    if (!(is_resized && node.reads_cache_length) &&
        !has_moved(run.region, node, addresses_, run.addresses))
      continue;
    const LaunchRecorder recorder = record_node(run, node);
    if (recorder.launches().size() != first_kernels_[index + 1] - first_kernels_[index] ||
        !graph.try_update(first_kernels_[index], recorder.launches())) {
      return false;
    }
  }
  graph_ = std::move(graph);
  addresses_ = run.addresses;
  cache_lengths_ = run.cache_lengths;
  return true;
}

std::vector<RecordedLaunch> GraphReplay::record_all(const Run& run) {
  std::vector<RecordedLaunch> launches;
  first_kernels_ = {0};
  for (const RegionNode& node : run.region.nodes()) {
    std::ranges::copy(record_node(run, node).launches(), std::back_inserter(launches));
    first_kernels_.push_back(launches.size());
  }
  addresses_ = run.addresses;
  cache_lengths_ = run.cache_lengths;
  return launches;
}

}  // namespace onnxopt::cuda
