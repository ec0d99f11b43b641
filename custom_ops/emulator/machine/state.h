// The state of a running grid. A launch without clusters has one block per cluster.
#pragma once

#include <bit>
#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "machine/global_memory.h"
#include "machine/global_race_detector.h"
#include "machine/kernel.h"
#include "machine/shared_race_detector.h"

namespace emulator {

struct Block;
struct Cluster;

// Iterates over the indices of the set bits: `for (int lane : SetBits(lanes))`.
struct SetBits {
  LaneMask remaining_bits;

  SetBits begin() const { return *this; }
  SetBits end() const { return {0}; }
  int operator*() const { return std::countr_zero(remaining_bits); }
  void operator++() { remaining_bits &= remaining_bits - 1; }
  bool operator==(const SetBits&) const = default;
};
inline int get_first_lane(LaneMask lanes) { return std::countr_zero(lanes); }

// The epoch at which the stream's earlier kernels complete. Agent 0 represents those kernels.
constexpr Epoch kPriorGridsComplete{0, 1};

// Asynchronous operations that are committed and awaited in groups.
struct AsyncGroupQueue {
  Epoch open_epoch{0, 1};  // the epoch of the uncommitted operations
  uint32_t completed_time = 0;
  std::vector<uint32_t> committed_times;

  void commit() { committed_times.push_back(open_epoch.time++); }
  void wait(size_t max_pending_count, VectorClock& clock) {
    if (committed_times.size() <= max_pending_count) return;
    const auto pending = committed_times.end() - max_pending_count;
    completed_time = pending[-1];
    committed_times.erase(committed_times.begin(), pending);
    clock.advance_to({open_epoch.agent, completed_time});
  }
};

struct Warp {
  // Lanes that are at the same instruction.
  struct DivergentPath {
    uint32_t pc;
    LaneMask lanes;
  };
  enum class BarrierState { kNotArrived, kWaiting, kReleased };

  WarpRegister* registers;
  Block* block;
  Cluster* cluster;
  uint32_t index;  // in its block
  LaneMask live_lanes;
  std::vector<DivergentPath> paths;
  std::vector<uint8_t> local_memory;
  uint32_t registers_per_thread;

  Agent agent;
  VectorClock clock;
  VectorClock fence_clock;        // what a relaxed arrival releases
  GridVectorClock release_clock;  // what a relaxed write to global memory releases
  GridVectorClock acquire_clock;  // observed by relaxed reads; the next fence acquires it
  AsyncGroupQueue cp_async_groups, bulk_async_groups, wgmma_groups;
  LaneMask bulk_copy_lanes = 0;

  BarrierState barrier_state = BarrierState::kNotArrived;  // at a named barrier or a wgmma
  const void* blocking_wgmma = nullptr;
  bool has_wgmma_fence = false;
  std::vector<uint32_t> wgmma_group_by_register;
  uint32_t barrier_true_count = 0, barrier_thread_count = 0;
  uint32_t cluster_arrival_count = 0, cluster_wait_count = 0;
  std::array<const void*, kWarpSize> failed_poll{};

  // The addresses polled since Grid::strong_write_count last changed from `write_count_at_poll`.
  std::unordered_set<uint64_t> polled_addresses;
  uint64_t write_count_at_poll = 0;
  bool may_repeat_poll = false;  // once per time slice
  bool is_spinning = false;      // in this time slice

  template <class T = uint32_t>
  T get(Operand operand, int lane) const {
    const uint32_t low = registers[operand.low].lane[lane];
    if constexpr (sizeof(T) == 8) {
      return static_cast<T>(uint64_t{registers[operand.high].lane[lane]} << 32 | low);
    } else {
      return static_cast<T>(low);
    }
  }
  void set(Operand operand, int lane, uint64_t value) {
    registers[operand.low].lane[lane] = value;
    registers[operand.high].lane[lane] = value >> 32;
  }
  void set_register(uint32_t register_index, LaneMask lanes, const WarpRegister& values) {
    if (lanes == kAllLanes) {
      registers[register_index] = values;
    } else {
      for (int lane : SetBits(lanes)) registers[register_index].lane[lane] = values.lane[lane];
    }
  }
  LaneMask get_true_lanes(uint32_t predicate_register) const {
    LaneMask lanes = 0;
    for (int lane = 0; lane < kWarpSize; ++lane)
      lanes |= (registers[predicate_register].lane[lane] & 1) << lane;
    return lanes;
  }

  AccessContext make_access_context() const {
    return {clock, clock.get_epoch(agent), Proxy::kGeneric};
  }
  // Release: orders the earlier accesses of this warp, but not later ones, before `target_clock`.
  void release_to(VectorClock& target_clock) {
    target_clock.join(clock);
    clock.tick(agent);
  }
};

struct MBarrier {
  Agent agent;  // the copies that complete on this barrier
  int32_t expected_arrivals;
  int32_t pending_arrivals;
  int64_t pending_bytes = 0;
  uint32_t phase = 0;
  VectorClock arrival_clock, completion_clock;

  Epoch get_transaction_epoch() const { return {agent, phase + 1}; }
  void arrive(uint32_t count);
  void complete_tx(uint32_t bytes);
};

struct NamedBarrier {
  uint32_t expected_threads = 0;  // 0: every warp that has not exited
  uint32_t arrived_threads = 0;
  uint32_t true_count = 0;
  std::vector<Warp*> waiters;
  VectorClock arrival_clock;
};

struct Block {
  // A remote or asynchronous access to shared memory that must complete before this block exits.
  struct RemoteAccess {
    uint32_t time;
    uint32_t complete_at_cluster_wait_count;
  };

  Dim3 index;
  uint32_t rank;
  Warp* warps;
  uint32_t warp_count, live_warp_count;
  uint32_t free_register_count = 0;  // per lane, released by setmaxnreg.dec

  uint8_t* shared;
  ShadowCell* shadow_cells;
  uint32_t shared_end;
  std::map<uint32_t, MBarrier> mbarriers;
  std::array<NamedBarrier, 16> barriers;
  std::map<Agent, RemoteAccess> remote_accesses;

  void release_if_complete(NamedBarrier& barrier);
};

struct Grid {
  const Launch& launch;
  uint32_t launch_id;
  GlobalShadowMemory shadow_memory;
  std::unordered_map<uint64_t, GridVectorClock> release_clocks;  // by address
  uint64_t strong_write_count = 0;  // a polling warp waits for this to change
  uint64_t prefetched_bytes = 0;
};

struct Cluster {
  const Launch& launch;
  Grid& grid;
  uint32_t index;
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<std::string> agent_names;

  uint32_t barrier_phase = 0;
  VectorClock barrier_arrival_clock, barrier_completion_clock;

  Allocation cached_allocation;

  Agent add_agent(std::string name);
  void release_barrier_if_complete();
};

}  // namespace emulator
