// Strong memory accesses, and the happens-before edges that they create between blocks.
#pragma once

#include "ptx/decoder.h"

namespace emulator {

class MemoryOrder {
 public:
  // Consumes an instruction's semantics and scope. Atomics default to relaxed.
  MemoryOrder(Decoder& decoder, StateSpace space, bool is_atomic) {
    enum Semantics { kWeak = -1, kVolatile, kRelaxed, kAcquire, kRelease, kAcquireRelease };
    decoder.consume("weak");
    const int semantics =
        decoder.consume_one_of({"volatile", "relaxed", "acquire", "release", "acq_rel"});
    const bool is_cluster_scope = decoder.consume_one_of({"cta", "cluster"}) >= 0;
    decoder.ignore({"gpu", "sys"});
    is_acquire_ = semantics == kAcquire || semantics == kAcquireRelease;
    is_release_ = semantics == kRelease || semantics == kAcquireRelease;
    if (decoder.consume("nc")) scope_ = AccessScope::kReadOnly;
    if (semantics == kWeak && !is_atomic) return;
    scope_ = is_cluster_scope ? AccessScope::kCluster : AccessScope::kGrid;
    decoder.kernel().has_global_sync |=
        space == StateSpace::kGlobal || space == StateSpace::kGeneric;
  }

  AccessScope scope() const { return scope_; }
  bool is_strong() const { return scope_ >= AccessScope::kCluster; }

  // A warp yields if it polls the same address again with no intervening strong write.
  bool should_yield(Warp& warp, uint64_t address) const {
    const uint64_t strong_write_count = warp.cluster->grid.strong_write_count;
    if (std::exchange(warp.write_count_at_poll, strong_write_count) != strong_write_count)
      warp.polled_addresses.clear();
    if (warp.polled_addresses.insert(address).second ||
        std::exchange(warp.may_repeat_poll, false)) {
      return false;
    }
    return warp.is_spinning = true;
  }

  void record_read(Warp& warp, Location location) const {
    if (!has_grid_scope(location)) return;
    const auto& release_clocks = warp.cluster->grid.release_clocks;
    const auto it = release_clocks.find(location.address);
    if (it == release_clocks.end()) return;
    if (is_acquire_) {
      warp.clock.join(it->second, warp.cluster->index);
    } else {
      warp.acquire_clock.join(it->second);
    }
  }

  // The clock that the instruction's writes release to acquiring reads.
  GridVectorClock get_release_clock(const Warp& warp) const {
    return is_release_ ? warp.clock.to_grid_clock(warp.cluster->index) : warp.release_clock;
  }

  // An atomic continues the release sequence, so a counter accumulates the clocks of many blocks.
  void record_write(Warp& warp, Location location, const GridVectorClock& release_clock,
                    bool is_atomic) const {
    if (!has_grid_scope(location)) return;
    GridVectorClock& location_clock = warp.cluster->grid.release_clocks[location.address];
    if (!is_atomic) location_clock = {};
    location_clock.join(release_clock);
  }

  void finish_writes(Warp& warp, bool has_changed_memory) const {
    warp.cluster->grid.strong_write_count += has_changed_memory;
    if (is_release_) warp.clock.tick(warp.agent);
  }

 private:
  bool has_grid_scope(Location location) const {
    return scope_ == AccessScope::kGrid && location.space == StateSpace::kGlobal;
  }

  AccessScope scope_ = AccessScope::kWeak;
  bool is_acquire_, is_release_;
};

}  // namespace emulator
