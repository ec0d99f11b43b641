#include "machine/access.h"

namespace emulator {

Block& access_remote_block(Warp& warp, StateSpace space, uint32_t address) {
  const uint32_t rank = address >> kRankShift;
  if (space != StateSpace::kSharedCluster || rank >= warp.cluster->blocks.size()) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "shared memory access out of bounds: %#x is outside the %s",
         address, space == StateSpace::kSharedCluster ? "cluster" : "block");
  }
  Block& block = warp.cluster->blocks[rank];
  if (!block.live_warp_count) {
    fail(kUndefinedBehaviorError, "access to the shared memory of block rank %u, which has exited",
         rank);
  }
  const auto is_ordered_after_start = [&](const Warp& other) {
    return warp.clock.happens_after({other.agent, 1});
  };
  if (!warp.cluster_wait_count &&
      std::none_of(block.warps, block.warps + block.warp_count, is_ordered_after_start)) {
    fail(kUndefinedBehaviorError,
         "block rank %u may not have started: no cluster barrier precedes this access", rank);
  }
  block.remote_accesses[warp.agent] = {warp.clock.get_epoch(warp.agent).time,
                                       warp.cluster_arrival_count + 1};
  return block;
}

const Allocation& find_allocation(uint64_t address, uint64_t size, int device) {
  const Allocation* allocation = get_global_memory().find(address, size);
  if (!allocation) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "global memory access out of bounds: %lu bytes at %#lx", size,
         address);
  }
  if (allocation->device != device && allocation->device != GlobalMemory::kPinnedHost) {
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "access from device %d to the memory of device %d", device,
         allocation->device);
  }
  return *allocation;
}

void check_access_before_grid_dependency_wait(const Allocation& allocation, uint64_t address,
                                              uint64_t size, AccessType access_type) {
  ENFORCE(access_type == AccessType::kRead, kUndefinedBehaviorError,
          "global write before griddepcontrol.wait: %lu bytes at %#lx", size, address);
  const uint32_t* last = &allocation.get_last_writer(address + size - 1);
  for (const uint32_t* writer = &allocation.get_last_writer(address); writer <= last; ++writer) {
    ENFORCE(!get_global_memory().may_be_running(*writer), kUndefinedBehaviorError,
            "read before griddepcontrol.wait of %lu bytes at %#lx, which an earlier kernel may "
            "still be writing",
            size, address);
  }
}

void check_cross_stream_write(const Launch& launch, const uint32_t* first, const uint32_t* end,
                              uint64_t address) {
  for (const LaunchIdRange& range : launch.concurrent_launches) {
    ENFORCE(std::none_of(first, end,
                         [&](uint32_t id) { return id >= range.first && id <= range.last; }),
            kUndefinedBehaviorError,
            "race: this write at %#lx is not ordered after the write by a graph launch on another "
            "stream",
            address);
  }
}

uint8_t* access_local(Warp& warp, int lane, uint64_t address, uint32_t size) {
  const uint32_t frame_bytes = warp.cluster->launch.kernel->local_bytes;
  ENFORCE(address < frame_bytes && address + size <= frame_bytes, CUDA_ERROR_ILLEGAL_ADDRESS,
          "local memory access out of bounds: %u bytes at offset %lu of %u", size, address,
          frame_bytes);
  check_alignment(address, size, "local memory access");
  return &warp.local_memory[lane * frame_bytes + address];
}

uint8_t* access_parameter(Warp& warp, uint64_t address, uint32_t size, AccessType access_type) {
  const std::vector<uint8_t>& parameters = warp.cluster->launch.parameters;
  ENFORCE(access_type == AccessType::kRead, CUDA_ERROR_ILLEGAL_ADDRESS,
          "write to a kernel parameter at offset %lu", address);
  ENFORCE(address < parameters.size() && address + size <= parameters.size(),
          CUDA_ERROR_ILLEGAL_ADDRESS,
          "parameter access out of bounds: %u bytes at offset %lu of %zu", size, address,
          parameters.size());
  check_alignment(address, size, "parameter access");
  return const_cast<uint8_t*>(&parameters[address]);
}

MBarrier& resolve_mbarrier(Warp& warp, StateSpace space, uint32_t address) {
  Block& block = resolve_block(warp, space, address);
  // Modeled as a read, so it races with an unordered mbarrier.init and with plain writes.
  access_shared<AccessType::kRead>(block, warp.make_access_context(), get_shared_offset(address),
                                   sizeof(uint64_t));
  const auto it = block.mbarriers.find(get_shared_offset(address));
  ENFORCE(it != block.mbarriers.end(), kUndefinedBehaviorError,
          "the mbarrier at offset %u is used before it is initialized",
          get_shared_offset(address) - kReservedSharedBytes);
  return it->second;
}

}  // namespace emulator
