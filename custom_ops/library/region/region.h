// The Region op: many fused nodes as one, with a cached execution plan for each input shape.
#pragma once

#include <mutex>

#include "library/region/executor.h"

namespace onnxopt {

class Region : public Op {
 public:
  Region(const NodeInfo& node, std::span<const OpDefinition> ops, ExecutorFactory* make_executor);

  void run(const RunContext& context) const override;

 private:
  using PlanKey = std::vector<int64_t>;
  struct CachedPlan {
    std::shared_ptr<const ExecutionPlan> plan;
    uint64_t last_use;
  };

  std::unique_ptr<RunState> acquire_state() const;
  PlanKey read_inputs(const RunContext& context, RunState& state) const;
  std::shared_ptr<const ExecutionPlan> find_plan(const PlanKey& key) const;
  std::shared_ptr<const ExecutionPlan> add_plan(const RunContext& context, RunState& state,
                                                PlanKey key) const;

  const RegionGraph graph_;
  const std::unique_ptr<Executor> executor_;  // outlives the plans, whose state may refer to it

  mutable std::mutex mutex_;
  mutable std::map<PlanKey, CachedPlan> plans_;
  mutable uint64_t run_count_ = 0;
  mutable std::vector<std::unique_ptr<RunState>> idle_states_;  // at most one per concurrent run
};

}  // namespace onnxopt
