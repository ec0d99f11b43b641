#include "library/ops/embedding.h"

namespace onnxopt {

void EmbeddingSpec::validate(const NodeInfo& node) {
  const bool has_blocks = is_block_format(format);
  require(index_type == IndexType::kI32 || index_type == IndexType::kI64, "index_type=", index_type,
          " is not i32 or i64");
  require(has_blocks || format == Format::kFloat, "format=", format,
          " is not supported by Embedding");
  require(!has_blocks || weight_layout != WeightLayout::kKn, "weight_layout=", weight_layout,
          " does not apply to format=", format);
  node.require_input_count(kScalesInput +
                           (has_blocks ? 1 + (zero_point_type != ZeroPointType::kNone) : 0));
  node.resolve_input_type(kTypeInput, output_type);
  if (has_blocks) {
    block_weight = {format == Format::kBlock4 ? 4 : 8,
                    vocabulary_size,
                    features,
                    block_size,
                    weight_layout,
                    scale_type,
                    zero_point_type};
    read_block_tensors(node, kWeightInput, kScalesInput, block_weight);
    strides = get_weight_strides(weight_layout, block_weight.words_per_column(), vocabulary_size);
  } else {
    node.resolve_input_type(kWeightInput, weight_type);
    node.require_constant(kWeightInput, weight_type,
                          get_weight_shape(weight_layout, features, vocabulary_size), "the weight");
    strides = get_weight_strides(weight_layout, features, vocabulary_size);
  }
  weight = node.get_constant_bytes(kWeightInput);
}

void EmbeddingSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor indices = context.get_input(kDataInput, index_type, "the indices");
  Shape shape = indices.shape;
  shape.push_back(features);
  Call call{};
  call.output = context.allocate_output(0, shape);
  call.rows = count_elements(indices.shape);
  call.indices = indices.data;
  if (block_weight.scales) call.scales = context.get_input(kScalesInput).data;
  if (block_weight.zero_points) call.zero_points = context.get_input(kScalesInput + 1).data;
  require(!context.get_row_map(), "an Embedding cannot be packed");
  if (call.rows) kernel.run(context, call);
}

}  // namespace onnxopt
