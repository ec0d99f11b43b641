#include "machine/state.h"

namespace emulator {

void MBarrier::arrive(uint32_t count) {
  ENFORCE(count <= static_cast<uint32_t>(pending_arrivals), kUndefinedBehaviorError,
          "arrival count=%u exceeds the mbarrier's %d pending arrivals", count, pending_arrivals);
  pending_arrivals -= count;
  if (pending_arrivals || pending_bytes) return;
  arrival_clock.advance_to(get_transaction_epoch());
  completion_clock = arrival_clock;
  pending_arrivals = expected_arrivals;
  ++phase;
}

void MBarrier::complete_tx(uint32_t bytes) {
  pending_bytes -= bytes;
  arrive(0);
}

void Block::release_if_complete(NamedBarrier& barrier) {
  const uint32_t required_threads =
      barrier.expected_threads ? barrier.expected_threads : live_warp_count * kWarpSize;
  if (!barrier.arrived_threads || barrier.arrived_threads < required_threads) return;
  uint32_t thread_count = 0;
  for (const Warp* waiter : barrier.waiters) thread_count += std::popcount(waiter->live_lanes);
  for (Warp* waiter : barrier.waiters) {
    waiter->clock.join(barrier.arrival_clock);
    waiter->barrier_true_count = barrier.true_count;
    waiter->barrier_thread_count = thread_count;
    waiter->barrier_state = Warp::BarrierState::kReleased;
  }
  barrier.arrived_threads = barrier.true_count = 0;
  barrier.waiters.clear();
  barrier.arrival_clock.clear();
}

Agent Cluster::add_agent(std::string name) {
  ENFORCE(agent_names.size() < kMaxAgents, CUDA_ERROR_NOT_SUPPORTED,
          "too many mbarrier initializations: the emulator tracks %zu agents per cluster",
          kMaxAgents);
  constexpr size_t kGrowthStep = 32;
  if (agent_names.size() % kGrowthStep == 0) {
    for (Warp& warp : warps) warp.clock.grow(agent_names.size() + kGrowthStep);
  }
  agent_names.push_back(std::move(name));
  return agent_names.size() - 1;
}

void Cluster::release_barrier_if_complete() {
  bool has_any_arrived = false;
  for (const Warp& warp : warps) {
    const bool has_arrived = warp.cluster_arrival_count > barrier_phase;
    if (warp.live_lanes && !has_arrived) return;
    has_any_arrived |= has_arrived;
  }
  if (!has_any_arrived) return;
  barrier_completion_clock = barrier_arrival_clock;
  ++barrier_phase;
}

}  // namespace emulator
