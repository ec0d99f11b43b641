// The happens-before race detector for shared memory.
//
// Asynchronous operations move their data immediately. Vector clocks then prove that no other
// interleaving could give a different result, so detection does not depend on the schedule.
#pragma once

#include <cstdint>

#include "machine/vector_clock.h"

namespace emulator {

enum class Proxy : bool { kGeneric, kAsync };
enum class AccessType : bool { kRead, kWrite };

struct AccessContext {
  const VectorClock& clock;
  Epoch epoch;
  Proxy proxy;
};

// Thrown by ShadowCell. run_warp.cpp, which has the agents' names, formats the message.
struct SharedRace {
  uint32_t address;
  AccessType access_type;
  AccessType previous_access_type;
  Agent previous_agent;
  bool is_missing_proxy_fence;
};

// The accesses to 16 bytes of shared memory that a later access could still race with.
class alignas(64) ShadowCell {
 public:
  static constexpr uint32_t kBytes = 16;

  void clear() { count_ = 0; }

  // The access must lie within these 16 bytes.
  template <AccessType access_type>
  [[gnu::always_inline]] void record(const AccessContext& context, uint32_t address,
                                     uint32_t size) {
    const Entry current(context, access_type, ((1u << size) - 1) << address % kBytes);
    if (size < kBytes) return record_partial(current, context, address);
    // Tiles are accessed in whole 16-byte chunks, so this is the emulator's hot path.
    uint32_t index = access_type == AccessType::kWrite ? 0 : count_;
    for (uint32_t i = 0; i < count_; ++i) {
      const Entry previous = entries_[i];
      if (access_type == AccessType::kWrite || previous.is_write()) {
        if (!previous.is_same_operation(current))
          check_order(previous, context, access_type, address);
      } else if (previous.has_same_source(current)) {
        index = i;
      }
    }
    if (access_type == AccessType::kWrite) count_ = 0;
    store_entry(current, index, context.clock);
  }

 private:
  static constexpr uint32_t kCapacity = 7;  // fills a cache line

  // Packed manually: bit-fields are stored in parts, which causes store-forwarding stalls.
  class Entry {
   public:
    Entry() = default;
    Entry(const AccessContext& context, AccessType access_type, uint32_t byte_mask)
        : bits_(uint64_t{context.epoch.time} << 32 | uint64_t{context.epoch.agent} << kAgentShift |
                (context.proxy == Proxy::kGeneric) * kGeneric |
                (access_type == AccessType::kWrite) * kWrite | byte_mask) {}

    Epoch epoch() const { return {Agent(uint32_t(bits_) >> kAgentShift), uint32_t(bits_ >> 32)}; }
    uint16_t byte_mask() const { return bits_; }
    bool is_write() const { return bits_ & kWrite; }
    bool is_generic() const { return bits_ & kGeneric; }
    bool has_same_source(Entry other) const { return uint32_t(bits_ ^ other.bits_) >> 16 == 0; }
    bool is_same_operation(Entry other) const { return (bits_ ^ other.bits_) >> 16 == 0; }
    void add_bytes(uint64_t byte_mask) { bits_ |= byte_mask; }
    void remove_bytes(uint64_t byte_mask) { bits_ &= ~byte_mask; }

   private:
    static constexpr uint64_t kWrite = 1 << 16, kGeneric = 1 << 17;
    static constexpr int kAgentShift = 18;
    static_assert(kMaxAgents == 1 << (32 - kAgentShift),
                  "an agent ID must fill the bits from kAgentShift to 31");

    uint64_t bits_;
  };

  void record_partial(Entry current, const AccessContext& context, uint32_t address) {
    const AccessType access_type = current.is_write() ? AccessType::kWrite : AccessType::kRead;
    uint32_t kept_count = 0, merged_byte_mask = 0;
    for (uint32_t i = 0; i < count_; ++i) {
      Entry previous = entries_[i];
      if (previous.is_same_operation(current)) {
        merged_byte_mask |= previous.byte_mask();
        continue;
      }
      if (previous.byte_mask() & current.byte_mask()) {
        if (previous.is_write() || current.is_write())
          check_order(previous, context, access_type, address);
        if (previous.has_same_source(current) || current.is_write())
          previous.remove_bytes(current.byte_mask());
      }
      if (previous.byte_mask()) entries_[kept_count++] = previous;
    }
    current.add_bytes(merged_byte_mask);
    count_ = kept_count;
    store_entry(current, kept_count, context.clock);
  }

  void store_entry(Entry entry, uint32_t index, const VectorClock& clock) {
    if (index == kCapacity) [[unlikely]] {
      index = select_entry_to_evict(clock);
    }
    entries_[index] = entry;
    count_ += index == count_;
  }

  [[gnu::always_inline]] static void check_order(Entry previous, const AccessContext& context,
                                                 AccessType access_type, uint32_t address) {
    const bool needs_proxy_fence =
        context.proxy == Proxy::kAsync && previous.is_generic() && previous.is_write();
    if (needs_proxy_fence ? context.clock.is_proxy_fenced_after(previous.epoch())
                          : context.clock.happens_after(previous.epoch()))
      return;
    throw_race(previous, context, access_type, address);
  }

  [[noreturn, gnu::cold, gnu::noinline]] static void throw_race(Entry previous,
                                                                const AccessContext& context,
                                                                AccessType access_type,
                                                                uint32_t address) {
    throw SharedRace{address, access_type,
                     previous.is_write() ? AccessType::kWrite : AccessType::kRead,
                     previous.epoch().agent, context.clock.happens_after(previous.epoch())};
  }

  // Eviction can cause a false negative, but never a false positive.
  uint32_t select_entry_to_evict(const VectorClock& clock) const {
    uint32_t victim = 0;
    for (uint32_t i = 0; i < kCapacity; ++i) {
      if (entries_[i].is_write()) continue;
      if (clock.happens_after(entries_[i].epoch())) return i;
      victim = i;
    }
    return victim;
  }

  Entry entries_[kCapacity];
  uint32_t count_ = 0;
};

}  // namespace emulator
