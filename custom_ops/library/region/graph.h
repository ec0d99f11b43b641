// A region's validated nodes and the data flow between them, which hold for every shape.
#pragma once

#include <deque>

#include "library/op.h"
#include "library/region/body.h"

namespace onnxopt {

struct NodeInput {
  const Tensor* constant;  // null for a variable
  size_t variable;
};

// A tensor that differs between runs: a non-constant input of the region, or a node's output.
struct Variable {
  int onnx_type;
  // The variable whose memory it uses: itself, unless a view joins the two.
  size_t owner;
  size_t last_use = 0;  // for an owner, the last node that reads or writes its memory
  size_t consumer_count = 0;
  // For the output of a PackRows: its input, whose memory it uses in a plan that is not packed.
  std::optional<NodeInput> unpacked_source = {};
  bool is_external = false;  // an input or an output of the region
  bool sets_shapes = false;  // an input whose values, and not only its shape, select the plan
  // If not 0, the plan serves any size of this input's axis, counted from 1 for the last.
  size_t cache_axis = 0;
};

struct RegionNode {
  const char* op_type;
  std::string name;
  std::unique_ptr<FusedOp> op;
  std::vector<NodeInput> inputs;
  size_t first_output, output_count;  // variables
  bool is_packed;
  std::span<const std::byte> next_weights;
  bool reads_cache_length = false;  // one of its inputs has a cache_axis
};

class RegionGraph {
 public:
  RegionGraph(const NodeInfo& region, std::span<const OpDefinition> ops);

  const std::vector<RegionNode>& nodes() const { return nodes_; }
  const std::vector<Variable>& variables() const { return variables_; }
  // Variable i is the region's input input_indices()[i].
  const std::vector<size_t>& input_indices() const { return input_indices_; }
  const std::vector<size_t>& output_variables() const { return output_variables_; }
  const RegionNode* row_map_node() const {
    return row_map_node_ ? &nodes_[*row_map_node_] : nullptr;
  }

 private:
  using Values = std::vector<NodeInput>;  // by value number

  Values read_inputs(const NodeInfo& region, const std::vector<NodeDescription>& body);
  void add_node(const NodeInfo& region, const NodeDescription& description,
                const OpDefinition& definition, Values& values);
  void read_outputs(const NodeInfo& region, const Values& values);
  void connect_packing(size_t node_index);
  void share_memory(size_t source, size_t view);
  void compute_last_uses();
  void find_cache_axes();

  std::deque<Tensor> constants_;
  std::vector<Variable> variables_;
  std::vector<RegionNode> nodes_;
  std::vector<size_t> input_indices_, output_variables_;
  std::optional<size_t> row_map_node_;
};

}  // namespace onnxopt
