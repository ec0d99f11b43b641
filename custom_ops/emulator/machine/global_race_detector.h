// The race detector for global memory within one launch. See shared_race_detector.h for the method.
#pragma once

#include <array>
#include <unordered_map>

#include "machine/shared_race_detector.h"

namespace emulator {

// The scope within which an access may be concurrent with other strong accesses.
enum class AccessScope : uint8_t {
  kWeak,      // an ordinary access
  kReadOnly,  // ld.global.nc, whose cache never sees the kernel's own writes
  kCluster,   // atomic, volatile, relaxed, acquire or release, at the scope of a block or cluster
  kGrid,      // the same, at the scope of the GPU
};

struct GlobalAccess {
  uint32_t cluster_index;
  Epoch epoch;
  AccessType access_type;
  AccessScope scope;
  uint16_t byte_mask = 0;  // a bit for each byte of its chunk
};

// Thrown by GlobalShadowMemory. run_warp.cpp formats the message.
struct GlobalRace {
  uint64_t address;
  GlobalAccess access, previous;
};

class GlobalShadowMemory {
 public:
  // Most accesses are reads, so tracking them is optional.
  explicit GlobalShadowMemory(bool tracks_reads) : tracks_reads_(tracks_reads) {}

  bool tracks_reads() const { return tracks_reads_; }
  void record(GlobalAccess access, const VectorClock& clock, uint64_t address, uint64_t size);

 private:
  static constexpr uint64_t kChunkBytes = 16, kChunksPerPage = 256;
  // Evicting the oldest read can cause a false negative, but never a false positive.
  static constexpr size_t kMaxReads = 8;

  using Chunk = std::vector<GlobalAccess>;

  Chunk& get_chunk(uint64_t address);
  void record_in_chunk(GlobalAccess current, const VectorClock& clock, uint64_t address);

  const bool tracks_reads_;
  std::unordered_map<uint64_t, std::array<Chunk, kChunksPerPage>> pages_;
};

}  // namespace emulator
