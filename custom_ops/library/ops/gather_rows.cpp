#include "library/ops/gather_rows.h"

namespace onnxopt {

void GatherRowsSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kTypeInput, output_type);
}

void GatherRowsSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor indices = context.get_input(kIndicesInput, IndexType::kI32, "the indices input");
  const int64_t index_count = count_elements(indices.shape);
  require_shape(indices.shape.size() >= 2 && index_count > 0, indices, "the indices input",
                "non-empty, and of rank 2 or more");
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  const int64_t element_count = count_elements(input.shape), item_size = row_count * row_size;
  require_shape(element_count % item_size == 0, input, "the input", "reshapeable to [batch, ",
                row_count, ", ", row_size, "]");
  const int64_t batch = element_count / item_size;
  Shape shape = indices.shape;
  shape.front() = count_elements({batch, shape.front()});
  shape.back() = count_elements({shape.back(), row_size});
  void* output = context.allocate_output(0, shape);
  if (batch == 0) return;
  kernel.run(context, {batch, index_count, row_count, row_size * get_element_size(output_type),
                       static_cast<const int32_t*>(indices.data), input.data, output});
}

}  // namespace onnxopt
