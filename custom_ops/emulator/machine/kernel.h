// A decoded kernel and its launch configuration.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "machine/global_memory.h"
#include "machine/gpu_spec.h"

namespace emulator {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerWarpgroup = 4;

using LaneMask = uint32_t;  // a bit for each thread of a warp
constexpr LaneMask kAllLanes = ~LaneMask{0};

using Dim3 = std::array<uint32_t, 3>;
constexpr Dim3 kMaxBlock{1024, 1024, 64};
constexpr Dim3 kMaxGrid{0x7fffffff, 65535, 65535};

inline uint64_t get_volume(const Dim3& size) { return uint64_t{size[0]} * size[1] * size[2]; }

inline std::string format_dim3(const Dim3& size) {
  return "(" + std::to_string(size[0]) + ", " + std::to_string(size[1]) + ", " +
         std::to_string(size[2]) + ")";
}

// One 32-bit register across the lanes of a warp. Constants are held in registers too.
struct alignas(32) WarpRegister {
  uint32_t lane[kWarpSize];
};
constexpr uint32_t kZeroRegister = 0;
constexpr uint32_t kSinkRegister = 1;

// The register indices of a value. Up to 32 bits, `high` reads as zero and ignores writes.
struct Operand {
  uint32_t low = kZeroRegister;
  uint32_t high = kZeroRegister;
};
constexpr Operand kSink{kSinkRegister, kSinkRegister};

struct Warp;

// Executes one instruction: a callable of (Warp&, LaneMask). If it returns false, the lanes block
// and retry later. std::function would work, but doubles the emulator's build time.
class Handler {
 public:
  Handler() = default;
  template <class F>
  Handler(F callable) : state_(new F(std::move(callable))) {
    destroy_ = [](void* state) { delete static_cast<F*>(state); };
    call_ = [](const void* state, Warp& warp, LaneMask lanes) {
      const F& function = *static_cast<const F*>(state);
      if constexpr (std::is_void_v<decltype(function(warp, lanes))>) {
        function(warp, lanes);
        return true;
      } else {
        return function(warp, lanes);
      }
    };
  }
  Handler(Handler&& other) noexcept { *this = std::move(other); }
  Handler& operator=(Handler&& other) noexcept {
    std::swap(state_, other.state_);
    std::swap(call_, other.call_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Handler() {
    if (state_) destroy_(state_);
  }

  bool operator()(Warp& warp, LaneMask lanes) const { return call_(state_, warp, lanes); }

 private:
  void* state_ = nullptr;
  bool (*call_)(const void*, Warp&, LaneMask) = nullptr;
  void (*destroy_)(void*) = nullptr;
};

struct Instruction {
  enum class Kind : uint8_t { kDefault, kMove, kWgmma, kBranch, kExit };

  Handler handler;
  Kind kind = Kind::kDefault;
  bool is_aligned = false;  // .aligned: blocks until the warp has converged
  bool is_guarded = false;
  bool is_guard_negated = false;
  uint32_t guard = kZeroRegister;
  uint32_t target = 0;
  // After decoding, these hold only the registers that a wgmma result can reach.
  std::vector<uint32_t> reads, writes;
  std::string text;
};

// A constant or special register, whose value is known when a block starts.
struct PreloadedRegister {
  enum class Source {
    kConstant,
    kStaticShared,
    kDynamicShared,
    kThreadIndex,
    kBlockSize,
    kBlockIndex,
    kGridSize,
    kLane,
    kWarp,
    kRankInCluster,
    kBlocksInCluster,
    kIndexInCluster,
    kClusterSize,
    kClusterIndex,
    kClusterCount,
    kDynamicSharedBytes,
  };

  Operand operand;
  Source source;
  uint64_t value;  // the constant, the offset into shared memory, or the axis
};

struct Kernel {
  struct Parameter {
    uint32_t offset, size;
  };

  std::string name;
  int target = 0;
  std::vector<Instruction> code;
  std::vector<PreloadedRegister> preloaded_registers;
  std::vector<Parameter> parameters;
  uint32_t register_count = 2;
  uint32_t parameter_bytes = 0;
  uint32_t local_bytes = 0;
  uint32_t static_shared_bytes = 0;  // with the padding that aligns dynamic shared memory

  uint32_t max_threads = kMaxThreadsPerBlock;
  uint32_t register_limit = 0;   // per thread, if the kernel has launch bounds
  bool has_global_sync = false;  // has atomics or other strong accesses to global memory
  Dim3 required_block{};
  Dim3 required_cluster{};

  // Set through cuFuncSetAttribute.
  uint32_t max_dynamic_shared_bytes = 0;
  bool allows_non_portable_cluster_size = false;
};

struct Launch {
  const Kernel* kernel;
  Dim3 grid, block, cluster;
  uint32_t dynamic_shared_bytes;
  bool is_pdl;  // programmatic dependent launch: may overlap earlier kernels in its stream
  bool is_cooperative;
  int device;
  std::vector<uint8_t> parameters;
  std::vector<LaunchIdRange> concurrent_launches;  // unordered graph launches on other streams
};

// Occupancy: blocks per multiprocessor, and clusters per device.
uint32_t get_max_resident_blocks(const Kernel& kernel, uint64_t thread_count,
                                 uint64_t dynamic_shared_bytes);
uint32_t get_max_resident_clusters(const Launch& launch);

// Runs the whole grid, or throws a Fault with the location and cause of the failure.
// Returns the number of bytes that it prefetched, other than through tensor maps.
uint64_t run_grid(const Launch& launch);

}  // namespace emulator
