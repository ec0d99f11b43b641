// What every CUDA op needs: its plan's kernels, loaded at session creation, and their launcher.
#pragma once

#include <atomic>
#include <span>

#include "cuda/launcher/device.h"
#include "cuda/launcher/plan.h"
#include "cuda/launcher/staging.h"

namespace onnxopt::cuda {

// Reads an environment variable that is 0 or 1, and 1 by default.
bool is_feature_enabled(const std::string& name);

class Program {
 public:
  // `has_3xtf32_routes`: the op multiplies float32 on tensor cores, so it must honour use_tf32.
  Program(const std::string& signature, const NodeInfo& node, bool has_3xtf32_routes);

  const Plan& plan() const { return plan_; }
  const Device& device() const { return device_; }
  const Arena& arena() const { return arena_; }

  // Returns a device copy. Not for use during a run.
  Buffer upload(std::span<const std::byte> bytes) const;

  // The number of a kernel's blocks that fit on the whole GPU at once.
  int64_t resident_blocks(size_t kernel) const { return resident_blocks_[kernel]; }
  // The current upper bound on the blocks of a cooperative launch. May be zero.
  int64_t max_cooperative_blocks(size_t kernel) const;

 private:
  friend class KernelLauncher;

  const std::vector<Route>& select_routes(const RunContext& context) const;

  const Arena arena_;
  const Device device_;
  const Plan plan_;
  const bool uses_pdl_;
  std::shared_ptr<const Module> module_;
  LaunchParams gather_;
  std::vector<abi::Handle> functions_;  // indexed like plan_.kernels
  std::vector<int64_t> resident_blocks_;
  mutable std::atomic<int64_t> cooperative_block_limit_;  // only decreases
  // From the session's config entries, until a run's stream reports the provider's own option.
  mutable std::atomic<bool> use_tf32_;
};

// Launches the kernels of one run of one node. While it lives, the context is current and staged
// tensors stay allocated.
class KernelLauncher {
 public:
  KernelLauncher(const Program& program, const RunContext& context);

  // The routes for the session's use_tf32 option.
  const std::vector<Route>& routes() const { return routes_; }
  // Returns the index in the plan of the kernel for `size`, which must be at least 1.
  size_t select_kernel(int64_t size) const;
  Staging& staging() { return staging_; }

  // A persistent kernel gets only as many clusters as fit. Under PDL the kernel may start before
  // the previous one finishes, so it must call ptx::pdl_wait_and_trigger().
  // The launch omits the last `unused_shared_bytes` of the plan's shared memory.
  void launch(size_t kernel, int64_t clusters, KernelArguments arguments,
              int unused_shared_bytes = 0) const;
  // Starts after all earlier kernels have finished. Later kernels may therefore read the results of
  // those before their PDL wait.
  void launch_without_pdl(size_t kernel, int64_t clusters, KernelArguments arguments) const;
  // See LaunchQueue. A rejected launch lowers `max_cooperative_blocks` below `blocks`.
  [[nodiscard]] bool try_cooperative_launch(size_t kernel, int64_t blocks,
                                            KernelArguments arguments) const;

 private:
  LaunchParams make_params(size_t kernel, int64_t clusters, bool uses_pdl) const;

  const Program& program_;
  const std::vector<Route>& routes_;
  std::optional<StreamQueue> stream_queue_;  // unless a region records the launches
  LaunchQueue& queue_;
  Staging staging_;
};

}  // namespace onnxopt::cuda
