#include "library/ops/rotary_tables.h"

namespace onnxopt {

void RotaryTablesSpec::validate(const NodeInfo& node) {
  require(position_type == IndexType::kI32 || position_type == IndexType::kI64,
          "position_type=", position_type, " is not i32 or i64");
  node.require_input_count(kSourceInput + (source == TableSource::kLookup ? 2 : 1));
  node.resolve_input_type(kTypeInput, output_type);
}

void RotaryTablesSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor positions = context.get_input(kDataInput, position_type, "the positions");
  Call call{};
  call.positions = positions.data;
  call.position_count = count_elements(positions.shape);
  if (source == TableSource::kLookup) {
    const Tensor cos = context.get_input(kSourceInput, output_type, "the cos table");
    const Tensor sin = context.get_input(kSourceInput + 1, output_type, "the sin table");
    require_shape(cos.shape.size() == 2 && cos.shape[0] > 0 && cos.shape[1] == width, cos,
                  "the cos table", "[rows, width=", width, "]");
    require_shape(sin.shape == cos.shape, sin, "the sin table", cos.shape);
    call.cos_table = cos.data;
    call.sin_table = sin.data;
    call.table_rows = cos.shape[0];
  } else {
    const Tensor frequencies =
        context.get_input(kSourceInput, ElementType::kF32, "the frequencies");
    require_shape(frequencies.shape == Shape{width}, frequencies, "the frequencies", Shape{width});
    call.frequencies = static_cast<const float*>(frequencies.data);
  }
  Shape shape = positions.shape;
  shape.push_back(width);
  call.cos = context.allocate_output(0, shape);
  call.sin = context.allocate_output(1, shape);
  if (call.position_count) kernel.run(context, call);
}

}  // namespace onnxopt
