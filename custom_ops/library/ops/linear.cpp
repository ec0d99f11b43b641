#include "library/ops/linear.h"

namespace onnxopt {
namespace {

// The parameters of `input_norm` come between the weight's tensors and the operands.
size_t get_epilogue_input(const LinearSpec& spec) {
  return get_first_operand_input(spec) + (spec.input_norm != InputNorm::kNone);
}

const float* read_norm_parameters(const LinearSpec& spec, const NodeInfo& node) {
  if (spec.input_norm == InputNorm::kNone) return nullptr;
  const Shape shape{spec.input_norm == InputNorm::kLayer ? 2 : 1, spec.in_features};
  return static_cast<const float*>(node.require_constant(
      get_first_operand_input(spec), ElementType::kF32, shape, "the input norm's parameter"));
}

}  // namespace

void LinearSpec::validate(const NodeInfo& node) {
  require(format != Format::kAffine8 || input_norm == InputNorm::kNone, "input_norm=", input_norm,
          " is not supported by format=affine8");
  resolve_operand_types(node, epilogue, get_epilogue_input(*this));
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
  norm_parameters = read_norm_parameters(*this, node);
  const auto gate_count = std::ranges::count(epilogue, OperandKind::kGemm, &EpilogueOp::kind);
  require(gate_count <= 1, "the epilogue has ", gate_count, " GEMM operands, not 0 or 1");
  is_gated = gate_count == 1;
  const bool has_blocks = is_block_format(format), is_nk = weight_layout == WeightLayout::kNk;
  require(weight_layout == WeightLayout::kPanels ||
              (!is_gated && (format == Format::kFloat || (has_blocks && is_nk))),
          "weight_layout=", weight_layout, ", but a gated or quantized weight needs panels");
  Shape shape = get_weight_shape(weight_layout, in_features, out_features);
  if (is_gated) shape[0] *= 2;
  const int64_t columns = is_gated ? shape[0] * kPanelWidth : out_features;
  if (has_blocks) {
    block_weight = {format == Format::kBlock4 ? 4 : 8,
                    columns,
                    in_features,
                    block_size,
                    weight_layout,
                    scale_type,
                    zero_point_type};
    read_block_tensors(node, kWeightInput, kScalesInput, block_weight);
  } else {
    read_gemm_weight(node, {format, columns, in_features}, shape, *this);
  }
}

void LinearSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  require_shape(!input.shape.empty() && input.shape.back() == in_features, input, "the input",
                "[..., in_features=", in_features, "]");
  Shape shape = input.shape;
  shape.back() = out_features;

  const OperandTensors tensors =
      read_operands(context, epilogue, get_epilogue_input(*this), out_features);
  for (const Tensor& tensor : tensors) broadcast_with(shape, tensor.shape);

  Call call{};
  call.strides = {input.row_stride, context.get_output_row_stride()};
  call.output = context.allocate_output(0, shape);
  call.rows = count_elements(shape) / out_features;
  if (call.rows == 0) return;
  call.operands = broadcast_operands(tensors, epilogue, shape);
  shape.back() = in_features;
  call.input = {input.data, make_broadcast_layout(input.shape, shape)};
  kernel.run(context, call);
}

}  // namespace onnxopt
