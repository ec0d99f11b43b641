// Bounds, alignment and race checks for every memory access of a kernel.
#pragma once

#include "machine/state.h"

namespace emulator {

enum class StateSpace { kGeneric, kGlobal, kShared, kSharedCluster, kLocal, kParameter };

// A generic address is an offset in a state space plus the base of that space's window.
constexpr uint64_t get_window_base(StateSpace space) {
  switch (space) {
    case StateSpace::kShared:
    case StateSpace::kSharedCluster:
      return uint64_t{1} << 60;
    case StateSpace::kLocal:
      return uint64_t{2} << 60;
    case StateSpace::kParameter:
      return uint64_t{3} << 60;
    default:
      return 0;
  }
}

struct Location {
  StateSpace space;
  uint64_t address;
};

inline Location resolve_address(StateSpace space, uint64_t address) {
  if (space != StateSpace::kGeneric) return {space, address};
  for (StateSpace candidate :
       {StateSpace::kSharedCluster, StateSpace::kLocal, StateSpace::kParameter}) {
    if (address >> 60 == get_window_base(candidate) >> 60)
      return {candidate, address - get_window_base(candidate)};
  }
  return {StateSpace::kGlobal, address};
}

// As on hardware, a shared address holds the block's cluster rank in the bits above the offset.
constexpr int kRankShift = 24;
constexpr uint32_t get_shared_offset(uint32_t address) {
  return address & ((1u << kRankShift) - 1);
}
constexpr uint32_t make_shared_address(uint32_t rank, uint32_t address) {
  return rank << kRankShift | get_shared_offset(address);
}

// The permutation of 16-byte chunks that TMA and wgmma apply to rows of `span` bytes.
constexpr uint32_t apply_swizzle(uint32_t offset, uint32_t span) {
  return offset ^ (offset >> 3 & (span - 16));
}

inline void check_alignment(uint64_t address, uint32_t alignment, const char* description) {
  if (address & (alignment - 1)) [[unlikely]] {
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned %s: %#lx is not a multiple of %u", description,
         address, alignment);
  }
}

Block& access_remote_block(Warp& warp, StateSpace space, uint32_t address);

inline Block& resolve_block(Warp& warp, StateSpace space, uint32_t address) {
  if (address >> kRankShift == warp.block->rank) [[likely]]
    return *warp.block;
  return access_remote_block(warp, space, address);
}

// Records an asynchronous copy to or from `block`, which must not exit until the copy completes.
inline void record_async_copy(Block& block, Epoch copy) {
  block.remote_accesses[copy.agent] = {copy.time, ~0u};
}

// `size` is a power of two up to 16.
template <AccessType access_type>
[[gnu::always_inline]] inline uint8_t* access_shared(Block& block, const AccessContext& context,
                                                     uint32_t offset, uint32_t size) {
  if (offset < kReservedSharedBytes || uint64_t{offset} + size > block.shared_end) [[unlikely]] {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS,
         "shared memory access out of bounds: %u bytes at offset %d of %u", size,
         static_cast<int>(offset - kReservedSharedBytes), block.shared_end - kReservedSharedBytes);
  }
  check_alignment(offset, size, "shared memory access");
  block.shadow_cells[offset / ShadowCell::kBytes].record<access_type>(context, offset, size);
  return block.shared + offset;
}

const Allocation& find_allocation(uint64_t address, uint64_t size, int device);
// [first, end) holds the last writers of the granules at `address`.
void check_cross_stream_write(const Launch& launch, const uint32_t* first, const uint32_t* end,
                              uint64_t address);
void check_access_before_grid_dependency_wait(const Allocation& allocation, uint64_t address,
                                              uint64_t size, AccessType access_type);

// `epoch` is the warp's, or that of an asynchronous copy that the warp issues.
template <AccessType access_type>
[[gnu::always_inline]] inline uint8_t* access_global(Warp& warp, Epoch epoch, uint64_t address,
                                                     uint64_t size, uint32_t alignment,
                                                     AccessScope scope = AccessScope::kWeak) {
  Cluster& cluster = *warp.cluster;
  Allocation& allocation = cluster.cached_allocation;
  if (!allocation.contains(address, size)) {
    allocation = find_allocation(address, size, cluster.launch.device);
  }
  check_alignment(address, alignment, "global memory access");
  if (!warp.clock.happens_after(kPriorGridsComplete)) {
    check_access_before_grid_dependency_wait(allocation, address, size, access_type);
  }
  Grid& grid = cluster.grid;
  uint32_t* first = &allocation.get_last_writer(address);
  uint32_t* end = &allocation.get_last_writer(address + size - 1) + 1;
  if constexpr (access_type == AccessType::kWrite) {
    if (!grid.launch.concurrent_launches.empty())
      check_cross_stream_write(grid.launch, first, end, address);
    std::fill(first, end, grid.launch_id);
  }
  if (grid.shadow_memory.tracks_reads() || std::find(first, end, grid.launch_id) != end) {
    grid.shadow_memory.record({cluster.index, epoch, access_type, scope}, warp.clock, address,
                              size);
  }
  return allocation.get_host_pointer(address);
}

uint8_t* access_local(Warp& warp, int lane, uint64_t address, uint32_t size);
uint8_t* access_parameter(Warp& warp, uint64_t address, uint32_t size, AccessType access_type);

// A naturally aligned access by one thread.
template <AccessType access_type>
inline uint8_t* access_memory(Warp& warp, int lane, StateSpace space, uint64_t address,
                              uint32_t size, AccessScope scope = AccessScope::kWeak) {
  const Location location = resolve_address(space, address);
  switch (location.space) {
    case StateSpace::kGlobal:
      return access_global<access_type>(warp, warp.clock.get_epoch(warp.agent), location.address,
                                        size, size, scope);
    case StateSpace::kLocal:
      return access_local(warp, lane, location.address, size);
    case StateSpace::kParameter:
      return access_parameter(warp, location.address, size, access_type);
    default:
      return access_shared<access_type>(resolve_block(warp, location.space, location.address),
                                        warp.make_access_context(),
                                        get_shared_offset(location.address), size);
  }
}

MBarrier& resolve_mbarrier(Warp& warp, StateSpace space, uint32_t address);

}  // namespace emulator
