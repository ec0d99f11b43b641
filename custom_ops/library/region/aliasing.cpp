#include "library/region/aliasing.h"

#include "library/ops/row_copy.h"

namespace onnxopt {
namespace {

// CUDA kernels and tensor maps require this of addresses and row pitches.
constexpr int64_t kAliasAlignment = 16;
constexpr int64_t kMaxAliasPitch = 1 << 30;  // they index within a row with 32 bits

class AliasFinder {
 public:
  AliasFinder(const RegionGraph& graph, const Shapes& shapes, const PreparedCalls& calls)
      : variables_(graph.variables()),
        shapes_(shapes),
        is_pinned_(variables_.size()),
        needs_dense_rows_(variables_.size()),
        parents_(variables_.size()) {
    for (size_t index = 0; index < calls.size(); ++index) {
      add_constraints(graph.nodes()[index], *calls[index]);
    }
    for (const RegionNode& node : graph.nodes()) add_parts(node);
  }

  Alias resolve(size_t variable) const {
    Alias alias{variables_[variable].owner, 0, 0};
    for (bool is_strided = true; const auto& parent = parents_[alias.root];) {
      is_strided &= parent->is_strided;
      if (is_strided) alias.row_stride = shapes_[parent->variable].back();
      alias.byte_offset += parent->byte_offset;
      alias.root = variables_[parent->variable].owner;
    }
    return alias;
  }

 private:
  struct Parent {
    size_t variable;
    int64_t byte_offset;
    bool is_strided;  // the part is a range of each row, and not one contiguous range
  };

  void add_constraints(const RegionNode& node, const PreparedCall& call) {
    // The rows of a Concat or Slice along an earlier axis span several rows of a tensor.
    const auto copy = node.op->get_axis_copy();
    const bool copies_columns = copy && copy->axis + 1 == shapes_[node.first_output].size();
    for (size_t index = 0; index < node.inputs.size(); ++index) {
      if (node.inputs[index].constant) continue;
      if (node.is_packed || !(copies_columns || call.accepts_strided_input(index))) {
        needs_dense_rows_[node.inputs[index].variable] = true;
      }
    }
    for (size_t index = 0; index < node.output_count; ++index) {
      const size_t variable = node.first_output + index;
      if (node.is_packed) is_pinned_[variables_[variable].owner] = true;
      if (index > 0 || !(copies_columns || call.accepts_strided_output())) {
        needs_dense_rows_[variable] = true;
      }
    }
  }

  void add_parts(const RegionNode& node) {
    const auto copy = node.op->get_axis_copy();
    if (!copy) return;
    const ElementType type = node.op->get_output_type();
    int64_t start = copy->start;
    for (const auto& [constant, variable] : std::span(node.inputs).subspan(1)) {
      if (copy->kind == AxisCopy::kSlice) {
        if (!constant) try_add_part(node.first_output, variable, copy->axis, start, type);
        continue;
      }
      if (!constant) try_add_part(variable, node.first_output, copy->axis, start, type);
      start += (constant ? constant->shape : shapes_[variable])[copy->axis];
    }
  }

  // The caller's tensors may be misaligned, so they are neither parts nor wholes.
  bool can_alias(size_t variable) const {
    const size_t owner = variables_[variable].owner;
    return !variables_[owner].is_external && !is_pinned_[owner] &&
           count_elements(shapes_[variable]) > 0;
  }

  // A part stays in the first whole that takes it, and any other copies it.
  void try_add_part(size_t part, size_t whole, size_t axis, int64_t start, ElementType type) {
    std::optional<Parent>& parent = parents_[variables_[part].owner];
    if (parent || !can_alias(part) || !can_alias(whole)) return;
    const AxisRows rows(shapes_[whole], axis, type);
    const int64_t byte_offset = start * rows.index_bytes;
    const bool is_strided = rows.count > 1;
    if (byte_offset % kAliasAlignment) return;
    if (is_strided && (axis + 1 < shapes_[whole].size() || needs_dense_rows_[part] ||
                       rows.pitch % kAliasAlignment || rows.pitch > kMaxAliasPitch ||
                       shapes_[part][axis] * rows.index_bytes % kAliasAlignment)) {
      return;
    }
    parent = {whole, byte_offset, is_strided};
  }

  const std::vector<Variable>& variables_;
  const Shapes& shapes_;
  std::vector<bool> is_pinned_;                 // by owner: it may be packed
  std::vector<bool> needs_dense_rows_;          // by variable
  std::vector<std::optional<Parent>> parents_;  // by owner
};

}  // namespace

std::vector<Alias> find_aliases(const RegionGraph& graph, const Shapes& shapes,
                                const PreparedCalls& calls) {
  const AliasFinder finder(graph, shapes, calls);
  std::vector<Alias> aliases;
  for (size_t variable = 0; variable < shapes.size(); ++variable) {
    aliases.push_back(finder.resolve(variable));
  }
  return aliases;
}

}  // namespace onnxopt
