// A node's epilogue and its operands. schema/epilogue.py defines the stored form.
#pragma once

#include <array>
#include <vector>

#include "library/ort/api.h"

namespace onnxopt {

struct EpilogueOp {
  Operation operation;
  OperandKind kind = OperandKind::kNone;
  ElementType operand_type = ElementType::kF32;  // of an operand that is a node input
  float parameters[2] = {};                      // the scalar operand, or the activation's

  bool reads_input() const { return kind != OperandKind::kNone && kind != OperandKind::kScalar; }
};

// One entry per epilogue op, which is empty where the op reads no input.
using OperandTensors = std::array<Tensor, kMaxEpilogueOps>;
using EpilogueOperands = std::array<Operand, kMaxEpilogueOps>;

// Returns at most kMaxEpilogueOps ops.
std::vector<EpilogueOp> read_epilogue(const NodeInfo& node);

void reject_operands(const std::vector<EpilogueOp>& epilogue, OperandKind kind);

// The operands must be all of the node's inputs from `first_input` on.
void resolve_operand_types(const NodeInfo& node, std::vector<EpilogueOp>& epilogue,
                           size_t first_input);

OperandTensors read_operands(const RunContext& context, const std::vector<EpilogueOp>& epilogue,
                             size_t first_input, int64_t columns);
EpilogueOperands broadcast_operands(const OperandTensors& tensors,
                                    const std::vector<EpilogueOp>& epilogue,
                                    const Shape& output_shape);

// Reads and broadcasts the operands of an op whose output they cannot enlarge.
EpilogueOperands bind_operands(const RunContext& context, const std::vector<EpilogueOp>& epilogue,
                               size_t first_input, const Shape& output_shape);

}  // namespace onnxopt
