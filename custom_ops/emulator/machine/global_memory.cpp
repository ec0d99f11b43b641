#include "machine/global_memory.h"

#include <cstdlib>
#include <cstring>

#include "machine/fault.h"

namespace emulator {

uint64_t GlobalMemory::allocate(uint64_t size, int device) {
  constexpr uint64_t kAlignment = 256;
  constexpr uint64_t kRedzoneBytes = 4096;  // so that an overrun cannot reach the next allocation
  ENFORCE(size > 0, CUDA_ERROR_INVALID_VALUE, "cannot allocate 0 bytes");
  Allocation allocation{.size = size, .device = device};
  if (size < kDeviceBit) {
    allocation.bytes = static_cast<uint8_t*>(
        std::aligned_alloc(kAlignment, size / kAlignment * kAlignment + kRedzoneBytes));
    allocation.last_writers =
        static_cast<uint32_t*>(std::calloc(size / Allocation::kGranuleBytes + 1, sizeof(uint32_t)));
  }
  if (!allocation.bytes || !allocation.last_writers) {
    std::free(allocation.bytes);
    std::free(allocation.last_writers);
    fail(CUDA_ERROR_OUT_OF_MEMORY, "cannot allocate %lu bytes", size);
  }
  std::memset(allocation.bytes, kPoisonByte, size);
  allocation.address =
      reinterpret_cast<uint64_t>(allocation.bytes) | (device == kPinnedHost ? 0 : kDeviceBit);
  allocations_[allocation.address] = allocation;
  return allocation.address;
}

void GlobalMemory::deallocate(uint64_t address) {
  const auto it = allocations_.find(address);
  if (it == allocations_.end()) fail(CUDA_ERROR_INVALID_VALUE, "%#lx is not allocated", address);
  std::free(it->second.bytes);
  std::free(it->second.last_writers);
  allocations_.erase(it);
}

const Allocation* GlobalMemory::find(uint64_t address, uint64_t size) const {
  auto it = allocations_.upper_bound(address);
  if (it == allocations_.begin()) return nullptr;
  const Allocation& candidate = (--it)->second;
  return candidate.contains(address, size) ? &candidate : nullptr;
}

uint8_t* GlobalMemory::get_host_pointer(uint64_t address, uint64_t size) const {
  const Allocation* allocation = find(address, size);
  if (!allocation) {
    fail(CUDA_ERROR_INVALID_VALUE, "%lu bytes at %#lx are not inside a device allocation", size,
         address);
  }
  return allocation->get_host_pointer(address);
}

GlobalMemory& get_global_memory() {
  // Never destroyed: other libraries free device memory while the process exits.
  static GlobalMemory& memory = *new GlobalMemory;
  return memory;
}

}  // namespace emulator
