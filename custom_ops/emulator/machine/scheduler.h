// Internal functions of the grid scheduler.
#pragma once

#include "machine/state.h"

namespace emulator {

// The large buffers of one resident cluster.
struct ClusterStorage {
  std::vector<WarpRegister> registers;
  std::vector<uint8_t> shared;
  std::vector<ShadowCell> shadow_cells;
};

// init_cluster.cpp
Dim3 get_first_block_index(uint32_t cluster_index, const Launch& launch);
// Unless `is_first_use`, the storage's registers still hold the kernel's constants.
void init_cluster(Cluster& cluster, ClusterStorage& storage, bool is_first_use);

// run_warp.cpp
bool run_warp(Warp& warp);  // returns whether the warp advanced
std::string format_blocked_warps(const Cluster& cluster);

}  // namespace emulator
