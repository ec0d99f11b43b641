// Device memory at fixed addresses for CUDA graphs, which all regions of a session share.
#pragma once

#include <deque>
#include <mutex>

#include "cuda/launcher/device.h"
#include "library/ort/api.h"

namespace onnxopt::cuda {

// A larger run is not limited by launches, so it takes its workspace from onnxruntime's arena.
inline constexpr int64_t kMaxGraphWorkspaceBytes = 256 << 20;
inline constexpr size_t kMaxGraphWorkspaceCount = 8;

// The context must be current in all functions but `get` and the destructor.
class WorkspacePool {
  struct Workspace {
    Buffer buffer;
    int64_t bytes = 0;
    abi::Handle last_use = nullptr;  // an event after the last kernel that used it
    abi::Handle stream = nullptr;    // of that kernel
    bool is_leased = false;
  };

 public:
  // Gives one run a workspace while it enqueues its kernels, which follow all earlier users.
  class Lease {
   public:
    Lease(WorkspacePool& pool, abi::Handle stream);
    Lease(const Lease&) = delete;
    ~Lease();

    explicit operator bool() const { return workspace_; }  // false if all are in use
    size_t index() const { return index_; }
    // Grows the workspace if needed, which moves it. Returns null if the memory is not available.
    std::byte* reserve(int64_t bytes);

   private:
    WorkspacePool& pool_;
    const abi::Handle stream_;
    size_t index_;
    Workspace* workspace_;
  };

  static std::shared_ptr<WorkspacePool> get(const NodeInfo& node);

  explicit WorkspacePool(Arena arena) : arena_(std::move(arena)), device_(arena_.get_device_id()) {}
  ~WorkspacePool();

  const Device& device() const { return device_; }

 private:
  size_t select_workspace(abi::Handle stream);

  const Arena arena_;
  const Device device_;
  std::mutex mutex_;
  std::deque<Workspace> workspaces_;
};

}  // namespace onnxopt::cuda
