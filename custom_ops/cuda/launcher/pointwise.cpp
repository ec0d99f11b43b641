// Pointwise on CUDA.
#include "cuda/launcher/pointwise.h"

#include <algorithm>

#include "cuda/launcher/factories.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

// Reads an operand in place if its rows are complete and it varies along one contiguous group of
// the other axes, such as the batch or the pixels. Any other operand is broadcast to a copy first.
BroadcastRows stage_operand(Staging& staging, const Operand& operand, const Matrix& matrix) {
  if (operand.broadcast) {
    const StridedLayout& broadcast = *operand.broadcast;
    const int last_axis = broadcast.rank - 1;
    int64_t repeats = 1, rows = 1;
    int varying_axes = 0;
    for (int axis = last_axis - 1; axis >= 0; --axis) {
      if (broadcast.strides[axis]) {
        rows = broadcast.sizes[axis];
        ++varying_axes;
      } else if (varying_axes == 0) {
        repeats *= broadcast.sizes[axis];
      }
    }
    if (broadcast.strides[last_axis] == 1 && varying_axes <= 1) {
      return {
          staging.stage_input({operand.data, std::nullopt}, {rows, matrix.columns, matrix.type}),
          make_divisor(repeats), make_divisor(rows)};
    }
  }
  return {staging.stage_input({operand.data, operand.broadcast}, matrix), make_divisor(1),
          make_divisor(matrix.rows)};
}

class CudaPointwise : public Kernel<PointwiseCall> {
 public:
  CudaPointwise(const PointwiseSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, false), kernel_(program_.plan(), 0) {}

  void run(const RunContext& context, const PointwiseCall& call) const override {
    PointwiseArguments arguments{};
    const int64_t rows = check_pixel_count(call.batch * call.pixels);
    arguments.pixels = make_divisor(call.pixels);
    arguments.row_limit = make_row_limit(context.get_row_map());
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const Matrix input{rows, spec_.channels, spec_.input_type};
    arguments.input = staging.stage_input({call.input, std::nullopt}, input);
    arguments.gaps.input = input.get_gap(call.strides.input);
    const Matrix output{rows, spec_.channels, spec_.output_type};
    stage_epilogue(staging, spec_.epilogue, call.operands, call.output, output, call.strides.output,
                   arguments);
    kernel_.launch(launcher, rows, &arguments);
    staging.copy_back(arguments.output, call.output, output);
  }

  StrideSupport get_stride_support() const override {
    return {.input = spec_.input_layout == ImageLayout::kChannelsLast,
            .operands = true,
            .output = spec_.output_layout == ImageLayout::kChannelsLast};
  }

 private:
  const PointwiseSpec spec_;
  const Program program_;
  const RowKernel kernel_;
};

}  // namespace

void stage_epilogue(Staging& staging, const std::vector<EpilogueOp>& epilogue,
                    const EpilogueOperands& operands, void* output, const Matrix& output_matrix,
                    int64_t output_row_stride, PointwiseArguments& arguments) {
  const int64_t rows = arguments.rows = output_matrix.rows;
  for (size_t i = 0; i < epilogue.size(); ++i) {
    const EpilogueOp& op = epilogue[i];
    std::ranges::copy(op.parameters, arguments.parameters[i]);
    if (!op.reads_input()) continue;
    arguments.operands[i] = stage_operand(
        staging, operands[i],
        {op.kind == OperandKind::kTensor ? rows : 1, output_matrix.columns, op.operand_type});
    arguments.gaps.operands[i] = output_matrix.get_gap(operands[i].row_stride);
  }
  arguments.output = staging.stage_output(output, output_matrix);
  arguments.gaps.output = output_matrix.get_gap(output_row_stride);
}

}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::PointwiseSpec> onnxopt::make_cuda_kernel(const PointwiseSpec& spec,
                                                                     const NodeInfo& node) {
  return std::make_unique<cuda::CudaPointwise>(spec, node);
}
