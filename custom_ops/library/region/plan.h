// What a region derives from its input shapes: every tensor's shape and its workspace offset.
#pragma once

#include "library/region/graph.h"

namespace onnxopt {

inline constexpr int64_t kWorkspaceAlignment = 256;
inline constexpr int kMaxBandChainLength = 3;

constexpr int64_t align_to_workspace(int64_t bytes) {
  return (bytes + kWorkspaceAlignment - 1) / kWorkspaceAlignment * kWorkspaceAlignment;
}

using Addresses = std::vector<void*>;                              // by variable
using PreparedCalls = std::vector<std::unique_ptr<PreparedCall>>;  // by node
using Shapes = std::vector<Shape>;                                 // by variable
using CacheLengths = std::vector<int64_t>;  // the size of each input's cache_axis, if it has one

struct ExecutionPlan {
  // What an executor keeps for as long as the plan is cached.
  struct ExecutorState {
    virtual ~ExecutorState() = default;
  };

  Shapes shapes;                     // for the cache lengths of the run that made the plan
  std::vector<int64_t> offsets;      // by variable, unless its owner is external
  std::vector<int64_t> row_strides;  // by variable, as in Tensor
  // By node: the length of the band chain that it starts, or 1. The nodes of a chain may run at the
  // same time, so none reuses another's memory.
  std::vector<int> chain_lengths;
  int64_t workspace_bytes = 0;
  bool is_packed = false;
  std::unique_ptr<ExecutorState> executor_state;

  // Fills in the rest of `addresses` from those of the external variables.
  void assign_addresses(const RegionGraph& graph, void* workspace, Addresses& addresses) const;
};

// Validates every node for these inputs, by preparing `calls` with placeholder addresses.
ExecutionPlan make_plan(const RegionGraph& graph, const RunContext& context,
                        const std::vector<Tensor>& inputs, const PreparedCalls& calls,
                        int64_t min_packed_rows);

// Updates `shapes`, which began as the plan's, for inputs with other cache lengths. It prepares the
// nodes that read those with placeholder addresses.
void resize_caches(const RegionGraph& graph, const RunContext& context, const ExecutionPlan& plan,
                   const std::vector<Tensor>& inputs, const PreparedCalls& calls, Shapes& shapes);

// Whether any of the node's inputs or outputs, or its row map, differs between the two.
bool has_moved(const RegionGraph& graph, const RegionNode& node, const Addresses& before,
               const Addresses& after);

// Presents a region's tensors to one of its nodes.
class InnerRunContext : public RunContext {
 public:
  InnerRunContext(const RunContext& region, const RegionGraph& graph, const RegionNode& node,
                  const ExecutionPlan& plan, const Shapes& shapes, const Addresses& addresses,
                  cuda::LaunchRecorder* recorder = nullptr)
      : RunContext(region),
        graph_(graph),
        node_(node),
        plan_(plan),
        shapes_(shapes),
        addresses_(addresses),
        recorder_(recorder) {}

  Tensor get_input(size_t index) const override;
  void* allocate_output(size_t index, const Shape& shape) const override;
  int64_t get_output_row_stride() const override { return plan_.row_strides[node_.first_output]; }
  std::optional<RowMap> get_row_map() const override;
  bool is_in_band_chain() const override;
  cuda::LaunchRecorder* get_launch_recorder() const override { return recorder_; }
  std::span<const std::byte> get_next_weights() const override { return node_.next_weights; }

 protected:
  const RegionGraph& graph_;
  const RegionNode& node_;

 private:
  const ExecutionPlan& plan_;
  const Shapes& shapes_;
  const Addresses& addresses_;
  cuda::LaunchRecorder* recorder_;
};

}  // namespace onnxopt
