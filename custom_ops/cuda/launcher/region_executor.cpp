// Decides, for each run of a region on CUDA, between direct launches and a graph.
#include <array>
#include <atomic>

#include "cuda/launcher/capture.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/graph_replay.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

// A graph that is evicted after fewer launches than this has cost more than it saved.
constexpr int64_t kMinWorthwhileLaunches = 4;
constexpr int64_t kMaxRequiredDirectRuns = 64;
// With fewer rows a GEMM is one wave of tiles, so packing would only add its own two kernels.
constexpr int64_t kMinPackedRowsPerSm = 8;

class CudaExecutor : public Executor {
 public:
  CudaExecutor(const RegionGraph& graph, const NodeInfo& node)
      : Executor(graph, node),
        is_replay_enabled_(is_feature_enabled("ONNXOPT_CUDA_REPLAY")),
        always_packs_(node.find_config_entry("onnxopt.always_pack") == "1"),
        pool_(WorkspacePool::get(node)) {}

  std::unique_ptr<ExecutionPlan::ExecutorState> create_plan_state() const override {
    return std::make_unique<PlanState>(*this);
  }

  int64_t get_min_packed_rows() const override {
    return always_packs_ ? 1 : kMinPackedRowsPerSm * pool_->device().sm_count();
  }

  void execute(const RunContext& context, RunState& state) const override {
    const Device::Scope scope(pool_->device());
    const abi::Handle stream = context.get_cuda_stream();
    if (is_capturing(stream)) {
      // The warm-up runs may have replayed, so the arena may have to grow now.
      const RelaxedCaptureScope relaxed;
      return Executor::execute(context, state);
    }
    auto& plan = static_cast<PlanState&>(*state.plan->executor_state);
    if (should_replay(plan, *state.plan)) {
      if (WorkspacePool::Lease lease(*pool_, stream); lease) {
        std::unique_ptr<GraphReplay>& replay = plan.replays[lease.index()];
        if (!replay) replay = std::make_unique<GraphReplay>();
        if (replay->try_launch(context, graph_, state, lease, stream))
          return void(++plan.launch_count);
        plan.is_direct_only = true;
      }
    }
    Executor::execute(context, state);
    ++plan.direct_run_count;
  }

 private:
  struct PlanState : ExecutionPlan::ExecutorState {
    explicit PlanState(const CudaExecutor& owner) : executor(owner) {}
    ~PlanState() override { executor.adapt_to_eviction(launch_count); }

    const CudaExecutor& executor;
    std::atomic<int64_t> direct_run_count = 0, launch_count = 0;
    std::atomic<bool> is_direct_only = false;
    std::array<std::unique_ptr<GraphReplay>, kMaxGraphWorkspaceCount> replays;  // by workspace
  };

  bool should_replay(const PlanState& state, const ExecutionPlan& plan) const {
    return is_replay_enabled_ && !state.is_direct_only &&
           plan.workspace_bytes <= kMaxGraphWorkspaceBytes &&
           (state.launch_count > 0 || state.direct_run_count >= required_direct_runs_);
  }

  // With more recurring shapes than the cache holds, only the most frequent ones get a graph.
  void adapt_to_eviction(int64_t launch_count) const {
    if (launch_count == 0) return;
    const int64_t runs = required_direct_runs_;
    required_direct_runs_ = std::clamp<int64_t>(
        launch_count < kMinWorthwhileLaunches ? runs + 1 : runs - 1, 1, kMaxRequiredDirectRuns);
  }

  const bool is_replay_enabled_;
  const bool always_packs_;  // so that the check reaches the packed kernels with small samples
  const std::shared_ptr<WorkspacePool> pool_;
  mutable std::atomic<int64_t> required_direct_runs_ = 1;
};

}  // namespace
}  // namespace onnxopt::cuda

std::unique_ptr<onnxopt::Executor> onnxopt::make_cuda_executor(const RegionGraph& graph,
                                                               const NodeInfo& node) {
  return std::make_unique<cuda::CudaExecutor>(graph, node);
}
