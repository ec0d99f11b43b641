// The graph representation of both stream capture and explicit construction.
#pragma once

#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "api/launch.h"

namespace emulator {

using StreamOp = std::variant<KernelLaunch, std::function<void()>>;

struct GraphNode {
  StreamOp op;
  std::map<size_t, CUgraphDependencyType> dependencies;  // by node index
  std::vector<CUlaunchAttribute> attributes;             // a parameter update keeps them
  bool uses_extra = false;
  CUgraphNode handle = nullptr;  // null for a captured node
};

struct Graph {
  std::vector<GraphNode> nodes;

  void append_captured_op(StreamOp op);
};

CUgraph register_graph(Graph graph);

}  // namespace emulator
