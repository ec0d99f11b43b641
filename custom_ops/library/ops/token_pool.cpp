#include "library/ops/token_pool.h"

namespace onnxopt {
namespace {

// onnxruntime's CPU provider may have upcast a float16 input, and `type` then becomes kF32.
Tensor read_matrix(const RunContext& context, size_t index, MaskType& type, const char* name) {
  Tensor tensor = context.get_input(index);
  if (type == MaskType::kF16 && tensor.onnx_type == get_onnx_type(MaskType::kF32)) {
    type = MaskType::kF32;
  }
  require_type(tensor, type, name);
  require_shape(tensor.shape.size() == 2, tensor, name, "[batch, length]");
  return tensor;
}

// Also broadcasts the call's batch and length with the mask's.
void bind_mask(const TokenPoolSpec& spec, const RunContext& context, TokenPoolCall& call) {
  call.mask_type = spec.mask_type;
  const Tensor mask = read_matrix(context, spec.kMaskInput, call.mask_type, "the mask");
  const int64_t width = mask.shape[1];
  Shape shape{call.batch, call.length}, counted_shape{width};
  broadcast_with(shape, {mask.shape[0], width});
  if (spec.mask_expansion == MaskExpansion::kTokens) counted_shape = {shape[1]};
  if (spec.mask_expansion == MaskExpansion::kReference) {
    MaskType type = spec.reference_type;
    const Tensor reference = read_matrix(context, spec.kReferenceInput, type, "the reference");
    broadcast_with(counted_shape, {reference.shape[1]});
  }
  call.batch = shape[0];
  call.length = shape[1];
  call.mask = mask.data;
  call.mask_batch_stride = mask.shape[0] == 1 ? 0 : width;
  call.mask_column_stride = width != 1;
  call.counted_columns = counted_shape[0];
}

// Also sets the call's batch to the number of indices.
void bind_index(const TokenPoolSpec& spec, const RunContext& context, TokenPoolCall& call) {
  const Tensor index = context.get_input(spec.kIndexInput, IndexType::kI64, "the index");
  require_shape(index.shape.size() == 1 && (call.batch == 1 || index.shape[0] <= call.batch), index,
                "the index", "a vector with at most one element for each of ", call.batch,
                " sequences");
  call.batch = index.shape[0];
  call.index = static_cast<const int64_t*>(index.data);
}

}  // namespace

void TokenPoolSpec::validate(const NodeInfo& node) {
  const bool is_masked_mean =
      kind == TokenPoolKind::kMaskedMean || kind == TokenPoolKind::kSelectedMean;
  require(mask_expansion == MaskExpansion::kNone || is_masked_mean, "kind=", kind,
          " cannot have mask_expansion=", mask_expansion);
  node.require_input_count(kMaskInput + has_mask() + has_index() +
                           (mask_expansion == MaskExpansion::kReference));
  node.resolve_input_type(kDataInput, input_type);
  node.resolve_input_type(kTypeInput, output_type);
}

void TokenPoolSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, input_type, "the input");
  require_shape(input.shape.size() == 3 && input.shape[2] == features, input, "the input",
                "[batch, length, ", features, "]");
  Call call{};
  call.batch = input.shape[0];
  call.length = input.shape[1];
  call.input = input.data;
  call.batch_stride = call.batch == 1 ? 0 : count_elements({call.length, features});
  call.row_stride = call.length == 1 ? 0 : features;
  if (has_mask()) bind_mask(*this, context, call);
  if (has_index()) bind_index(*this, context, call);
  call.output = context.allocate_output(0, {call.batch, features});
  if (call.batch == 0) return;
  if ((call.row_map = context.get_row_map())) {
    call.row_map->require_sizes(input.shape[0], input.shape[1]);
    call.row_map->require_sizes(call.batch, call.length);
  }
  if (kind == TokenPoolKind::kPosition) {
    require(position >= -call.length && position < call.length, "position=", position,
            " is out of range for a sequence of ", call.length, " tokens");
    call.position = position < 0 ? position + call.length : position;
  }
  kernel.run(context, call);
}

}  // namespace onnxopt
