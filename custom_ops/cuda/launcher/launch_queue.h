// Where a node's kernels go: to onnxruntime's stream, or into a list from which a graph is built.
#pragma once

#include "cuda/launcher/device.h"
#include "library/ort/api.h"

namespace onnxopt::cuda {

struct LaunchParams {
  abi::Handle function;
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
  bool uses_pdl = false;  // may start before the previous kernel has finished
  bool is_cooperative = false;

  bool operator==(const LaunchParams&) const = default;
  unsigned get_grid_size() const;  // throws above CUDA's limit
  // Returns the attribute count. In a graph, PDL is a property of an edge instead.
  unsigned write_attributes(abi::LaunchAttribute (&attributes)[3], bool is_in_graph) const;
};

// Every kernel takes one struct.
struct KernelArguments : std::span<std::byte> {
  template <class Arguments>
  KernelArguments(Arguments* arguments)
      : span(std::as_writable_bytes(std::span<Arguments>(arguments, 1))) {}
};

class LaunchQueue {
 public:
  virtual void launch(const LaunchParams& kernel, KernelArguments arguments) = 0;
  // Guarantees that all blocks are co-resident, so they may wait for each other. Returns false
  // without launching if this process's share of the GPU cannot hold them.
  [[nodiscard]] virtual bool try_cooperative_launch(LaunchParams kernel,
                                                    KernelArguments arguments) = 0;
  virtual void* allocate_workspace(int64_t bytes) = 0;  // for the current node's kernels

 protected:
  ~LaunchQueue() = default;
};

// Lives for one run of one node, during which the context is current and its workspace allocated.
class StreamQueue final : public LaunchQueue {
 public:
  StreamQueue(const RunContext& context, const Device& device, const Arena& arena)
      : context_(context), arena_(arena), scope_(device), stream_(context.get_cuda_stream()) {}

  void launch(const LaunchParams& kernel, KernelArguments arguments) override;
  bool try_cooperative_launch(LaunchParams kernel, KernelArguments arguments) override;
  void* allocate_workspace(int64_t bytes) override;

 private:
  abi::Result try_launch(const LaunchParams& kernel, KernelArguments arguments) const;

  const RunContext& context_;
  const Arena& arena_;
  const Device::Scope scope_;
  const abi::Handle stream_;
  std::vector<Buffer> buffers_;
};

struct RecordedLaunch {
  LaunchParams kernel;
  std::vector<std::byte> arguments;
};

// Records one node's launches. Its allocations follow each other from `workspace`, whatever the
// size of that: the caller must compare `workspace_bytes` with it before it uses the launches.
class LaunchRecorder final : public LaunchQueue {
 public:
  explicit LaunchRecorder(std::byte* workspace) : workspace_(workspace) {}

  void launch(const LaunchParams& kernel, KernelArguments arguments) override;
  // Always true. The direct launches before a recording have found how many blocks fit.
  bool try_cooperative_launch(LaunchParams kernel, KernelArguments arguments) override;
  void* allocate_workspace(int64_t bytes) override;

  const std::vector<RecordedLaunch>& launches() const { return launches_; }
  int64_t workspace_bytes() const { return workspace_bytes_; }

 private:
  std::byte* const workspace_;
  int64_t workspace_bytes_ = 0;
  std::vector<RecordedLaunch> launches_;
};

}  // namespace onnxopt::cuda
