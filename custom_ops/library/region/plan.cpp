#include "library/region/plan.h"

#include <algorithm>
#include <limits>

#include "library/region/aliasing.h"
#include "schema_attributes.h"

namespace onnxopt {
namespace {

constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 48;

// Records the shapes of a node's outputs.
class PlanningContext : public InnerRunContext {
 public:
  PlanningContext(const RunContext& region, const RegionGraph& graph, const RegionNode& node,
                  const ExecutionPlan& plan, Shapes& shapes, const Addresses& addresses)
      : InnerRunContext(region, graph, node, plan, shapes, addresses), shapes_(shapes) {}

  void* allocate_output(size_t index, const Shape& shape) const override {
    void* address = InnerRunContext::allocate_output(index, shape);
    shapes_[node_.first_output + index] = shape;
    ++allocated_count;
    return address;
  }

  mutable size_t allocated_count = 0;

 private:
  Shapes& shapes_;
};

// Sets the inputs' shapes, and returns their addresses, followed by placeholders.
Addresses bind_inputs(const std::vector<Tensor>& inputs, Shapes& shapes) {
  static std::byte placeholder;
  Addresses addresses(shapes.size(), &placeholder);
  for (size_t index = 0; index < inputs.size(); ++index) {
    shapes[index] = inputs[index].shape;
    addresses[index] = const_cast<void*>(inputs[index].data);
  }
  return addresses;
}

// Puts each tensor in the smallest gap between the live ones, or else after them.
class OffsetAllocator {
 public:
  int64_t allocate(int64_t bytes, size_t last_use) {
    int64_t offset = blocks_.empty() ? 0 : blocks_.back().end;
    int64_t smallest_gap = std::numeric_limits<int64_t>::max(), previous_end = 0;
    auto position = blocks_.end();
    for (auto block = blocks_.begin(); block != blocks_.end(); previous_end = block++->end) {
      const int64_t gap = block->begin - previous_end;
      if (bytes <= gap && gap < smallest_gap) {
        smallest_gap = gap;
        offset = previous_end;
        position = block;
      }
    }
    require(bytes <= kMaxWorkspaceBytes - offset, "a tensor of ", bytes, " bytes is too large");
    const int64_t end = offset + align_to_workspace(bytes);
    blocks_.insert(position, {offset, end, last_use});
    peak_bytes_ = std::max(peak_bytes_, end);
    return offset;
  }

  void release_after(size_t node) {
    std::erase_if(blocks_, [&](const Block& block) { return block.last_use <= node; });
  }

  int64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Block {
    int64_t begin, end;
    size_t last_use;
  };

  std::vector<Block> blocks_;  // sorted by offset
  int64_t peak_bytes_ = 0;
};

const Shape& get_mask_shape(const RegionGraph& graph, const Shapes& shapes) {
  const NodeInput& mask = graph.row_map_node()->inputs[0];
  return mask.constant ? mask.constant->shape : shapes[mask.variable];
}

// Packing needs a row for each element of the mask in every packed tensor, so nothing may
// broadcast.
bool can_pack(const RegionGraph& graph, const Shapes& shapes, int64_t min_rows) {
  if (!graph.row_map_node()) return false;
  const Shape& mask = get_mask_shape(graph, shapes);
  const int64_t row_count = count_elements(mask);
  if (mask.size() != 2 || mask[1] < 2 || row_count < min_rows || row_count > kMaxFeatures)
    return false;
  return std::ranges::all_of(graph.nodes(), [&](const RegionNode& node) {
    if (!node.is_packed || &node == graph.row_map_node()) return true;
    const Shape& shape = shapes[node.first_output];
    const bool is_pooled =
        shape.size() == 2 && !graph.variables()[node.first_output].unpacked_source;
    const bool has_tokens = shape.size() == 3 && shape[1] == mask[1] && shape[2] > 0;
    return (is_pooled || has_tokens) && shape[0] == mask[0];
  });
}

// A depthwise convolution, with the node that expands its input and the one that projects its
// output, where they follow each other and nothing else reads the tensors between them.
std::vector<int> find_band_chains(const RegionGraph& graph, const PreparedCalls& calls) {
  const std::vector<RegionNode>& nodes = graph.nodes();
  const auto has_kind = [&](size_t index, auto... kinds) {
    const auto traits = index < calls.size() && !nodes[index].is_packed
                            ? calls[index]->describe_bands()
                            : std::nullopt;
    return traits && ((traits->kind == kinds) || ...);
  };
  const auto feeds_only_next = [&](size_t index) {
    const Variable& output = graph.variables()[nodes[index].first_output];
    const NodeInput& input = nodes[index + 1].inputs[LinearAttributes::kDataInput];
    static_assert(LinearAttributes::kDataInput == ConvAttributes::kDataInput,
                  "the nodes of a chain must read their data from the same input");
    return !output.is_external && output.consumer_count == 1 && !input.constant &&
           input.variable == nodes[index].first_output;
  };
  std::vector<int> lengths(calls.size(), 1);
  for (size_t index = 0, first_free = 0; index < calls.size(); ++index) {
    if (!has_kind(index, BandTraits::kDepthwise)) continue;
    const size_t first = index - (index > first_free && feeds_only_next(index - 1) &&
                                  has_kind(index - 1, BandTraits::kPerPixel, BandTraits::kDense));
    index += has_kind(index + 1, BandTraits::kPerPixel) && feeds_only_next(index);
    first_free = index + 1;
    lengths[first] = first_free - first;
  }
  return lengths;
}

// A root is allocated when its first part is written, and released after the last use of any.
void assign_offsets(const RegionGraph& graph, const std::vector<Alias>& aliases,
                    ExecutionPlan& plan) {
  const std::vector<Variable>& variables = graph.variables();
  std::vector<size_t> last_uses(variables.size());
  for (size_t i = 0; i < variables.size(); ++i) {
    last_uses[aliases[i].root] = std::max(last_uses[aliases[i].root], variables[i].last_use);
  }
  std::vector<std::optional<int64_t>> root_offsets(variables.size());
  OffsetAllocator allocator;
  for (size_t index = 0, chain_end = 0; index < graph.nodes().size(); ++index) {
    chain_end = std::max(chain_end, index + plan.chain_lengths[index]);
    const RegionNode& node = graph.nodes()[index];
    const int element_size = get_element_size(node.op->get_output_type());
    name_errors(node.op_type, node.name, [&] {
      for (size_t i = node.first_output; i < node.first_output + node.output_count; ++i) {
        const auto [root, byte_offset, row_stride] = aliases[i];
        if (variables[root].is_external) continue;
        if (!root_offsets[root]) {
          root_offsets[root] =
              allocator.allocate(count_bytes(plan.shapes[root], element_size), last_uses[root]);
        }
        plan.offsets[i] = *root_offsets[root] + byte_offset;
        plan.row_strides[i] = row_stride;
      }
    });
    if (index + 1 == chain_end) allocator.release_after(index);
  }
  plan.workspace_bytes = allocator.peak_bytes();
}

}  // namespace

void ExecutionPlan::assign_addresses(const RegionGraph& graph, void* workspace,
                                     Addresses& addresses) const {
  const std::vector<Variable>& variables = graph.variables();
  for (size_t index = graph.input_indices().size(); index < variables.size(); ++index) {
    const size_t owner = variables[index].owner;
    if (const auto source = variables[index].unpacked_source; source && !is_packed) {
      addresses[index] = source->constant ? const_cast<void*>(source->constant->data)
                                          : addresses[source->variable];
    } else if (variables[owner].is_external) {
      addresses[index] = addresses[owner];
    } else {
      addresses[index] = static_cast<std::byte*>(workspace) + offsets[index];
    }
  }
}

ExecutionPlan make_plan(const RegionGraph& graph, const RunContext& context,
                        const std::vector<Tensor>& inputs, const PreparedCalls& calls,
                        int64_t min_packed_rows) {
  const std::vector<Variable>& variables = graph.variables();
  ExecutionPlan plan;
  plan.shapes.resize(variables.size());
  plan.offsets.resize(variables.size());
  plan.row_strides.resize(variables.size());
  const Addresses addresses = bind_inputs(inputs, plan.shapes);

  for (size_t index = 0; index < calls.size(); ++index) {
    const RegionNode& node = graph.nodes()[index];
    name_errors(node.op_type, node.name, [&] {
      const PlanningContext inner(context, graph, node, plan, plan.shapes, addresses);
      calls[index]->prepare(inner);
      require(inner.allocated_count == node.output_count, "it has ", node.output_count,
              " outputs, but its attributes give ", inner.allocated_count);
    });
  }
  plan.chain_lengths = find_band_chains(graph, calls);
  assign_offsets(graph, find_aliases(graph, plan.shapes, calls), plan);
  plan.is_packed = can_pack(graph, plan.shapes, min_packed_rows);
  return plan;
}

void resize_caches(const RegionGraph& graph, const RunContext& context, const ExecutionPlan& plan,
                   const std::vector<Tensor>& inputs, const PreparedCalls& calls, Shapes& shapes) {
  const Addresses addresses = bind_inputs(inputs, shapes);
  for (size_t index = 0; index < calls.size(); ++index) {
    const RegionNode& node = graph.nodes()[index];
    if (!node.reads_cache_length) continue;
    name_errors(node.op_type, node.name, [&] {
      calls[index]->prepare(PlanningContext(context, graph, node, plan, shapes, addresses));
    });
  }
}

bool has_moved(const RegionGraph& graph, const RegionNode& node, const Addresses& before,
               const Addresses& after) {
  if (node.is_packed) {
    const size_t row_map = graph.row_map_node()->first_output;
    if (before[row_map] != after[row_map]) return true;
  }
  for (size_t i = node.first_output; i < node.first_output + node.output_count; ++i) {
    if (before[i] != after[i]) return true;
  }
  return std::ranges::any_of(node.inputs, [&](const NodeInput& input) {
    return !input.constant && before[input.variable] != after[input.variable];
  });
}

Tensor InnerRunContext::get_input(size_t index) const {
  require(index < node_.inputs.size(), "input ", index, " is missing");
  const auto [constant, variable] = node_.inputs[index];
  if (constant) return *constant;
  return {addresses_[variable], graph_.variables()[variable].onnx_type, shapes_[variable],
          plan_.row_strides[variable]};
}

bool InnerRunContext::is_in_band_chain() const {
  const int64_t index = &node_ - graph_.nodes().data();
  for (int64_t first = std::max<int64_t>(index - kMaxBandChainLength + 1, 0); first <= index;
       ++first) {
    if (plan_.chain_lengths[first] > std::max<int64_t>(index - first, 1)) return true;
  }
  return false;
}

std::optional<RowMap> InnerRunContext::get_row_map() const {
  if (!node_.is_packed || !plan_.is_packed) return std::nullopt;
  const Shape& mask = get_mask_shape(graph_, shapes_);
  const auto* offsets =
      static_cast<const int32_t*>(addresses_[graph_.row_map_node()->first_output]);
  return RowMap{mask[0], mask[1], offsets, offsets + mask[0] + 1};
}

void* InnerRunContext::allocate_output(size_t index, const Shape&) const {
  require(index < node_.output_count, "output ", index, " is missing");
  return addresses_[node_.first_output + index];
}

}  // namespace onnxopt
