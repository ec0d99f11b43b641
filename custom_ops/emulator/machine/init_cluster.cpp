// Initializes the blocks and warps of a cluster.
#include "machine/access.h"
#include "machine/scheduler.h"

namespace emulator {
namespace {

Dim3 unflatten_index(uint64_t flat_index, const Dim3& size) {
  return {static_cast<uint32_t>(flat_index % size[0]),
          static_cast<uint32_t>(flat_index / size[0] % size[1]),
          static_cast<uint32_t>(flat_index / size[0] / size[1])};
}

uint64_t compute_preloaded_value(const PreloadedRegister& preloaded, const Warp& warp, int lane) {
  const Launch& launch = warp.cluster->launch;
  const Block& block = *warp.block;
  const uint64_t value = preloaded.value;
  switch (preloaded.source) {
    using enum PreloadedRegister::Source;
    case kConstant:
      return value;
    case kStaticShared:
      return make_shared_address(block.rank, kReservedSharedBytes) + value;
    case kDynamicShared:
      return make_shared_address(block.rank, kReservedSharedBytes) +
             launch.kernel->static_shared_bytes + value;
    case kThreadIndex:
      return unflatten_index(warp.index * kWarpSize + lane, launch.block)[value];
    case kBlockSize:
      return launch.block[value];
    case kBlockIndex:
      return block.index[value];
    case kGridSize:
      return launch.grid[value];
    case kLane:
      return lane;
    case kWarp:
      return warp.index;
    case kRankInCluster:
      return block.rank;
    case kBlocksInCluster:
      return get_volume(launch.cluster);
    case kIndexInCluster:
      return block.index[value] % launch.cluster[value];
    case kClusterSize:
      return launch.cluster[value];
    case kClusterIndex:
      return block.index[value] / launch.cluster[value];
    case kClusterCount:
      return launch.grid[value] / launch.cluster[value];
    case kDynamicSharedBytes:
      return launch.dynamic_shared_bytes;
  }
  __builtin_unreachable();
}

template <class T>
T* ensure_size(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count) buffer.resize(count);
  return buffer.data();
}

void init_warp(Warp& warp, bool is_first_use) {
  Cluster& cluster = *warp.cluster;
  const Kernel& kernel = *cluster.launch.kernel;
  const uint32_t thread_count = get_volume(cluster.launch.block) - warp.index * kWarpSize;
  warp.live_lanes = thread_count >= kWarpSize ? kAllLanes : (1u << thread_count) - 1;
  warp.paths = {{0, warp.live_lanes}};
  warp.local_memory.assign(kWarpSize * kernel.local_bytes, kPoisonByte);
  warp.registers_per_thread = kernel.register_limit;
  warp.wgmma_group_by_register.resize(kernel.register_count);

  std::string name = "warp " + std::to_string(warp.index);
  if (cluster.blocks.size() > 1) name += " of block rank " + std::to_string(warp.block->rank);
  warp.agent = cluster.add_agent(name);
  warp.cp_async_groups.open_epoch.agent = cluster.add_agent("a cp.async of " + name);
  warp.bulk_async_groups.open_epoch.agent = cluster.add_agent("a bulk store of " + name);
  warp.wgmma_groups.open_epoch.agent =
      warp.index % kWarpsPerWarpgroup ? (&warp - 1)->wgmma_groups.open_epoch.agent
                                      : cluster.add_agent("a wgmma of the warpgroup of " + name);
  warp.clock.tick(warp.agent);
  if (!cluster.launch.is_pdl) warp.clock.advance_to(kPriorGridsComplete);

  if (is_first_use) {
    std::memset(warp.registers, kPoisonByte, kernel.register_count * sizeof(WarpRegister));
    warp.registers[kZeroRegister] = {};
  }
  for (const PreloadedRegister& preloaded : kernel.preloaded_registers) {
    if (preloaded.source == PreloadedRegister::Source::kConstant && !is_first_use) continue;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      warp.set(preloaded.operand, lane, compute_preloaded_value(preloaded, warp, lane));
    }
  }
}

}  // namespace

Dim3 get_first_block_index(uint32_t cluster_index, const Launch& launch) {
  Dim3 cluster_counts;
  for (int axis = 0; axis < 3; ++axis)
    cluster_counts[axis] = launch.grid[axis] / launch.cluster[axis];
  Dim3 index = unflatten_index(cluster_index, cluster_counts);
  for (int axis = 0; axis < 3; ++axis) index[axis] *= launch.cluster[axis];
  return index;
}

void init_cluster(Cluster& cluster, ClusterStorage& storage, bool is_first_use) {
  const Launch& launch = cluster.launch;
  const Kernel& kernel = *launch.kernel;
  const uint32_t block_count = get_volume(launch.cluster);
  const uint32_t warp_count = (get_volume(launch.block) + kWarpSize - 1) / kWarpSize;
  const uint32_t shared_end =
      kReservedSharedBytes + kernel.static_shared_bytes + launch.dynamic_shared_bytes;
  const uint32_t chunk_count = (shared_end + ShadowCell::kBytes - 1) / ShadowCell::kBytes;
  WarpRegister* registers =
      ensure_size(storage.registers, size_t{kernel.register_count} * warp_count * block_count);
  uint8_t* shared = ensure_size(storage.shared, chunk_count * ShadowCell::kBytes * block_count);
  ShadowCell* shadow_cells = ensure_size(storage.shadow_cells, chunk_count * block_count);
  std::memset(shared, kPoisonByte, chunk_count * ShadowCell::kBytes * block_count);
  for (uint32_t i = 0; i < chunk_count * block_count; ++i) shadow_cells[i].clear();

  const Dim3 first_block = get_first_block_index(cluster.index, launch);
  cluster.blocks.resize(block_count);
  cluster.warps.resize(block_count * warp_count);
  cluster.add_agent("earlier kernels");
  for (uint32_t rank = 0; rank < block_count; ++rank) {
    Block& block = cluster.blocks[rank];
    block.index = unflatten_index(rank, launch.cluster);
    for (int axis = 0; axis < 3; ++axis) block.index[axis] += first_block[axis];
    block.rank = rank;
    block.warps = &cluster.warps[rank * warp_count];
    block.warp_count = block.live_warp_count = warp_count;
    block.shared = shared + rank * chunk_count * ShadowCell::kBytes;
    block.shadow_cells = shadow_cells + rank * chunk_count;
    block.shared_end = shared_end;
    for (uint32_t index = 0; index < warp_count; ++index, registers += kernel.register_count) {
      Warp& warp = block.warps[index];
      warp.registers = registers;
      warp.block = &block;
      warp.cluster = &cluster;
      warp.index = index;
      init_warp(warp, is_first_use);
    }
  }
}

}  // namespace emulator
