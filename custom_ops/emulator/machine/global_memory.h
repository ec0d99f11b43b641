// Device memory: the allocations, and the launch that last wrote each granule.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace emulator {

// The fill of uninitialized memory. It reads as NaN in every floating-point format.
constexpr uint8_t kPoisonByte = 0xff;

struct LaunchIdRange {
  uint32_t first, last;
};

struct Allocation {
  static constexpr uint64_t kGranuleBytes = 16;

  uint64_t address = 0;
  uint64_t size = 0;
  int device = 0;
  uint8_t* bytes = nullptr;
  uint32_t* last_writers = nullptr;  // a launch ID for each granule

  bool contains(uint64_t start, uint64_t length) const {
    return start - address < size && length <= size - (start - address);
  }
  uint8_t* get_host_pointer(uint64_t start) const { return bytes + (start - address); }
  uint32_t& get_last_writer(uint64_t start) const {
    return last_writers[(start - address) / kGranuleBytes];
  }
};

class GlobalMemory {
 public:
  static constexpr int kPinnedHost = -1;  // a pseudo device ordinal

  uint64_t allocate(uint64_t size, int device);
  void deallocate(uint64_t address);
  size_t allocation_count() const { return allocations_.size(); }
  const Allocation* find(uint64_t address, uint64_t size) const;
  // The host pointer to a range, for copies. Fails unless one allocation contains the range.
  uint8_t* get_host_pointer(uint64_t address, uint64_t size) const;
  static bool is_device_address(uint64_t address) { return address & kDeviceBit; }

  // Launch IDs increase. Launches after the last completed one may overlap a PDL launch.
  uint32_t begin_launch() { return ++last_launch_id_; }
  void mark_launches_complete() { last_completed_launch_id_ = last_launch_id_; }
  void mark_launches_complete_through(uint32_t launch_id) {
    last_completed_launch_id_ = std::max(last_completed_launch_id_, launch_id);
  }
  uint32_t last_launch_id() const { return last_launch_id_; }
  bool may_be_running(uint32_t launch_id) const { return launch_id > last_completed_launch_id_; }

 private:
  // Set in device addresses, so that host code that dereferences one crashes, as with a real GPU.
  static constexpr uint64_t kDeviceBit = uint64_t{1} << 52;

  std::map<uint64_t, Allocation> allocations_;
  uint32_t last_launch_id_ = 0;
  uint32_t last_completed_launch_id_ = 0;
};

GlobalMemory& get_global_memory();

}  // namespace emulator
