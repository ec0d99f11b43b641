// Runs a region's nodes one after another, in a workspace from onnxruntime's arena.
#pragma once

#include "library/region/plan.h"

namespace onnxopt {

// The state of one run. Later runs reuse it, and prepare again only the calls that have changed.
struct RunState {
  explicit RunState(const RegionGraph& graph);

  std::vector<Tensor> inputs;
  std::shared_ptr<const ExecutionPlan> plan;
  CacheLengths cache_lengths;
  Shapes shapes;
  Addresses addresses;
  PreparedCalls calls;
  Addresses prepared_addresses;  // empty unless `calls` are prepared for `plan`
  CacheLengths prepared_cache_lengths;
};

class Executor {
 public:
  Executor(const RegionGraph& graph, const NodeInfo& node)
      : graph_(graph), arena_(node.get_arena()) {}
  virtual ~Executor() = default;

  virtual std::unique_ptr<ExecutionPlan::ExecutorState> create_plan_state() const {
    return nullptr;
  }
  // A smaller batch runs with its padding.
  virtual int64_t get_min_packed_rows() const { return 1; }
  // `state` has the plan, the shapes, and the addresses of the external variables.
  virtual void execute(const RunContext& context, RunState& state) const;

 protected:
  // Runs the prepared calls of a band chain together, or returns false.
  virtual bool try_run_chain(std::span<const std::unique_ptr<PreparedCall>>,
                             std::span<const InnerRunContext>) const {
    return false;
  }

  const RegionGraph& graph_;
  const Arena arena_;
};

using ExecutorFactory = std::unique_ptr<Executor>(const RegionGraph&, const NodeInfo&);

}  // namespace onnxopt
