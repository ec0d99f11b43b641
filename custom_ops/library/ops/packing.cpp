#include "library/ops/packing.h"

namespace onnxopt {

void RowMapSpec::validate(const NodeInfo& node) {
  node.require_input_count(kIndexInput + has_index);
  require(output_type == ElementType::kF32, "output_type=", output_type, " is not f32");
}

void RowMapSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor mask = context.get_input(kMaskInput, mask_type, "the mask");
  const int64_t batch = mask.shape.size() == 2 && count_elements(mask.shape) ? mask.shape[0] : 0;
  auto* offsets = static_cast<int32_t*>(context.allocate_output(0, {2 * batch + 1}));
  const auto map = context.get_row_map();
  if (!map) return;
  Call call{map->batch, map->length, mask.data, nullptr, offsets, offsets + batch + 1};
  if (has_index) {
    const Tensor index = context.get_input(kIndexInput, IndexType::kI64, "the index");
    require_shape(index.shape == Shape{batch}, index, "the index", "[", batch, "]");
    call.index = static_cast<const int64_t*>(index.data);
  }
  kernel.run(context, call);
}

void PackRowsSpec::validate(const NodeInfo& node) { node.require_input_count(kDataInput + 1); }

// In a plan that is not packed, the output is the input's memory.
void PackRowsSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  void* output = context.allocate_output(0, input.shape);
  const auto map = context.get_row_map();
  if (!map) return;
  kernel.run(context, {*map, input.shape[2] * get_element_size(output_type), input.data, output});
}

}  // namespace onnxopt
