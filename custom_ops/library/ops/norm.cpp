#include "library/ops/norm.h"

#include <algorithm>

namespace onnxopt {
namespace {

// Returns the term's leading shape. That of a position table depends on the other terms.
Shape read_term(const RunContext& context, size_t input, const Term& term, int64_t features,
                TermOperand& operand) {
  const Tensor data = context.get_input(input, term.element_type, "a term");
  const bool is_table = term.kind != TermKind::kTensor;
  const bool is_valid =
      !data.shape.empty() && data.shape.back() == features && (!is_table || data.shape.size() == 2);
  require_shape(is_valid, data, "a term", is_table ? "[rows, " : "[..., ", features, "]");
  operand.data = data.data;
  if (!is_table) return Shape(data.shape.begin(), data.shape.end() - 1);
  operand.table_rows = data.shape[0];
  if (term.kind == TermKind::kPosition) return {};
  const Tensor indices = context.get_input(input + 1, term.index_type, "a lookup's index");
  operand.indices = indices.data;
  return indices.shape;
}

Shape get_position_shape(const Shape& leading_shape, const TermOperand& table) {
  require(!leading_shape.empty(), "the terms have rank 1, but a position table needs 2 or more");
  require(leading_shape.back() <= table.table_rows, "the sequence has ", leading_shape.back(),
          " positions, but the position table has ", table.table_rows, " rows");
  return {leading_shape.back()};
}

}  // namespace

void NormSpec::validate(const NodeInfo& node) {
  const auto is_position = [](const Term& term) { return term.kind == TermKind::kPosition; };
  require(terms.size() <= kMaxTerms, "the sum has ", terms.size(), " terms, over ", kMaxTerms);
  require(!std::ranges::all_of(terms, is_position), "all ", terms.size(),
          " terms are position tables, so none gives the output's shape");
  require(length_term == 0 ||
              (length_term <= std::ssize(terms) && !is_position(terms[length_term - 1])),
          "length_term=", length_term, " is not a tensor or lookup among ", terms.size(), " terms");
  size_t input = kFirstTermInput;
  for (const Term& term : terms) input += term.input_count();
  node.require_input_count(input + has_scale + has_bias);

  node.resolve_input_type(kTypeInput, output_type);
  if (has_scale || has_bias) node.resolve_input_type(input, parameter_type);
  input = kFirstTermInput;
  for (Term& term : terms) {
    node.resolve_input_type(input, term.element_type);
    input += term.input_count();
  }
}

void NormSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  Call call{};
  std::array<Shape, kMaxTerms> term_shapes;
  Shape leading_shape;
  size_t input = kFirstTermInput;
  for (size_t i = 0; i < terms.size(); input += terms[i++].input_count()) {
    term_shapes[i] = read_term(context, input, terms[i], features, call.terms[i]);
    broadcast_with(leading_shape, term_shapes[i]);
  }
  const auto read_parameter = [&](const char* name) {
    const Tensor tensor = context.get_input(input++, parameter_type, name);
    require_shape(tensor.shape.size() == 1 && tensor.shape[0] == features, tensor, name, "[",
                  features, "]");
    return tensor.data;
  };
  if (has_scale) call.scale = read_parameter("the scale");
  if (has_bias) call.bias = read_parameter("the bias");

  Shape shape = leading_shape;
  shape.push_back(features);
  call.output = context.allocate_output(0, shape);
  if (outputs_sum) call.sum = context.allocate_output(1, shape);
  call.rows = count_elements(leading_shape);
  if (call.rows == 0) return;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].kind == TermKind::kPosition) {
      term_shapes[i] = get_position_shape(
          length_term ? term_shapes[length_term - 1] : leading_shape, call.terms[i]);
    }
    call.terms[i].row_broadcast = make_broadcast_layout(term_shapes[i], leading_shape);
  }
  kernel.run(context, call);
}

}  // namespace onnxopt
