#include "library/ops/slice.h"

namespace onnxopt {

void SliceSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kTypeInput, output_type);
}

void SliceSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  require_shape(std::ssize(input.shape) > axis && input.shape[axis] >= start + size, input,
                "the input", "of size ", start + size, " or more along axis=", axis);
  Shape shape = input.shape;
  shape[axis] = size;
  void* destination = context.allocate_output(0, shape);
  if (count_elements(shape) == 0) return;
  const AxisRows source(input.shape, axis, output_type, input.row_stride),
      output(shape, axis, output_type, context.get_output_row_stride());
  Call call;
  call.add({static_cast<const std::byte*>(input.data) + start * source.index_bytes, destination,
            source.count, size * source.index_bytes, source.pitch, output.pitch});
  call.run_on(context, kernel);
}

}  // namespace onnxopt
