#include "library/ops/dynamic_view.h"

#include <algorithm>

namespace onnxopt {
namespace {

int64_t multiply_positive_sizes(Shape shape) {
  std::erase_if(shape, [](int64_t size) { return size <= 0; });
  return count_elements(shape);
}

// The value of the -1 in `target`. As in onnxruntime, an explicit 0 cancels the input's zeros.
int64_t infer_size(const Shape& input, const Shape& target, bool allows_zero) {
  const bool has_zero = std::ranges::count(target, 0) > 0;
  require(allows_zero || !has_zero, "the -1 in the sizes ", target, " is ambiguous");
  const int64_t count = has_zero ? multiply_positive_sizes(input) : count_elements(input);
  return count / multiply_positive_sizes(target);
}

}  // namespace

void DynamicViewSpec::validate(const NodeInfo& node) {
  node.require_input_count(kDataInput + 1);
  node.resolve_input_type(kTypeInput, output_type);
}

void DynamicViewSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor input = context.get_input(kDataInput, output_type, "the input");
  const Tensor sizes = context.get_input(kSizesInput, IndexType::kI64, "the sizes input");
  require_shape(sizes.shape.size() == 1 && sizes.shape[0] <= kMaxViewRank, sizes, "the sizes input",
                "a vector of at most ", kMaxViewRank, " sizes");
  const auto* values = static_cast<const int64_t*>(sizes.data);
  Shape shape(values, values + sizes.shape[0]);
  for (size_t i = 0; i < shape.size(); ++i) {
    const bool is_copied = shape[i] == 0 && !allows_zero;
    require(shape[i] >= -1 && (!is_copied || i < input.shape.size()), "entry ", i, " of the sizes ",
            shape, " is invalid for an input of shape ", input.shape);
    if (is_copied) shape[i] = input.shape[i];
  }
  require(std::ranges::count(shape, -1) <= 1, "the sizes ", shape, " have more than one -1");
  if (const auto inferred = std::ranges::find(shape, -1); inferred != shape.end()) {
    *inferred = infer_size(input.shape, shape, allows_zero);
  }
  dispatch_view(context, kernel, input, shape, output_type);
}

}  // namespace onnxopt
