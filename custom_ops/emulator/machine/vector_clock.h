// Vector clocks, which represent the happens-before relation between agents.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace emulator {

// A logical thread of the race detector: a warp, a warp's asynchronous copies, a warpgroup's wgmma
// operations, or the copies that complete on one mbarrier.
using Agent = uint16_t;
constexpr size_t kMaxAgents = 1 << 14;

// One agent's logical time, as in FastTrack.
struct Epoch {
  Agent agent;
  uint32_t time;
};

// A vector clock over all clusters of a grid, propagated by release and acquire in global memory.
// Its tables are shared and immutable, so a join at a block barrier is usually a pointer
// comparison.
class GridVectorClock {
 public:
  using Times = std::vector<uint32_t>;  // by agent

  GridVectorClock() = default;
  GridVectorClock(uint32_t cluster_index, Times times) {
    Table table(cluster_index + 1);
    table.back() = std::make_shared<const Times>(std::move(times));
    table_ = std::make_shared<const Table>(std::move(table));
  }

  const Times* find_times(uint32_t cluster_index) const {
    return table_ && cluster_index < table_->size() ? (*table_)[cluster_index].get() : nullptr;
  }
  bool happens_after(uint32_t cluster_index, Epoch epoch) const {
    const Times* times = find_times(cluster_index);
    return times && epoch.agent < times->size() && (*times)[epoch.agent] >= epoch.time;
  }
  void join(const GridVectorClock& other) {
    if (other.table_ != table_) table_ = compute_max(table_, other.table_);
  }

 private:
  using Table = std::vector<std::shared_ptr<const Times>>;

  static uint32_t compute_max(uint32_t a, uint32_t b) { return std::max(a, b); }

  // The elementwise maximum. Returns an operand, not a copy, if it dominates the other.
  template <class List>
  static std::shared_ptr<const List> compute_max(const std::shared_ptr<const List>& a,
                                                 const std::shared_ptr<const List>& b) {
    if (!b || a == b) return a;
    if (!a) return b;
    List merged = *b;
    merged.resize(std::max(a->size(), b->size()));
    for (size_t i = 0; i < a->size(); ++i) merged[i] = compute_max((*a)[i], merged[i]);
    return merged == *b ? b : merged == *a ? a : std::make_shared<const List>(std::move(merged));
  }

  std::shared_ptr<const Table> table_;
};

// For each agent of one cluster, the latest time that happens before the clock's owner.
class VectorClock {
 public:
  bool happens_after(Epoch epoch) const { return times_[epoch.agent].ordered >= epoch.time; }
  bool is_proxy_fenced_after(Epoch epoch) const { return times_[epoch.agent].fenced >= epoch.time; }
  Epoch get_epoch(Agent agent) const { return {agent, times_[agent].ordered}; }

  void grow(size_t agent_count) {
    if (times_.size() < agent_count) times_.resize(agent_count);
  }
  void clear() {
    times_.clear();
    grid_ = {};
  }
  void tick(Agent agent) { ++times_[agent].ordered; }
  void advance_to(Epoch epoch) {
    grow(epoch.agent + 1);
    times_[epoch.agent].ordered = std::max(times_[epoch.agent].ordered, epoch.time);
  }
  // fence.proxy.async: makes every access ordered so far visible to TMA and wgmma.
  void apply_proxy_fence() {
    for (Times& times : times_) times.fenced = times.ordered;
  }
  void join(const VectorClock& other) {
    combine(other, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
    grid_.join(other.grid_);
  }
  // The elementwise minimum. The clocks must have equal sizes, as those of warps do.
  void intersect(const VectorClock& other) {
    combine(other, [](uint32_t a, uint32_t b) { return a < b ? a : b; });
  }

  const GridVectorClock& grid() const { return grid_; }
  // This clock, owned by an agent in `cluster`, as a grid-wide clock.
  GridVectorClock to_grid_clock(uint32_t cluster_index) const {
    GridVectorClock::Times cluster_times(times_.size());
    std::ranges::transform(times_, cluster_times.begin(), &Times::ordered);
    GridVectorClock grid_clock(cluster_index, std::move(cluster_times));
    grid_clock.join(grid_);
    return grid_clock;
  }
  void join(const GridVectorClock& other, uint32_t cluster_index) {
    grid_.join(other);
    const GridVectorClock::Times* cluster_times = other.find_times(cluster_index);
    for (size_t agent = 0; cluster_times && agent < cluster_times->size(); ++agent)
      advance_to({Agent(agent), (*cluster_times)[agent]});
  }

 private:
  struct Times {
    uint32_t ordered = 0;
    uint32_t fenced = 0;
  };

  void combine(const VectorClock& other, auto select) {
    grow(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i) {
      times_[i].ordered = select(times_[i].ordered, other.times_[i].ordered);
      times_[i].fenced = select(times_[i].fenced, other.times_[i].fenced);
    }
  }

  std::vector<Times> times_;
  GridVectorClock grid_;
};

}  // namespace emulator
