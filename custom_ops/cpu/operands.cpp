#include "cpu/operands.h"

namespace onnxopt::cpu {

int64_t get_source_index(const std::optional<StridedLayout>& broadcast, int64_t index) {
  if (!broadcast) return index;
  int64_t source_index = 0;
  for (int axis = broadcast->rank - 1; axis >= 0; --axis) {
    source_index += index % broadcast->sizes[axis] * broadcast->strides[axis];
    index /= broadcast->sizes[axis];
  }
  return source_index;
}

UpcastBuffer::UpcastBuffer(const RunContext& context, const Arena& arena,
                           const BaseKernels& kernels, ElementType type, const void* values,
                           int64_t count)
    : copy_(context, arena, values && type != ElementType::kF32 ? count : 0),
      data_(copy_.data() ? copy_.data() : static_cast<const float*>(values)) {
  if (!copy_.data()) return;
  parallel_for_ranges(context, count, kElementsPerTask, [&](int64_t begin, int64_t end) {
    kernels.upcast(type, get_element_ptr(values, type, begin), end - begin, copy_.data() + begin);
  });
}

BoundEpilogue::BoundEpilogue(const RunContext& context, const Arena& arena,
                             const std::vector<EpilogueOp>& epilogue_ops,
                             const EpilogueOperands& inputs, const OutputView& output_view,
                             int64_t rows, int64_t output_row_stride)
    : Epilogue{epilogue_ops.data(), int(epilogue_ops.size()), {}, output_view} {
  const int64_t columns = output_view.stride;
  output.stride = resolve_stride(output_row_stride, columns);
  for (int i = 0; i < op_count; ++i) {
    OperandView& view = operands[i];
    view.data = inputs[i].data;
    view.type = ops[i].operand_type;
    view.row_stride =
        ops[i].kind == OperandKind::kTensor ? resolve_stride(inputs[i].row_stride, columns) : 0;
    const auto& broadcast = inputs[i].broadcast;
    if (!broadcast) continue;
    const int last_axis = broadcast->rank - 1;
    view.is_per_row = broadcast->strides[last_axis] == 0;
    if (last_axis == 1 && broadcast->strides[0] == 0 && !view.is_per_row) {
      view.row_stride = 0;
      continue;
    }
    row_offsets_[i] = context.allocate_workspace(arena, rows * sizeof(int64_t));
    auto* offsets = static_cast<int64_t*>(row_offsets_[i].get());
    // A division per row would take longer than a Pointwise node's own work.
    const int64_t inner_size = last_axis ? broadcast->sizes[last_axis - 1] : 1,
                  inner_stride = last_axis ? broadcast->strides[last_axis - 1] : 0;
    for (int64_t row = 0; row < rows; row += inner_size) {
      const int64_t first = get_source_index(broadcast, row * columns);
      for (int64_t j = 0; j < std::min(inner_size, rows - row); ++j) {
        offsets[row + j] = first + j * inner_stride;
      }
    }
    view.row_offsets = offsets;
  }
}

RegisterEpilogue extract_register_epilogue(const Epilogue& epilogue) {
  static constexpr float kZero = 0;
  RegisterEpilogue register_epilogue{};
  for (; register_epilogue.op_count < epilogue.op_count; ++register_epilogue.op_count) {
    const EpilogueOp& op = epilogue.ops[register_epilogue.op_count];
    const OperandView& operand = epilogue.operands[register_epilogue.op_count];
    if (register_epilogue.clamp_min) break;
    if (op.operation == Operation::kRelu) {
      register_epilogue.clamp_min = &kZero;
    } else if (op.operation == Operation::kClip) {
      register_epilogue.clamp_min = &op.parameters[0];
      register_epilogue.clamp_max = &op.parameters[1];
    } else if (op.operation == Operation::kAdd && op.reads_input() &&
               register_epilogue.op_count < kMaxRegisterAddends &&
               operand.type == ElementType::kF32 && !operand.row_offsets) {
      register_epilogue.addends[register_epilogue.op_count] = {
          static_cast<const float*>(operand.data), operand.row_stride};
    } else {
      break;
    }
  }
  register_epilogue.is_complete =
      register_epilogue.op_count == epilogue.op_count && epilogue.output.type == ElementType::kF32;
  return register_epilogue;
}

}  // namespace onnxopt::cpu
