// Graph construction, instantiation, update and launch.
#include "api/graphs.h"

#include <algorithm>

#include "api/entry_point.h"
#include "api/handle_table.h"
#include "api/streams.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

struct NodeLocation {
  CUgraph graph;
  size_t index;
};

struct ExecutableGraph {
  CUgraph source_graph;
  std::vector<GraphNode> nodes;
  std::vector<size_t> execution_order;
  StreamClock last_launch_clock;
};

// Never destroyed: other libraries destroy graphs while the process exits.
auto& graph_table = *new HandleTable<CUgraph, Graph>("graph", CUDA_ERROR_INVALID_VALUE);
auto& node_table =
    *new HandleTable<CUgraphNode, NodeLocation>("graph node", CUDA_ERROR_INVALID_VALUE);
auto& executable_table =
    *new HandleTable<CUgraphExec, ExecutableGraph>("executable graph", CUDA_ERROR_INVALID_VALUE);

size_t get_node_index(CUgraph graph, CUgraphNode node) {
  const NodeLocation& location = node_table.get(node);
  ENFORCE(location.graph == graph, CUDA_ERROR_INVALID_VALUE, "node=%p does not belong to graph=%p",
          static_cast<void*>(node), static_cast<void*>(graph));
  return location.index;
}

void check_parameter_passing(const Launch& launch, bool uses_extra) {
  ENFORCE(!launch.is_cooperative || !uses_extra, CUDA_ERROR_INVALID_VALUE,
          "a cooperative kernel node must use kernelParams, not extra");
}

KernelLaunch prepare_node_launch(const CUDA_KERNEL_NODE_PARAMS* params,
                                 std::vector<CUlaunchAttribute> attributes) {
  ENFORCE(params, CUDA_ERROR_INVALID_VALUE, "nodeParams is null");
  ENFORCE(params->func || !params->kern, CUDA_ERROR_NOT_SUPPORTED,
          "nodeParams.kern is not implemented");
  KernelLaunch launch =
      prepare_launch({params->gridDimX, params->gridDimY, params->gridDimZ, params->blockDimX,
                      params->blockDimY, params->blockDimZ, params->sharedMemBytes, nullptr,
                      attributes.data(), static_cast<unsigned>(attributes.size())},
                     params->func, params->kernelParams, params->extra);
  check_parameter_passing(launch, params->extra);
  return launch;
}

CUgraphDependencyType parse_edge_data(const CUgraphEdgeData& edge) {
  ENFORCE(std::ranges::count(edge.reserved, 0) == sizeof edge.reserved, CUDA_ERROR_INVALID_VALUE,
          "the reserved bytes of edgeData must be zero");
  const bool is_programmatic = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  const bool is_known_type = is_programmatic || edge.type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
  const bool is_valid_port =
      edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER ||
      edge.from_port == (is_programmatic ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                                         : CU_GRAPH_KERNEL_NODE_PORT_DEFAULT);
  ENFORCE(is_known_type && is_valid_port && edge.to_port == 0, CUDA_ERROR_INVALID_VALUE,
          "invalid edgeData: type=%d, from_port=%d, to_port=%d", edge.type, edge.from_port,
          edge.to_port);
  if (edge.from_port == CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    fail_not_implemented("from_port", edge.from_port);
  if (is_programmatic) require_hopper("programmatic dependent launch");
  return static_cast<CUgraphDependencyType>(edge.type);
}

// Fails unless the order is unique, because serializing concurrent nodes would hide a missing edge.
std::vector<size_t> sort_topologically(const std::vector<GraphNode>& nodes) {
  std::vector<size_t> order, pending_counts;
  std::vector<std::vector<size_t>> dependents(nodes.size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const auto& [source, type] : nodes[index].dependencies)
      dependents[source].push_back(index);
    pending_counts.push_back(nodes[index].dependencies.size());
    if (!pending_counts.back()) order.push_back(index);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    for (size_t dependent : dependents[order[i]]) {
      if (--pending_counts[dependent] == 0) order.push_back(dependent);
    }
  }
  ENFORCE(order.size() == nodes.size(), CUDA_ERROR_INVALID_VALUE,
          "the graph has a cycle, which blocks %zu of its %zu nodes", nodes.size() - order.size(),
          nodes.size());
  for (size_t i = 1; i < order.size(); ++i) {
    ENFORCE(nodes[order[i]].dependencies.contains(order[i - 1]), CUDA_ERROR_NOT_SUPPORTED,
            "no path connects nodes %zu and %zu, and concurrent nodes are not implemented",
            order[i - 1], order[i]);
  }
  return order;
}

void run_nodes(const ExecutableGraph& executable, const std::vector<LaunchIdRange>& concurrent) {
  GlobalMemory& memory = get_global_memory();
  memory.mark_launches_complete();
  std::vector<uint32_t> launch_ids(executable.nodes.size());
  for (size_t index : executable.execution_order) {
    const GraphNode& node = executable.nodes[index];
    if (const auto* kernel_launch = std::get_if<KernelLaunch>(&node.op)) {
      Launch launch = *kernel_launch;
      launch.concurrent_launches = concurrent;
      for (const auto& [source, type] : node.dependencies) {
        if (type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC) {
          launch.is_pdl = true;
        } else {
          memory.mark_launches_complete_through(launch_ids[source]);
        }
      }
      log_and_run(launch, true);
    } else {
      std::get<std::function<void()>>(node.op)();
    }
    launch_ids[index] = memory.last_launch_id();
  }
}

}  // namespace

void Graph::append_captured_op(StreamOp op) {
  GraphNode node{std::move(op)};
  if (!nodes.empty()) {
    const auto* launch = std::get_if<KernelLaunch>(&node.op);
    node.dependencies[nodes.size() - 1] = launch && launch->is_pdl
                                              ? CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
                                              : CU_GRAPH_DEPENDENCY_TYPE_DEFAULT;
  }
  nodes.push_back(std::move(node));
}

CUgraph register_graph(Graph graph) { return graph_table.insert(std::move(graph)); }

}  // namespace emulator

using namespace emulator;

extern "C" size_t onnxoptEmulatorCountGraphs() {
  return graph_table.size() + executable_table.size();
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  return run_api_call([&] {
    ENFORCE(graph, CUDA_ERROR_INVALID_VALUE, "phGraph is null");
    ENFORCE(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags=%u must be 0", flags);
    *graph = register_graph({});
  });
}

CUresult cuGraphAddKernelNode(CUgraphNode* result, CUgraph graph, const CUgraphNode* dependencies,
                              size_t dependency_count, const CUDA_KERNEL_NODE_PARAMS* params) {
  return run_context_api_call([&] {
    std::vector<GraphNode>& nodes = graph_table.get(graph).nodes;
    ENFORCE(result && (dependencies || !dependency_count), CUDA_ERROR_INVALID_VALUE,
            "phGraphNode or dependencies is null");
    GraphNode node{.op = prepare_node_launch(params, {}), .uses_extra = params->extra != nullptr};
    for (size_t i = 0; i < dependency_count; ++i) {
      const size_t source = get_node_index(graph, dependencies[i]);
      ENFORCE(node.dependencies.emplace(source, CU_GRAPH_DEPENDENCY_TYPE_DEFAULT).second,
              CUDA_ERROR_INVALID_VALUE, "duplicate dependency on node %zu", source);
    }
    *result = node.handle = node_table.insert({graph, nodes.size()});
    nodes.push_back(std::move(node));
  });
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue* value) {
  return run_api_call([&] {
    const auto [graph, index] = node_table.get(handle);
    GraphNode& node = graph_table.get(graph).nodes[index];
    ENFORCE(value, CUDA_ERROR_INVALID_VALUE, "value is null");
    ENFORCE(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_INVALID_VALUE,
            "attribute %d is valid only for launches; use a programmatic edge", id);
    const CUlaunchAttribute attribute{.id = id, .value = *value};
    KernelLaunch launch = std::get<KernelLaunch>(node.op);
    set_launch_attribute(launch, attribute);
    check_parameter_passing(launch, node.uses_extra);
    node.op = std::move(launch);
    node.attributes.push_back(attribute);
  });
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edge_data, size_t edge_count) {
  return run_api_call([&] {
    std::vector<GraphNode>& nodes = graph_table.get(graph).nodes;
    ENFORCE(!edge_count || (from && to), CUDA_ERROR_INVALID_VALUE, "from or to is null");
    // A failed call adds no edge.
    std::map<std::pair<size_t, size_t>, CUgraphDependencyType> edges;
    for (size_t i = 0; i < edge_count; ++i) {
      const size_t source = get_node_index(graph, from[i]), target = get_node_index(graph, to[i]);
      const auto type = parse_edge_data(edge_data ? edge_data[i] : CUgraphEdgeData{});
      ENFORCE(source != target, CUDA_ERROR_INVALID_VALUE, "node %zu depends on itself", source);
      ENFORCE(!nodes[target].dependencies.contains(source) &&
                  edges.emplace(std::pair{source, target}, type).second,
              CUDA_ERROR_INVALID_VALUE, "duplicate edge from node %zu to node %zu", source, target);
    }
    for (const auto& [edge, type] : edges) nodes[edge.second].dependencies[edge.first] = type;
  });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
  return run_context_api_call([&] {
    const std::vector<GraphNode>& nodes = graph_table.get(graph).nodes;
    ENFORCE(executable, CUDA_ERROR_INVALID_VALUE, "phGraphExec is null");
    if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) fail_not_implemented("flags", flags);
    constexpr uint64_t kIgnoredFlags = CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH |
                                       CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    ENFORCE(!(flags & ~kIgnoredFlags), CUDA_ERROR_INVALID_VALUE, "invalid flags=%#llx", flags);
    for (const GraphNode& node : nodes) {
      if (const auto* launch = std::get_if<KernelLaunch>(&node.op)) {
        launch->check_module_loaded();
        check_limits(*launch);
      }
    }
    *executable = executable_table.insert({graph, nodes, sort_topologically(nodes)});
  });
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node_handle,
                                        const CUDA_KERNEL_NODE_PARAMS* params) {
  return run_context_api_call([&] {
    ExecutableGraph& executable = executable_table.get(handle);
    const size_t index = get_node_index(executable.source_graph, node_handle);
    ENFORCE(index < executable.nodes.size(), CUDA_ERROR_INVALID_VALUE,
            "node %zu was added after instantiation", index);
    GraphNode& node = executable.nodes[index];
    KernelLaunch launch = prepare_node_launch(params, node.attributes);
    const int original_device = std::get<KernelLaunch>(node.op).device;
    ENFORCE(launch.device == original_device, CUDA_ERROR_INVALID_VALUE,
            "the kernel's device cannot change from %d to %d", original_device, launch.device);
    node.op = std::move(launch);
  });
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  return run_api_call([&] {
    ExecutableGraph& executable = executable_table.get(handle);
    check_not_capturing(stream);
    for (const GraphNode& node : executable.nodes) {
      if (const auto* launch = std::get_if<KernelLaunch>(&node.op)) launch->check_module_loaded();
    }
    enqueue(stream, [&] {
      run_graph_launch(get_stream_clock(stream), executable.last_launch_clock,
                       [&](const auto& concurrent) { run_nodes(executable, concurrent); });
    });
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return run_api_call([&] {
    for (const GraphNode& node : graph_table.get(graph).nodes) {
      if (node.handle) node_table.erase(node.handle);
    }
    graph_table.erase(graph);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return run_api_call([&] { executable_table.erase(executable); });
}
