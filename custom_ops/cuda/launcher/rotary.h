// Binds cos and sin, or another input of a rotation, to a kernel.
#pragma once

#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/staging.h"
#include "library/ops/rotary.h"

namespace onnxopt::cuda {

inline RotaryOperandArguments stage_rotary_operand(Staging& staging, const RotaryOperand& operand,
                                                   ElementType type) {
  const Matrix matrix{operand.row_count, operand.width, type};
  return {staging.stage_input({operand.data, std::nullopt}, matrix), operand.batch_stride,
          operand.row_stride};
}

}  // namespace onnxopt::cuda
