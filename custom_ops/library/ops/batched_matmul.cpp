#include "library/ops/batched_matmul.h"

namespace onnxopt {
namespace {

Shape get_batch_shape(const Tensor& tensor) {
  return Shape(tensor.shape.begin(), tensor.shape.end() - 2);
}

}  // namespace

void BatchedMatMulSpec::validate(const NodeInfo& node) {
  resolve_operand_types(node, epilogue, kRightInput + 1);
  reject_operands(epilogue, OperandKind::kColumn);
  reject_operands(epilogue, OperandKind::kGemm);
  node.resolve_input_type(kLeftInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
}

void BatchedMatMulSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const auto read_matrices = [&](size_t index, const char* name) {
    Tensor tensor = context.get_input(index, input_type, name);
    require_shape(tensor.shape.size() >= 2, tensor, name, "of rank 2 or more");
    return tensor;
  };
  const Tensor left = read_matrices(kLeftInput, "the left operand");
  const Tensor right = read_matrices(kRightInput, "the right operand");
  Call call{};
  call.rows = left.shape.end()[-2];
  call.gemm_k = left.shape.back();
  call.columns = right.shape.end()[transpose_right ? -2 : -1];
  require_shape(right.shape.end()[transpose_right ? -1 : -2] == call.gemm_k, right,
                "the right operand", transpose_right ? "[..., N, K]" : "[..., K, N]",
                " with K=", call.gemm_k);

  Shape left_batch = get_batch_shape(left), right_batch = get_batch_shape(right);
  Shape shape = left_batch;
  broadcast_with(shape, right_batch);
  shape.insert(shape.end(), {call.rows, call.columns});
  const OperandTensors tensors = read_operands(context, epilogue, kRightInput + 1, call.columns);
  for (const Tensor& tensor : tensors) broadcast_with(shape, tensor.shape);
  call.output = context.allocate_output(0, shape);
  if (count_elements(shape) == 0) return;
  call.operands = broadcast_operands(tensors, epilogue, shape);

  Shape batch_shape(shape.begin(), shape.end() - 2);
  if (const int64_t rows = shape.end()[-2]; rows != call.rows) {
    // An operand broadcasts the only row, so each copy of it is a matrix of the batch.
    batch_shape.push_back(rows);
    left_batch.push_back(1);
    right_batch.push_back(1);
  }
  call.batch = count_elements(batch_shape);
  call.left = {left.data, make_broadcast_layout(left_batch, batch_shape)};
  call.right = {right.data, make_broadcast_layout(right_batch, batch_shape)};
  kernel.run(context, call);
}

}  // namespace onnxopt
