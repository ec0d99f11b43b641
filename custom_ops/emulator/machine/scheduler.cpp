// Runs a grid: each round runs the warps of the resident clusters in random order, each until it
// blocks. A kernel without global synchronization runs one cluster at a time, which is faster.
#include "machine/scheduler.h"

#include <algorithm>
#include <optional>

namespace emulator {
namespace {

// Two rounds, because a warp that arrives at a barrier can release others without advancing.
constexpr uint32_t kMaxIdleRounds = 2;
// A polling loop may have a bounded retry count.
constexpr uint32_t kMaxSpinningRounds = 1 << 12;
// Warps that synchronize at a barrier inside a polling loop appear to make progress.
constexpr uint32_t kMaxRoundsWithoutStrongWrite = 1 << 17;
constexpr int kMaxReportedClusters = 8;

class Scheduler {
 public:
  explicit Scheduler(Grid& grid)
      : grid_(grid),
        cluster_count_(get_volume(grid.launch.grid) / get_volume(grid.launch.cluster)),
        slots_(grid.launch.kernel->has_global_sync
                   ? std::clamp<uint64_t>(get_max_resident_clusters(grid.launch), 1, cluster_count_)
                   : 1) {
    std::swap(slots_[0].storage, get_cached_storage());
  }
  ~Scheduler() { std::swap(slots_[0].storage, get_cached_storage()); }

  void run() {
    for (fill_slots(); !running_warps_.empty();) {
      run_round();
      if (std::erase_if(running_warps_, [](const Warp* warp) { return !warp->live_lanes; }))
        fill_slots();
    }
  }

 private:
  struct ClusterSlot {
    ClusterStorage storage;
    std::optional<Cluster> cluster;

    bool is_occupied() const {
      return cluster && std::ranges::any_of(cluster->warps, &Warp::live_lanes);
    }
  };

  // Reused across launches, since page faults would dominate small launches.
  static ClusterStorage& get_cached_storage() {
    static ClusterStorage& storage = *new ClusterStorage;
    return storage;
  }

  void fill_slots() {
    for (ClusterSlot& slot : slots_) {
      if (started_cluster_count_ == cluster_count_ || slot.is_occupied()) continue;
      const bool is_first_use = !slot.cluster;
      slot.cluster.emplace(Cluster{grid_.launch, grid_, uint32_t(started_cluster_count_++)});
      init_cluster(*slot.cluster, slot.storage, is_first_use);
      for (Warp& warp : slot.cluster->warps) running_warps_.push_back(&warp);
    }
  }

  void run_round() {
    for (size_t i = running_warps_.size(); i > 1; --i) {
      seed_ = seed_ * 1664525 + 1013904223;
      std::swap(running_warps_[i - 1], running_warps_[(seed_ >> 16) % i]);
    }
    const uint64_t strong_write_count = grid_.strong_write_count;
    bool has_progressed = false, is_any_spinning = false;
    for (Warp* warp : running_warps_) {
      has_progressed |= run_warp(*warp) && !warp->is_spinning;
      is_any_spinning |= warp->is_spinning;
    }
    const bool has_strong_write = grid_.strong_write_count != strong_write_count;
    idle_rounds_ = has_progressed || has_strong_write ? 0 : idle_rounds_ + 1;
    rounds_without_strong_write_ =
        has_strong_write ? 0 : rounds_without_strong_write_ + is_any_spinning;
    if (idle_rounds_ >= (is_any_spinning ? kMaxSpinningRounds : kMaxIdleRounds) ||
        rounds_without_strong_write_ == kMaxRoundsWithoutStrongWrite) {
      report_deadlock(is_any_spinning);
    }
  }

  [[noreturn]] void report_deadlock(bool is_any_spinning) const {
    std::string message = is_any_spinning
                              ? "deadlock: a warp keeps polling memory that nothing writes"
                              : "deadlock: every warp is waiting";
    if (is_any_spinning && started_cluster_count_ < cluster_count_) {
      const uint64_t blocks_per_cluster = get_volume(grid_.launch.cluster);
      message += " (only " + std::to_string(slots_.size() * blocks_per_cluster) + " of the " +
                 std::to_string(cluster_count_ * blocks_per_cluster) + " blocks can be resident)";
    }
    int reported_count = 0;
    for (const ClusterSlot& slot : slots_) {
      if (slot.is_occupied() && reported_count++ < kMaxReportedClusters) {
        message += format_blocked_warps(*slot.cluster);
      }
    }
    throw Fault{CUDA_ERROR_LAUNCH_TIMEOUT, message};
  }

  Grid& grid_;
  const uint64_t cluster_count_;
  std::vector<ClusterSlot> slots_;
  std::vector<Warp*> running_warps_;
  uint64_t started_cluster_count_ = 0;
  uint32_t seed_ = 0;
  uint32_t idle_rounds_ = 0, rounds_without_strong_write_ = 0;
};

}  // namespace

// PTX has no register allocation, so a kernel is assumed to use all that its launch bounds allow.
uint32_t get_max_resident_blocks(const Kernel& kernel, uint64_t thread_count,
                                 uint64_t dynamic_shared_bytes) {
  ENFORCE(thread_count > 0, CUDA_ERROR_INVALID_VALUE, "invalid block size: thread_count=0");
  if (thread_count > kernel.max_threads || dynamic_shared_bytes > kernel.max_dynamic_shared_bytes)
    return 0;
  thread_count = (thread_count + kWarpSize - 1) / kWarpSize * kWarpSize;
  const uint64_t shared_bytes =
      get_gpu_spec().reserved_shared_bytes() + kernel.static_shared_bytes + dynamic_shared_bytes;
  const uint64_t register_count = thread_count * std::max(kernel.register_limit, 1u);
  return std::min<uint64_t>(
      {get_gpu_spec().blocks_per_multiprocessor,
       get_gpu_spec().threads_per_multiprocessor / thread_count,
       get_gpu_spec().shared_bytes_per_multiprocessor() / std::max<uint64_t>(shared_bytes, 1),
       kRegistersPerMultiprocessor / register_count});
}

uint32_t get_max_resident_clusters(const Launch& launch) {
  return get_max_resident_blocks(*launch.kernel, get_volume(launch.block),
                                 launch.dynamic_shared_bytes) *
         get_gpu_spec().usable_multiprocessor_count / get_volume(launch.cluster);
}

uint64_t run_grid(const Launch& launch) {
  if (!launch.is_pdl) get_global_memory().mark_launches_complete();
  Grid grid{launch, get_global_memory().begin_launch(),
            GlobalShadowMemory(launch.kernel->has_global_sync)};
  try {
    Scheduler(grid).run();
  } catch (Fault& fault) {
    fault.message = "kernel " + launch.kernel->name + ": " + fault.message;
    throw;
  }
  return grid.prefetched_bytes;
}

}  // namespace emulator
