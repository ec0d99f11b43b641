#include "cuda/launcher/gemm.h"

#include <algorithm>
#include <limits>

namespace onnxopt::cuda {
namespace {

// The rest of L2 is for the kernels that run between the two GEMMs.
constexpr double kMaxPrefetchL2Fraction = 0.25, kMaxWorkingSetL2Fraction = 0.5;

}  // namespace

GemmOperator::GemmOperator(const Program& program, const WeightShape& shape,
                           const std::vector<std::byte>& weight,
                           const std::vector<EpilogueOp>& epilogue)
    : epilogue_(epilogue),
      weight_bytes_(weight.size()),
      prefetch_sizes_(program.plan().prefetch_sizes),
      l2_bytes_(program.device().l2_bytes()),
      variants_(program.plan().kernels.size()) {
  const int64_t weight_rows = weight.size() / kBlockKBytes;
  if (weight_rows > std::numeric_limits<int32_t>::max() / 2) {
    throw Error("the packed weight has " + std::to_string(weight.size()) +
                " bytes; the CUDA kernels require less than 2^37");
  }
  weight_ = program.upload(weight);

  const Device::Scope scope(program.device());
  const Plan& plan = program.plan();
  for (const auto* routes : {&plan.routes, &plan.routes_3xtf32}) {
    for (const Route& route : *routes) {
      const Settings& settings = plan.kernels[route.kernel].settings;
      Variant& variant = variants_[route.kernel];
      variant.cluster_rows = settings.get("cluster_rows", 1, 4096);
      if (settings.values.contains("staged_row_bytes")) {
        const int max_row_bytes = plan.kernels[route.kernel].shared_bytes / variant.cluster_rows;
        variant.staged_row_bytes = settings.get("staged_row_bytes", 1, max_row_bytes);
      }
      // The few-row kernel's tiles are narrower than the groups in which columns are permuted.
      const int64_t columns = variant.staged_row_bytes ? shape.packed_columns() : shape.columns;
      variant.column_tiles = ceil_div(columns, settings.get("cluster_columns", 1, 4096));
      variant.tma_box_rows = settings.get("input_box", 0, 256);
      variant.arguments.weight = weight_.get();
      if (variant.tma_box_rows) {
        encode_tensor_map(variant.arguments.weight_map, shape.element_bytes, weight_.get(),
                          weight_rows, kBlockKBytes / shape.element_bytes, kBlockKBytes,
                          settings.get("weight_box", 1, 256));
      }
      for (size_t i = 0; i < epilogue.size(); ++i) {
        std::ranges::copy(epilogue[i].parameters, variant.arguments.parameters[i]);
      }
    }
  }
}

void GemmOperator::bind(Staging& staging, const EpilogueOperands& operands, void* output,
                        const Matrix& shape, GemmArguments& arguments) const {
  for (size_t i = 0; i < epilogue_.size(); ++i) {
    const EpilogueOp& op = epilogue_[i];
    if (!op.reads_input()) continue;
    const Matrix operand{op.kind == OperandKind::kTensor ? shape.rows : 1, shape.columns,
                         op.operand_type};
    arguments.operands[i] = staging.stage_input({operands[i].data, operands[i].broadcast}, operand);
    arguments.gaps.operands[i] = operand.get_gap(operands[i].row_stride);
  }
  arguments.output = staging.stage_output(output, shape);
}

void GemmOperator::bind_prefetch(std::span<const std::byte> next_weight, const Matrix& input,
                                 const Matrix& output, GemmArguments& arguments) const {
  const auto contains_rows = [&](const SizeRange& sizes) {
    return sizes.first <= output.rows && output.rows <= sizes.last;
  };
  if (next_weight.empty() || std::ranges::none_of(prefetch_sizes_, contains_rows)) return;

  int64_t working_set_bytes =
      weight_bytes_ + input.rows * input.row_bytes() + output.rows * output.row_bytes();
  for (const EpilogueOp& op : epilogue_) {
    if (op.kind != OperandKind::kTensor) continue;
    working_set_bytes += output.rows * output.columns * get_element_size(op.operand_type);
  }
  if (working_set_bytes > kMaxWorkingSetL2Fraction * l2_bytes_) return;

  const size_t bytes = std::min<size_t>(next_weight.size(), kMaxPrefetchL2Fraction * l2_bytes_);
  arguments.next_weight = next_weight.data();
  arguments.prefetch_bytes = bytes / kVectorBytes * kVectorBytes;
}

}  // namespace onnxopt::cuda
