// Runs a region on the CPU.
#include <algorithm>

#include "cpu/conv/band_chain.h"
#include "cpu/factories.h"
#include "cpu/worker_team.h"

namespace onnxopt::cpu {
namespace {

// With more, as in a prefill, a parallel loop takes far longer than its dispatch.
constexpr int64_t kMaxDecodeWorkspaceBytes = 1 << 20;

class CpuExecutor : public Executor {
 public:
  CpuExecutor(const RegionGraph& graph, const NodeInfo& node)
      : Executor(graph, node),
        may_spin_(node.find_config_entry("session.intra_op.allow_spinning") != "0") {}

  void execute(const RunContext& context, RunState& state) const override {
    const bool is_decoding =
        !state.cache_lengths.empty() && state.plan->workspace_bytes <= kMaxDecodeWorkspaceBytes;
    if (!(is_decoding || has_convolution_) || !may_spin_) return Executor::execute(context, state);
    const int team_size = WorkerTeam::run(context, [&] { Executor::execute(context, state); });
    if (team_size > max_team_size_) max_team_size_ = team_size;
  }

 private:
  bool try_run_chain(std::span<const std::unique_ptr<PreparedCall>> calls,
                     std::span<const InnerRunContext> contexts) const override {
    // onnxruntime does not expose its thread count.
    const int team_size = max_team_size_;
    return try_run_in_bands(calls, contexts, arena_, team_size ? team_size : core_count_);
  }

  const bool has_convolution_ = std::ranges::any_of(graph_.nodes(), [](const RegionNode& node) {
    return node.op_type == std::string_view(ConvAttributes::kOpType);
  });
  mutable std::atomic<int> max_team_size_ = 0;
  const int core_count_ = std::max(std::thread::hardware_concurrency(), 1u);
  const bool may_spin_;
};

}  // namespace
}  // namespace onnxopt::cpu

std::unique_ptr<onnxopt::Executor> onnxopt::make_cpu_executor(const RegionGraph& graph,
                                                              const NodeInfo& node) {
  return std::make_unique<cpu::CpuExecutor>(graph, node);
}
