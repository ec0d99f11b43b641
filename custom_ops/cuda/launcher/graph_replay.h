// One execution plan as a CUDA graph on one workspace, which follows its inputs, its outputs and
// the length of a key-value cache.
#pragma once

#include "cuda/launcher/kernel_graph.h"
#include "cuda/launcher/workspace_pool.h"
#include "library/region/executor.h"

namespace onnxopt::cuda {

// Only the holder of its workspace's lease uses it.
class GraphReplay {
 public:
  // Launches nothing and returns false if this plan gains nothing from a graph, or lacks the
  // memory.
  bool try_launch(const RunContext& context, const RegionGraph& region, RunState& state,
                  WorkspacePool::Lease& lease, abi::Handle stream);

 private:
  // The workspace holds the plan's tensors, then the staged inputs, then each node's scratch
  // memory.
  struct StagedInput {
    size_t variable;
    int64_t offset, bytes;
  };
  struct Run {
    const RunContext& context;
    const RegionGraph& region;
    const ExecutionPlan& plan;
    const Shapes& shapes;
    const CacheLengths& cache_lengths;
    Addresses addresses;
  };

  void stage_moved_inputs(const RunContext& context, const RegionGraph& region,
                          const RunState& state);
  int64_t get_scratch_offset(const ExecutionPlan& plan) const;
  LaunchRecorder record_node(const Run& run, const RegionNode& node);
  bool try_update(const Run& run);
  std::vector<RecordedLaunch> record_all(const Run& run);

  std::optional<KernelGraph> graph_;
  std::vector<size_t> first_kernels_;  // by node, and then the total
  std::byte* workspace_ = nullptr;
  // These two are those that the graph uses.
  Addresses addresses_;
  CacheLengths cache_lengths_;
  std::optional<bool> use_tf32_;
  std::vector<StagedInput> staged_inputs_;
  int64_t scratch_bytes_ = 0;
};

}  // namespace onnxopt::cuda
