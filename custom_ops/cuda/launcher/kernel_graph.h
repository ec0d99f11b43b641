// A chain of kernels as an executable CUDA graph.
//
// It is built node by node and not by stream capture: while any stream is being captured, another
// thread's cudaDeviceSynchronize fails, and onnxruntime calls that for IOBinding.
#pragma once

#include "cuda/launcher/launch_queue.h"

namespace onnxopt::cuda {

inline constexpr char kReplayHint[] = "set ONNXOPT_CUDA_REPLAY=0 to launch kernels directly";

// The context must be current in all functions but the destructor.
class KernelGraph {
 public:
  explicit KernelGraph(const std::vector<RecordedLaunch>& launches);

  // Replaces the arguments from kernel `first` on. Launches that are already enqueued keep theirs.
  // Returns false if the kernels or their launch parameters differ from the graph's.
  [[nodiscard]] bool try_update(size_t first, const std::vector<RecordedLaunch>& launches);
  void launch(abi::Handle stream) const;

 private:
  using OwnedHandle = std::unique_ptr<void, abi::Result (*)(abi::Handle)>;

  void add_kernel(const RecordedLaunch& launch);

  OwnedHandle graph_, executable_;  // an update names a node of the graph, so that must stay
  std::vector<abi::Handle> nodes_;
  std::vector<LaunchParams> kernels_;
};

}  // namespace onnxopt::cuda
