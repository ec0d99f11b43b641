// Runs one warp until it blocks, and adds the location to any fault.
#include <algorithm>

#include "machine/access.h"
#include "machine/scheduler.h"

namespace emulator {
namespace {

std::string format_warp(const Warp& warp) {
  const Dim3& index = warp.block->index;
  char text[96];
  std::snprintf(text, sizeof text, "block (%u, %u, %u), warp %u", index[0], index[1], index[2],
                warp.index);
  return text;
}

const char* get_access_name(AccessType access_type) {
  return access_type == AccessType::kWrite ? "write" : "read";
}

std::string format_race(const GlobalRace& race, const Cluster& cluster) {
  const auto& [address, access, previous] = race;
  const Dim3 index = get_first_block_index(previous.cluster_index, cluster.launch);
  char block_name[96], text[320];
  std::snprintf(block_name, sizeof block_name, "%sblock (%u, %u, %u)",
                cluster.blocks.size() > 1 ? "the cluster of " : "", index[0], index[1], index[2]);
  const char* previous_name = previous.cluster_index == cluster.index
                                  ? cluster.agent_names[previous.epoch.agent].c_str()
                                  : block_name;
  const bool is_stale =
      access.scope == AccessScope::kReadOnly || previous.scope == AccessScope::kReadOnly;
  std::snprintf(text, sizeof text, "%s: this %s of global memory at %#lx %s the %s by %s",
                is_stale ? "ld.global.nc of memory that the kernel writes" : "race",
                get_access_name(access.access_type), address,
                is_stale ? "follows" : "is not ordered after",
                get_access_name(previous.access_type), previous_name);
  return text;
}

std::string format_race(const SharedRace& race, const Cluster& cluster) {
  char text[320];
  std::snprintf(text, sizeof text, "%s: this %s of shared memory offset %u is not %s the %s by %s",
                race.is_missing_proxy_fence ? "missing fence.proxy.async" : "race",
                get_access_name(race.access_type), race.address - kReservedSharedBytes,
                race.is_missing_proxy_fence ? "fenced from" : "ordered after",
                get_access_name(race.previous_access_type),
                cluster.agent_names[race.previous_agent].c_str());
  return text;
}

void check_block_exit(const Block& block, const Cluster& cluster) {
  VectorClock block_clock;
  uint32_t cluster_wait_count = 0;
  for (uint32_t i = 0; i < block.warp_count; ++i) {
    block_clock.join(block.warps[i].clock);
    cluster_wait_count = std::max(cluster_wait_count, block.warps[i].cluster_wait_count);
  }
  // The next kernel waits only for this one, so it could otherwise overtake earlier kernels.
  ENFORCE(block_clock.happens_after(kPriorGridsComplete), kUndefinedBehaviorError,
          "the block exits without griddepcontrol.wait");
  for (const auto& [agent, remote_access] : block.remote_accesses) {
    if (block_clock.happens_after({agent, remote_access.time})) continue;
    if (cluster_wait_count >= remote_access.complete_at_cluster_wait_count) continue;
    fail(kUndefinedBehaviorError, "the block exits while %s may still use its shared memory",
         cluster.agent_names[agent].c_str());
  }
}

void exit_lanes(Warp& warp, LaneMask lanes) {
  warp.live_lanes &= ~lanes;
  if (warp.live_lanes) return;
  Block& block = *warp.block;
  if (--block.live_warp_count == 0) check_block_exit(block, *warp.cluster);
  for (NamedBarrier& barrier : block.barriers) block.release_if_complete(barrier);
  warp.cluster->release_barrier_if_complete();
}

// The compiler copies accumulators between virtual registers while a wgmma is in flight, and ptxas
// removes those copies. A mov therefore propagates the hazard, and only other reads are faults.
void track_accumulators(Warp& warp, const Instruction& instruction) {
  uint32_t group = 0;
  for (uint32_t register_index : instruction.reads)
    group = std::max(group, warp.wgmma_group_by_register[register_index]);
  if (instruction.kind == Instruction::Kind::kWgmma) {
    group = warp.wgmma_groups.open_epoch.time;
  } else if (instruction.kind != Instruction::Kind::kMove) {
    ENFORCE(group <= warp.wgmma_groups.completed_time, kUndefinedBehaviorError,
            "accumulator read before its wgmma.wait_group");
  }
  for (uint32_t register_index : instruction.writes)
    warp.wgmma_group_by_register[register_index] = group;
}

void add_path(Warp& warp, Warp::DivergentPath path) {
  if (!path.lanes) return;
  auto position = warp.paths.begin();
  while (position != warp.paths.end() && position->pc < path.pc) ++position;
  if (position != warp.paths.end() && position->pc == path.pc) {
    position->lanes |= path.lanes;
  } else {
    warp.paths.insert(position, path);
  }
}

// Runs one path until it branches, blocks or reaches the next path. Returns whether it advanced.
bool run_path(Warp& warp, size_t path_index) {
  const Instruction* code = warp.cluster->launch.kernel->code.data();
  const Warp::DivergentPath start = warp.paths[path_index];
  const uint32_t stop_pc = path_index + 1 < warp.paths.size() ? warp.paths[path_index + 1].pc : ~0u;
  Warp::DivergentPath path = start, taken_path{};
  const auto add_location = [&](Fault fault) {
    fault.message += "\n  in " + format_warp(warp) + ": " + code[path.pc].text;
    return fault;
  };
  try {
    for (; path.pc != stop_pc && path.lanes == start.lanes; ++path.pc) {
      const Instruction& instruction = code[path.pc];
      LaneMask lanes = path.lanes;
      if (instruction.is_guarded) {
        const LaneMask guard_lanes = warp.get_true_lanes(instruction.guard);
        lanes &= instruction.is_guard_negated ? ~guard_lanes : guard_lanes;
        if (!lanes) continue;
      }
      if (instruction.kind == Instruction::Kind::kBranch) {
        taken_path = {instruction.target, lanes};
        path.lanes &= ~lanes;
      } else if (instruction.kind == Instruction::Kind::kExit) {
        exit_lanes(warp, lanes);
        path.lanes &= ~lanes;
      } else {
        if (instruction.is_aligned && lanes != warp.live_lanes) break;
        if (!instruction.handler(warp, lanes)) break;
        if (!instruction.reads.empty() || !instruction.writes.empty()) {
          track_accumulators(warp, instruction);
        }
      }
    }
  } catch (const SharedRace& race) {
    throw add_location({kUndefinedBehaviorError, format_race(race, *warp.cluster)});
  } catch (const GlobalRace& race) {
    throw add_location({kUndefinedBehaviorError, format_race(race, *warp.cluster)});
  } catch (const Fault& fault) {
    throw add_location(fault);
  }
  if (path.pc == start.pc) return false;
  warp.paths.erase(warp.paths.begin() + path_index);
  add_path(warp, path);
  add_path(warp, taken_path);
  return true;
}

}  // namespace

// Paths are sorted by PC. Running the first runnable path reconverges diverged lanes.
bool run_warp(Warp& warp) {
  constexpr int kTimeSlice = 4096;  // bounds a spinning warp, so that other warps run
  warp.may_repeat_poll = true;
  warp.is_spinning = false;
  int step_count = 0;
  for (size_t path_index = 0; path_index < warp.paths.size() && step_count < kTimeSlice;) {
    if (run_path(warp, path_index)) {
      ++step_count;
      path_index = 0;
    } else {
      ++path_index;
    }
  }
  return step_count > 0;
}

std::string format_blocked_warps(const Cluster& cluster) {
  std::string message;
  for (const Warp& warp : cluster.warps) {
    for (const Warp::DivergentPath& path : warp.paths) {
      char lanes[32] = "";
      if (path.lanes != kAllLanes) std::snprintf(lanes, sizeof lanes, ", lanes %#x", path.lanes);
      message += "\n  in " + format_warp(warp) + lanes + ": ";
      message += cluster.launch.kernel->code[path.pc].text;
    }
  }
  return message;
}

}  // namespace emulator
