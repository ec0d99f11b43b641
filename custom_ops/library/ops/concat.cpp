#include "library/ops/concat.h"

#include <algorithm>

namespace onnxopt {

void ConcatSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + input_count);
  node.resolve_input_type(kTypeInput, output_type);
}

void ConcatSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  std::vector<Tensor> inputs;
  int64_t axis_size = 0;
  for (int64_t index = 0; index < input_count; ++index) {
    const Tensor& input =
        inputs.emplace_back(context.get_input(kDataInput + index, output_type, "an input"));
    require_shape(std::ssize(input.shape) > axis, input, "an input", "of a rank over axis=", axis);
    require(!__builtin_add_overflow(axis_size, input.shape[axis], &axis_size),
            "the sum of the inputs' sizes along axis=", axis, " overflows");
  }
  const auto has_elements = [](const Tensor& input) { return count_elements(input.shape) > 0; };
  const auto reference = std::ranges::find_if(inputs, has_elements);
  Shape shape = (reference == inputs.end() ? inputs.front() : *reference).shape;
  for (const Tensor& input : inputs) {
    shape[axis] = input.shape[axis];
    // onnxruntime would leave a part of the output unwritten for an empty input with indices.
    const bool is_ignored = !has_elements(input) && (reference == inputs.end() || !shape[axis]);
    require_shape(is_ignored || input.shape == shape, input, "an input", shape);
  }
  shape[axis] = axis_size;
  auto* destination = static_cast<std::byte*>(context.allocate_output(0, shape));
  if (reference == inputs.end()) return;

  const AxisRows output(shape, axis, output_type, context.get_output_row_stride());
  Call call;
  for (const Tensor& input : inputs) {
    if (!has_elements(input)) continue;
    const int64_t row_bytes = input.shape[axis] * output.index_bytes;
    call.add({input.data, destination, output.count, row_bytes,
              AxisRows(input.shape, axis, output_type, input.row_stride).pitch, output.pitch});
    destination += row_bytes;
  }
  call.run_on(context, kernel);
}

}  // namespace onnxopt
