#include "cuda/launcher/workspace_pool.h"

#include <algorithm>
#include <map>

#include "cuda/launcher/capture.h"

namespace onnxopt::cuda {
namespace {

constexpr int64_t kMinWorkspaceBytes = 2 << 20;  // the granularity of device allocations

}  // namespace

std::shared_ptr<WorkspacePool> WorkspacePool::get(const NodeInfo& node) {
  static std::mutex mutex;
  static std::map<const void*, std::weak_ptr<WorkspacePool>> pools;
  Arena arena = node.get_arena();
  const std::lock_guard lock(mutex);
  std::erase_if(pools, [](const auto& entry) { return entry.second.expired(); });
  auto& entry = pools[arena.get_memory_info()];
  std::shared_ptr<WorkspacePool> pool = entry.lock();
  if (!pool) entry = pool = std::make_shared<WorkspacePool>(std::move(arena));
  return pool;
}

// The driver may already be unloaded at process exit, so failures are ignored.
WorkspacePool::~WorkspacePool() {
  const RelaxedCaptureScope relaxed;
  for (const Workspace& workspace : workspaces_) {
    get_driver().cuEventSynchronize(workspace.last_use);
    get_driver().cuEventDestroy_v2(workspace.last_use);
  }
  workspaces_.clear();
}

// One that another stream's kernels still use would serialize the two streams, so it is passed
// over.
size_t WorkspacePool::select_workspace(abi::Handle stream) {
  for (size_t index = 0; const Workspace& workspace : workspaces_) {
    if (!workspace.is_leased && workspace.stream == stream) return index;
    ++index;
  }
  const RelaxedCaptureScope relaxed;
  for (size_t index = 0; const Workspace& workspace : workspaces_) {
    if (!workspace.is_leased) {
      const abi::Result result = get_driver().cuEventQuery(workspace.last_use);
      if (result != abi::kNotReady) return check_result(result, "query an event"), index;
    }
    ++index;
  }
  if (workspaces_.size() == kMaxGraphWorkspaceCount) return kMaxGraphWorkspaceCount;
  abi::Handle event;
  check_result(get_driver().cuEventCreate(&event, abi::kEventDisableTiming), "create an event");
  workspaces_.emplace_back().last_use = event;
  return workspaces_.size() - 1;
}

WorkspacePool::Lease::Lease(WorkspacePool& pool, abi::Handle stream)
    : pool_(pool), stream_(stream) {
  const std::lock_guard lock(pool.mutex_);
  index_ = pool.select_workspace(stream);
  workspace_ = index_ < pool.workspaces_.size() ? &pool.workspaces_[index_] : nullptr;
  if (!workspace_) return;
  // An equal handle may be another stream: a per-thread default one, or a reused address.
  check_result(get_driver().cuStreamWaitEvent(stream, workspace_->last_use, 0),
               "wait for a workspace");
  workspace_->is_leased = true;
  workspace_->stream = stream;
}

// Recording fails only if the context is lost, which the stream's next call reports.
WorkspacePool::Lease::~Lease() {
  if (!workspace_) return;
  get_driver().cuEventRecord(workspace_->last_use, stream_);
  const std::lock_guard lock(pool_.mutex_);
  workspace_->is_leased = false;
}

std::byte* WorkspacePool::Lease::reserve(int64_t bytes) {
  if (bytes > kMaxGraphWorkspaceBytes) return nullptr;
  if (bytes > workspace_->bytes || !workspace_->buffer) {
    const RelaxedCaptureScope relaxed;
    check_result(get_driver().cuEventSynchronize(workspace_->last_use), "wait for a workspace");
    // Growth makes every graph on this workspace stale, so it must be rare.
    bytes = std::clamp(bytes + bytes / 2, kMinWorkspaceBytes, kMaxGraphWorkspaceBytes);
    workspace_->buffer.reset();
    try {
      // Taking an arena chunk could make onnxruntime allocate during its own capture.
      workspace_->buffer = pool_.arena_.allocate_from_device(bytes);
      workspace_->bytes = bytes;
    } catch (const std::exception&) {
      return nullptr;  // the arena may still have room for a direct launch
    }
  }
  return static_cast<std::byte*>(workspace_->buffer.get());
}

}  // namespace onnxopt::cuda
