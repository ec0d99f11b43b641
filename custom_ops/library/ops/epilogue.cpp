#include "library/ops/epilogue.h"

namespace onnxopt {
namespace {

EpilogueOp parse_epilogue_op(std::string_view text) {
  const auto parts = split(text, '.');
  EpilogueOp op{parse_enum<Operation>(parts[0], "epilogue")};
  if (parts.size() > 1) op.kind = parse_enum<OperandKind>(parts[1], "epilogue");
  if (parts.size() > 2) op.operand_type = parse_enum<ElementType>(parts[2], "epilogue");
  const bool has_operand = op.kind != OperandKind::kNone;
  const bool needs_operand = kIsArithmetic[static_cast<int>(op.operation)];
  require(has_operand == needs_operand && parts.size() == 1u + has_operand + op.reads_input(),
          "malformed epilogue op '", text, "'");
  return op;
}

void require_columns(const Tensor& operand, const EpilogueOp& op, int64_t columns) {
  const int64_t width = operand.shape.empty() ? 1 : operand.shape.back();
  const bool is_valid = op.kind != OperandKind::kTensor
                            ? width == columns && count_elements(operand.shape) == width
                            : width == columns || width == 1;
  require(is_valid, "a ", op.kind, " operand of shape ", operand.shape, " does not match ", columns,
          " output features");
}

}  // namespace

std::vector<EpilogueOp> read_epilogue(const NodeInfo& node) {
  const std::string text = node.get_string("epilogue");
  const std::vector<float> parameters = node.get_optional_floats("parameters");
  std::vector<EpilogueOp> epilogue;
  size_t used_count = 0;
  for (std::string_view op_text :
       text.empty() ? std::vector<std::string_view>{} : split(text, ',')) {
    EpilogueOp& op = epilogue.emplace_back(parse_epilogue_op(op_text));
    const int count =
        op.kind == OperandKind::kScalar ? 1 : kActivationParameters[static_cast<int>(op.operation)];
    for (int i = 0; i < count; ++i, ++used_count) {
      if (used_count < parameters.size()) op.parameters[i] = parameters[used_count];
    }
  }
  require(used_count == parameters.size(), "epilogue='", text, "' takes ", used_count,
          " parameters, but the node has ", parameters.size());
  require(epilogue.size() <= kMaxEpilogueOps, "the epilogue has ", epilogue.size(), " ops, over ",
          kMaxEpilogueOps);
  return epilogue;
}

void reject_operands(const std::vector<EpilogueOp>& epilogue, OperandKind kind) {
  for (const EpilogueOp& op : epilogue) {
    require(op.kind != kind, "the epilogue op ", op.operation, ".", op.kind, " is not supported");
  }
}

void resolve_operand_types(const NodeInfo& node, std::vector<EpilogueOp>& epilogue,
                           size_t first_input) {
  size_t input = first_input;
  for (const EpilogueOp& op : epilogue) input += op.reads_input();
  node.require_input_count(input);
  input = first_input;
  for (EpilogueOp& op : epilogue) {
    if (op.reads_input()) node.resolve_input_type(input++, op.operand_type);
  }
}

OperandTensors read_operands(const RunContext& context, const std::vector<EpilogueOp>& epilogue,
                             size_t first_input, int64_t columns) {
  OperandTensors tensors;
  for (size_t i = 0, input = first_input; i < epilogue.size(); ++i) {
    if (!epilogue[i].reads_input()) continue;
    tensors[i] = context.get_input(input++, epilogue[i].operand_type, "an epilogue operand");
    require_columns(tensors[i], epilogue[i], columns);
  }
  return tensors;
}

EpilogueOperands broadcast_operands(const OperandTensors& tensors,
                                    const std::vector<EpilogueOp>& epilogue,
                                    const Shape& output_shape) {
  EpilogueOperands operands;
  for (size_t i = 0; i < epilogue.size(); ++i) {
    operands[i].data = tensors[i].data;
    operands[i].row_stride = tensors[i].row_stride;
    if (epilogue[i].kind == OperandKind::kTensor) {
      operands[i].broadcast = make_broadcast_layout(tensors[i].shape, output_shape);
    }
  }
  return operands;
}

EpilogueOperands bind_operands(const RunContext& context, const std::vector<EpilogueOp>& epilogue,
                               size_t first_input, const Shape& output_shape) {
  const OperandTensors tensors = read_operands(context, epilogue, first_input, output_shape.back());
  for (const Tensor& tensor : tensors) {
    Shape broadcast_shape = output_shape;
    broadcast_with(broadcast_shape, tensor.shape);
    require_shape(broadcast_shape == output_shape, tensor, "an epilogue operand",
                  "no larger than the output's ", output_shape);
  }
  return count_elements(output_shape) ? broadcast_operands(tensors, epilogue, output_shape)
                                      : EpilogueOperands{};
}

}  // namespace onnxopt
