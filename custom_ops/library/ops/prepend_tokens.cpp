#include "library/ops/prepend_tokens.h"

namespace onnxopt {

void PrependTokensSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kTypeInput, output_type);
}

void PrependTokensSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor prefix = context.get_input(kPrefixInput, output_type, "the prefix");
  const Shape prefix_shape{token_count, features};
  require_shape(prefix.shape == prefix_shape, prefix, "the prefix", prefix_shape);
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  require_shape(input.shape.size() == 3 && input.shape[2] == features, input, "the input",
                "[batch, length, ", features, "]");
  const int64_t batch = input.shape[0], length = input.shape[1];
  void* output = context.allocate_output(0, {batch, token_count + length, features});
  if (batch == 0) return;
  const int64_t row_bytes = features * get_element_size(output_type);
  const int64_t prefix_bytes = token_count * row_bytes, sequence_bytes = length * row_bytes,
                pitch = prefix_bytes + sequence_bytes;
  Call call;
  call.add({prefix.data, output, batch, prefix_bytes, 0, pitch});
  call.add({input.data, static_cast<std::byte*>(output) + prefix_bytes, batch, sequence_bytes,
            sequence_bytes, pitch});
  call.run_on(context, kernel);
}

}  // namespace onnxopt
