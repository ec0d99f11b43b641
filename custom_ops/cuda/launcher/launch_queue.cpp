#include "cuda/launcher/launch_queue.h"

#include <limits>
#include <utility>

#include "cuda/launcher/driver.h"
#include "cuda/launcher/plan.h"
#include "library/region/plan.h"

namespace onnxopt::cuda {

unsigned LaunchParams::get_grid_size() const {
  require(blocks <= std::numeric_limits<int32_t>::max(), "the launch plan requests blocks=", blocks,
          ", above the grid limit of 2^31 - 1; ", kCompileHint);
  return blocks;
}

unsigned LaunchParams::write_attributes(abi::LaunchAttribute (&attributes)[3],
                                        bool is_in_graph) const {
  unsigned count = 0;
  if (cluster_size > 1) {
    attributes[count++] = {abi::kLaunchClusterDimension, {unsigned(cluster_size), 1, 1}};
  }
  if (uses_pdl && !is_in_graph) attributes[count++] = {abi::kLaunchProgrammaticSerialization, {1}};
  if (is_cooperative) attributes[count++] = {abi::kLaunchCooperative, {1}};
  return count;
}

abi::Result StreamQueue::try_launch(const LaunchParams& kernel, KernelArguments arguments) const {
  abi::LaunchAttribute attributes[3];
  const abi::LaunchConfig config{{kernel.get_grid_size(), 1, 1},
                                 {unsigned(kernel.threads), 1, 1},
                                 unsigned(kernel.shared_bytes),
                                 stream_,
                                 attributes,
                                 kernel.write_attributes(attributes, false)};
  void* data = arguments.data();
  return get_driver().cuLaunchKernelEx(&config, kernel.function, &data, nullptr);
}

void StreamQueue::launch(const LaunchParams& kernel, KernelArguments arguments) {
  check_result(try_launch(kernel, arguments), "launch a kernel");
}

bool StreamQueue::try_cooperative_launch(LaunchParams kernel, KernelArguments arguments) {
  kernel.is_cooperative = true;
  const abi::Result result = try_launch(kernel, arguments);
  if (result == abi::kCooperativeLaunchTooLarge) return false;
  check_result(result, "launch a cooperative kernel");
  return true;
}

void* StreamQueue::allocate_workspace(int64_t bytes) {
  return buffers_.emplace_back(context_.allocate_workspace(arena_, bytes)).get();
}

void LaunchRecorder::launch(const LaunchParams& kernel, KernelArguments arguments) {
  launches_.push_back({kernel, {arguments.begin(), arguments.end()}});
}

bool LaunchRecorder::try_cooperative_launch(LaunchParams kernel, KernelArguments arguments) {
  kernel.is_cooperative = true;
  launch(kernel, arguments);
  return true;
}

void* LaunchRecorder::allocate_workspace(int64_t bytes) {
  return workspace_ + std::exchange(workspace_bytes_, workspace_bytes_ + align_to_workspace(bytes));
}

}  // namespace onnxopt::cuda
