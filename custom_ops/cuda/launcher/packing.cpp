// RowMap and PackRows on CUDA.
#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

class CudaRowMap : public Kernel<RowMapCall> {
 public:
  CudaRowMap(const RowMapSpec& spec, const NodeInfo& node)
      : program_(spec.signature, node, false),
        head_rows_{int32_t(spec.leading_count), int32_t(spec.trailing_count)} {}

  void run(const RunContext& context, const RowMapCall& call) const override {
    RowMapArguments arguments{call.mask,           call.index,           call.offsets, call.starts,
                              int32_t(call.batch), int32_t(call.length), head_rows_};
    KernelLauncher(program_, context).launch(0, 1, &arguments);
  }

 private:
  const Program program_;
  const HeadRows head_rows_;
};

class CudaPackRows : public Kernel<PackRowsCall> {
 public:
  CudaPackRows(const PackRowsSpec& spec, const NodeInfo& node)
      : program_(spec.signature, node, false) {}

  void run(const RunContext& context, const PackRowsCall& call) const override {
    PackRowsArguments arguments{};
    arguments.input = call.input;
    arguments.output = call.output;
    arguments.row_map = get_pointers(call.map);
    arguments.length = call.map.length;
    arguments.access_bytes = select_access_bytes({call.input, call.output}, {call.row_bytes});
    arguments.row_size = call.row_bytes / arguments.access_bytes;
    const int64_t blocks_per_sequence =
        ceil_div(arguments.length * arguments.row_size, program_.plan().kernels[0].threads);
    arguments.blocks_per_sequence = blocks_per_sequence;
    // Every packed node follows a PackRows, so its kernels may read the map before their PDL wait.
    KernelLauncher(program_, context)
        .launch_without_pdl(0, call.map.batch * blocks_per_sequence, &arguments);
  }

 private:
  const Program program_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::RowMapSpec> onnxopt::make_cuda_kernel(const RowMapSpec& spec,
                                                                  const NodeInfo& node) {
  return std::make_unique<cuda::CudaRowMap>(spec, node);
}

onnxopt::KernelPtr<onnxopt::PackRowsSpec> onnxopt::make_cuda_kernel(const PackRowsSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cuda::CudaPackRows>(spec, node);
}
