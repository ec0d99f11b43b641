#include "cuda/launcher/kernel_graph.h"

#include "cuda/launcher/driver.h"

namespace onnxopt::cuda {
namespace {

// The driver copies the arguments during the call that `use` makes.
template <class Use>
abi::Result with_node_params(const RecordedLaunch& launch, Use use) {
  void* arguments = const_cast<std::byte*>(launch.arguments.data());
  const abi::KernelNodeParams params{launch.kernel.function,
                                     {launch.kernel.get_grid_size(), 1, 1},
                                     {unsigned(launch.kernel.threads), 1, 1},
                                     unsigned(launch.kernel.shared_bytes),
                                     &arguments,
                                     nullptr,
                                     nullptr,
                                     nullptr};
  return use(&params);
}

}  // namespace

KernelGraph::KernelGraph(const std::vector<RecordedLaunch>& launches)
    : graph_(nullptr, get_driver().cuGraphDestroy),
      executable_(nullptr, get_driver().cuGraphExecDestroy) {
  abi::Handle handle;
  check_result(get_driver().cuGraphCreate(&handle, 0), "create a graph", kReplayHint);
  graph_.reset(handle);
  for (const RecordedLaunch& launch : launches) add_kernel(launch);
  check_result(get_driver().cuGraphInstantiateWithFlags(&handle, graph_.get(), 0),
               "instantiate a graph", kReplayHint);
  executable_.reset(handle);
}

void KernelGraph::add_kernel(const RecordedLaunch& launch) {
  const abi::Functions& driver = get_driver();
  abi::Handle node;
  const auto add = [&](const abi::KernelNodeParams* params) {
    return driver.cuGraphAddKernelNode_v2(&node, graph_.get(), nullptr, 0, params);
  };
  check_result(with_node_params(launch, add), "add a kernel to a graph", kReplayHint);
  abi::LaunchAttribute attributes[3];
  for (const auto& [id, value] :
       std::span(attributes, launch.kernel.write_attributes(attributes, true))) {
    check_result(driver.cuGraphKernelNodeSetAttribute(node, id, value),
                 "set a graph node's attribute", kReplayHint);
  }
  if (!nodes_.empty()) {
    abi::EdgeData edge{};
    if (launch.kernel.uses_pdl && !kernels_.back().is_cooperative) {
      edge.from_port = abi::kPortProgrammatic;
      edge.type = abi::kDependencyProgrammatic;
    }
    check_result(driver.cuGraphAddDependencies_v2(graph_.get(), &nodes_.back(), &node, &edge, 1),
                 "add an edge to a graph", kReplayHint);
  }
  nodes_.push_back(node);
  kernels_.push_back(launch.kernel);
}

bool KernelGraph::try_update(size_t first, const std::vector<RecordedLaunch>& launches) {
  for (size_t index = first; const RecordedLaunch& launch : launches) {
    kernels_[index].blocks = launch.kernel.blocks;  // an update may change the grid
    if (launch.kernel != kernels_[index]) return false;
    const auto update = [&, node = nodes_[index++]](const abi::KernelNodeParams* params) {
      return get_driver().cuGraphExecKernelNodeSetParams_v2(executable_.get(), node, params);
    };
    check_result(with_node_params(launch, update), "update a graph's kernel", kReplayHint);
  }
  return true;
}

void KernelGraph::launch(abi::Handle stream) const {
  check_result(get_driver().cuGraphLaunch(executable_.get(), stream), "launch a graph",
               kReplayHint);
}

}  // namespace onnxopt::cuda
