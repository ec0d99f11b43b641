// RotaryTables on CUDA. Its kernel accesses single elements, so no tensor is staged.
#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

class CudaRotaryTables : public Kernel<RotaryTablesCall> {
 public:
  CudaRotaryTables(const RotaryTablesSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, false) {}

  void run(const RunContext& context, const RotaryTablesCall& call) const override {
    RotaryTablesArguments arguments{.positions = call.positions,
                                    .frequencies = call.frequencies,
                                    .cos_table = call.cos_table,
                                    .sin_table = call.sin_table,
                                    .cos = call.cos,
                                    .sin = call.sin,
                                    .table_rows = call.table_rows,
                                    .width = spec_.width,
                                    .element_count = call.position_count * spec_.width,
                                    .scale = spec_.scale};
    const int64_t blocks = ceil_div(arguments.element_count, program_.plan().kernels[0].threads);
    KernelLauncher(program_, context).launch(0, blocks, &arguments);
  }

 private:
  const RotaryTablesSpec spec_;
  const Program program_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::RotaryTablesSpec> onnxopt::make_cuda_kernel(
    const RotaryTablesSpec& spec, const NodeInfo& node) {
  return std::make_unique<cuda::CudaRotaryTables>(spec, node);
}
