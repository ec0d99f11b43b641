#include "library/ops/view.h"

#include <bitset>

namespace onnxopt {

void ViewSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  require(input_rank <= kMaxViewRank && target.size() <= kMaxViewRank, "input_rank=", input_rank,
          " or the target's rank ", target.size(), " is over ", kMaxViewRank);
  std::bitset<kMaxViewRank> is_copied;
  int inferred_count = 0;
  for (const ViewAxis& axis : target) {
    inferred_count += axis.kind == ViewAxisKind::kInferred;
    if (axis.kind != ViewAxisKind::kAxis) continue;
    require(axis.value < input_rank && !is_copied[axis.value], "the copied axis ", axis.value,
            " is repeated, or not below input_rank=", input_rank);
    is_copied[axis.value] = true;
  }
  require(inferred_count <= 1, "the target has ", inferred_count, " inferred axes, over 1");
  node.resolve_input_type(kTypeInput, output_type);
}

void ViewSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  require_shape(std::ssize(input.shape) == input_rank, input, "the input", "of rank ", input_rank);
  Shape shape(target.size(), 1), uncopied_sizes = input.shape;
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i].kind == ViewAxisKind::kSize) shape[i] = target[i].value;
    if (target[i].kind == ViewAxisKind::kAxis) uncopied_sizes[target[i].value] = 1;
  }
  const int64_t inferred_size = count_elements(uncopied_sizes) / count_elements(shape);
  for (size_t i = 0; i < target.size(); ++i) {
    if (target[i].kind == ViewAxisKind::kAxis) shape[i] = input.shape[target[i].value];
    if (target[i].kind == ViewAxisKind::kInferred) shape[i] = inferred_size;
  }
  dispatch_view(context, kernel, input, shape, output_type);
}

void dispatch_view(const RunContext& context, const Kernel<CopyCall>& kernel, const Tensor& input,
                   const Shape& shape, ElementType type) {
  const int64_t element_count = count_elements(input.shape);
  require(count_elements(shape) == element_count, "the input has shape ", input.shape,
          ", which cannot be reshaped to ", shape);
  void* output = context.allocate_output(0, shape);
  CopyCall call;
  call.add({input.data, output, 1, element_count * get_element_size(type), 0, 0});
  call.run_on(context, kernel);
}

}  // namespace onnxopt
