#include "machine/global_race_detector.h"

namespace emulator {
namespace {

bool is_strong(const GlobalAccess& access) { return access.scope >= AccessScope::kCluster; }

bool may_be_concurrent(const GlobalAccess& a, const GlobalAccess& b) {
  if (a.access_type == AccessType::kRead && b.access_type == AccessType::kRead) return true;
  const AccessScope required_scope =
      a.cluster_index == b.cluster_index ? AccessScope::kCluster : AccessScope::kGrid;
  return a.scope >= required_scope && b.scope >= required_scope;
}

bool has_same_source(const GlobalAccess& a, const GlobalAccess& b) {
  return a.cluster_index == b.cluster_index && a.epoch.agent == b.epoch.agent &&
         a.access_type == b.access_type && a.scope == b.scope;
}

bool is_same_operation(const GlobalAccess& a, const GlobalAccess& b) {
  return has_same_source(a, b) && a.epoch.time == b.epoch.time;
}

bool is_ordered(const GlobalAccess& previous, const GlobalAccess& current,
                const VectorClock& clock) {
  if (previous.scope == AccessScope::kReadOnly || current.scope == AccessScope::kReadOnly)
    return false;
  return previous.cluster_index == current.cluster_index
             ? clock.happens_after(previous.epoch)
             : clock.grid().happens_after(previous.cluster_index, previous.epoch);
}

// Whether `previous` can be dropped once `current` is recorded. An observed strong write happens
// before its observer, which may then reuse the address.
bool can_supersede(const GlobalAccess& current, const GlobalAccess& previous) {
  if (has_same_source(previous, current)) return true;
  if (!is_strong(current)) return current.access_type == AccessType::kWrite;
  return previous.access_type == AccessType::kWrite && is_strong(previous);
}

}  // namespace

GlobalShadowMemory::Chunk& GlobalShadowMemory::get_chunk(uint64_t address) {
  const uint64_t chunk = address / kChunkBytes;
  return pages_[chunk / kChunksPerPage][chunk % kChunksPerPage];
}

void GlobalShadowMemory::record(GlobalAccess access, const VectorClock& clock, uint64_t address,
                                uint64_t size) {
  for (const uint64_t end = address + size; address < end;) {
    const uint64_t length = std::min(end - address, kChunkBytes - address % kChunkBytes);
    access.byte_mask = ((1u << length) - 1) << address % kChunkBytes;
    record_in_chunk(access, clock, address);
    address += length;
  }
}

void GlobalShadowMemory::record_in_chunk(GlobalAccess current, const VectorClock& clock,
                                         uint64_t address) {
  Chunk& chunk = get_chunk(address);
  uint16_t merged_byte_mask = 0;
  for (GlobalAccess& previous : chunk) {
    if (is_same_operation(previous, current)) {
      merged_byte_mask |= std::exchange(previous.byte_mask, 0);
    } else if (previous.byte_mask & current.byte_mask) {
      if (!may_be_concurrent(previous, current) && !is_ordered(previous, current, clock)) {
        throw GlobalRace{address, current, previous};
      }
      if (can_supersede(current, previous)) previous.byte_mask &= ~current.byte_mask;
    }
  }
  std::erase_if(chunk, [](const GlobalAccess& previous) { return !previous.byte_mask; });
  if (current.access_type == AccessType::kRead) {
    if (!tracks_reads_) return;
    if (std::ranges::count(chunk, AccessType::kRead, &GlobalAccess::access_type) == kMaxReads) {
      chunk.erase(std::ranges::find(chunk, AccessType::kRead, &GlobalAccess::access_type));
    }
  }
  current.byte_mask |= merged_byte_mask;
  chunk.push_back(current);
}

}  // namespace emulator
