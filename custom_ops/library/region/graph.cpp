#include "library/region/graph.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "schema_attributes.h"

namespace onnxopt {
namespace {

// Presents a line of the body to its op as onnxruntime presents a node.
class InnerNodeInfo : public NodeInfo {
 public:
  InnerNodeInfo(const NodeInfo& region, const NodeDescription& description,
                std::vector<int> input_types)
      : NodeInfo(region),
        region_(region),
        description_(description),
        input_types_(std::move(input_types)) {}

  std::string get_name() const override { return description_.name; }
  size_t get_input_count() const override { return input_types_.size(); }
  int get_input_type(size_t index) const override {
    return index < get_input_count() ? input_types_[index] : abi::kAnyElementType;
  }
  const abi::Value* find_constant(size_t index) const override {
    const bool is_region_input =
        index < get_input_count() && description_.inputs[index] < region_.get_input_count();
    return is_region_input ? region_.find_constant(description_.inputs[index]) : nullptr;
  }
  std::vector<float> get_optional_floats(const char* attribute) const override {
    return find<std::vector<float>>(attribute).value_or(std::vector<float>{});
  }

 private:
  std::optional<int64_t> find_int(const char* name) const override { return find<int64_t>(name); }
  std::optional<float> find_float(const char* name) const override { return find<float>(name); }
  std::optional<std::string> find_string(const char* name) const override {
    return find<std::string>(name);
  }

  template <class Value>
  std::optional<Value> find(const char* attribute) const {
    const auto entry = description_.attributes.find(attribute);
    if (entry == description_.attributes.end()) return std::nullopt;
    const Value* value = std::get_if<Value>(&entry->second);
    return value ? std::optional(*value) : std::nullopt;
  }

  const NodeInfo& region_;
  const NodeDescription& description_;
  const std::vector<int> input_types_;
};

const OpDefinition& find_definition(std::span<const OpDefinition> ops, const std::string& op_type) {
  const auto match = std::ranges::find(ops, op_type, &OpDefinition::op_type);
  require(match != ops.end(), "the op is unknown; if a newer onnxopt wrote this model, upgrade");
  return *match;
}

}  // namespace

RegionGraph::RegionGraph(const NodeInfo& region, std::span<const OpDefinition> ops) {
  const std::vector<NodeDescription> body = parse_body(region.get_string("body"));
  Values values = read_inputs(region, body);
  std::vector<size_t> views;
  for (const NodeDescription& description : body) {
    name_errors(description.op_type, description.name, [&] {
      const OpDefinition& definition = find_definition(ops, description.op_type);
      if (definition.is_view) views.push_back(nodes_.size());
      add_node(region, description, definition, values);
      connect_packing(nodes_.size() - 1);
    });
  }
  read_outputs(region, values);
  for (const size_t view : views) {
    const NodeInput& source = nodes_[view].inputs.back();
    require(source.constant || !variables_[source.variable].unpacked_source, "view '",
            nodes_[view].name, "' reads a packed tensor");
    if (!source.constant) share_memory(source.variable, nodes_[view].first_output);
  }
  compute_last_uses();
  find_cache_axes();

  std::span<const std::byte> next_weights;
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    node->next_weights = next_weights;
    if (const auto weights = node->op->get_device_weights(); !weights.empty()) {
      next_weights = weights;
    }
  }
}

// Inputs that no node reads, such as the omitted ones, are never touched.
RegionGraph::Values RegionGraph::read_inputs(const NodeInfo& region,
                                             const std::vector<NodeDescription>& body) {
  std::set<size_t> used_numbers;
  for (const NodeDescription& node : body) {
    used_numbers.insert(node.inputs.begin(), node.inputs.end());
  }
  Values values(region.get_input_count());
  for (const size_t index : used_numbers) {
    if (index >= values.size()) break;
    const int onnx_type = region.get_input_type(index);
    if (const abi::Value* constant = region.find_constant(index)) {
      values[index].constant = &constants_.emplace_back(read_tensor(constant));
      continue;
    }
    values[index].variable = variables_.size();
    variables_.push_back({.onnx_type = onnx_type, .owner = variables_.size(), .is_external = true});
    input_indices_.push_back(index);
  }
  return values;
}

void RegionGraph::add_node(const NodeInfo& region, const NodeDescription& description,
                           const OpDefinition& definition, Values& values) {
  require(description.output_count <= definition.max_output_count, "it has ",
          description.output_count, " outputs, over ", definition.max_output_count);
  std::vector<NodeInput> inputs;
  std::vector<int> input_types;
  for (const size_t number : description.inputs) {
    const size_t index = inputs.size();
    require(number < values.size(), "input ", index, " is value ", number, ", but only ",
            values.size(), " values precede the node");
    const bool is_on_host =
        number < std::min<size_t>(kRegionHostInputCount, region.get_input_count());
    require(is_on_host == definition.is_host_input(index), "input ", index, " is value ", number,
            ", but must be in ", is_on_host ? "device" : "host", " memory");
    const NodeInput& input = inputs.emplace_back(values[number]);
    if (input.constant) {
      input_types.push_back(input.constant->onnx_type);
      continue;
    }
    Variable& variable = variables_[input.variable];
    input_types.push_back(variable.onnx_type);
    variable.sets_shapes |= is_on_host;
    ++variable.consumer_count;
  }
  const InnerNodeInfo info(region, description, std::move(input_types));
  auto op = definition.make_op(info);
  const bool is_packed = definition.is_internal || info.has_attribute("packed");

  const size_t first_output = variables_.size();
  for (size_t index = first_output; index < first_output + description.output_count; ++index) {
    values.push_back({nullptr, index});
    variables_.push_back({.onnx_type = get_onnx_type(op->get_output_type()), .owner = index});
  }
  nodes_.push_back({definition.op_type,
                    description.name,
                    std::move(op),
                    std::move(inputs),
                    first_output,
                    description.output_count,
                    is_packed,
                    {}});
}

void RegionGraph::connect_packing(size_t node_index) {
  const RegionNode& node = nodes_[node_index];
  if (!node.is_packed) return;
  const bool is_row_map = node.op_type == std::string_view(RowMapAttributes::kOpType);
  require(is_row_map != row_map_node_.has_value(),
          "a region needs exactly one RowMap before its packed nodes");
  if (is_row_map) row_map_node_ = node_index;
  if (!is_row_map && node.op_type != std::string_view(PackRowsAttributes::kOpType)) {
    // On CUDA, PackRows also orders the RowMap before the other nodes' reads of it.
    const auto is_packed_copy = [](const Variable& v) { return v.unpacked_source.has_value(); };
    return require(std::ranges::any_of(variables_, is_packed_copy),
                   "it is packed, but no PackRows precedes it");
  }
  if (!is_row_map) variables_[node.first_output].unpacked_source = node.inputs[0];
}

void RegionGraph::read_outputs(const NodeInfo& region, const Values& values) {
  const std::vector<size_t> numbers = parse_value_numbers(region.get_string("outputs"));
  require(numbers.size() == region.get_output_count(), "attribute outputs lists ", numbers.size(),
          " values, but the node has ", region.get_output_count(), " outputs");
  for (const size_t number : numbers) {
    const size_t index = output_variables_.size();
    require(number >= region.get_input_count() && number < values.size(), "output ", index,
            " is value ", number, ", which no node produces");
    Variable& variable = variables_[output_variables_.emplace_back(values[number].variable)];
    require(!variable.is_external, "value ", number, " is more than one output");
    require(!variable.unpacked_source, "output ", index, " is packed");
    variable.is_external = true;
    // onnxruntime allocates the declared type, and nothing infers it.
    require(region.get_output_type(index) == variable.onnx_type, "output ", index,
            " is declared with ONNX type ", region.get_output_type(index), ", but has type ",
            variable.onnx_type);
  }
}

// Two external tensors have their own memory, so a view between them copies.
void RegionGraph::share_memory(size_t source, size_t view) {
  const size_t owner = variables_[source].owner;
  if (!variables_[view].is_external) {
    variables_[view].owner = owner;
  } else if (!variables_[owner].is_external) {
    for (Variable& variable : variables_) {
      if (variable.owner == owner) variable.owner = view;
    }
  }
}

void RegionGraph::compute_last_uses() {
  for (size_t index = 0; index < nodes_.size(); ++index) {
    const RegionNode& node = nodes_[index];
    for (const NodeInput& input : node.inputs) {
      if (!input.constant) variables_[variables_[input.variable].owner].last_use = index;
    }
    for (size_t output = 0; output < node.output_count; ++output) {
      variables_[variables_[node.first_output + output].owner].last_use = index;
    }
    if (node.is_packed) variables_[variables_[row_map_node()->first_output].owner].last_use = index;
  }
  for (auto variable = variables_.rbegin(); variable != variables_.rend(); ++variable) {
    const auto& source = variable->unpacked_source;
    if (!source || source->constant) continue;
    size_t& last_use = variables_[variables_[source->variable].owner].last_use;
    last_use = std::max(last_use, variable->last_use);
  }
}

// An input's length stays out of the plan only if no other tensor of the plan depends on it.
void RegionGraph::find_cache_axes() {
  std::vector<std::set<size_t>> axes(input_indices_.size());
  for (const RegionNode& node : nodes_) {
    const auto outputs = std::span(variables_).subspan(node.first_output, node.output_count);
    const bool are_presents_external =
        std::ranges::all_of(outputs | std::views::drop(1),
                            [](const Variable& v) { return v.is_external && !v.consumer_count; });
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      const auto [constant, variable] = node.inputs[index];
      if (constant || variable >= axes.size()) continue;
      axes[variable].insert(are_presents_external ? node.op->get_cache_axis(index) : 0);
    }
  }
  for (size_t variable = 0; variable < axes.size(); ++variable) {
    if (axes[variable].size() == 1) variables_[variable].cache_axis = *axes[variable].begin();
  }
  for (RegionNode& node : nodes_) {
    node.reads_cache_length = std::ranges::any_of(node.inputs, [&](const NodeInput& input) {
      return !input.constant && variables_[input.variable].cache_axis;
    });
  }
}

}  // namespace onnxopt
