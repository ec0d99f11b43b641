// Norm on CUDA.
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

class CudaNorm : public Kernel<NormCall> {
 public:
  CudaNorm(const NormSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, false) {
    for (const KernelPlan& kernel : program_.plan().kernels) {
      block_rows_.push_back(kernel.settings.get("block_rows", 1, 32));
    }
  }

  void run(const RunContext& context, const NormCall& call) const override {
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const auto stage_input = [&](const void* data, int64_t rows, ElementType type) {
      return data ? staging.stage_input({data, std::nullopt}, {rows, spec_.features, type})
                  : nullptr;
    };

    NormArguments arguments{};
    for (size_t i = 0; i < spec_.terms.size(); ++i) {
      const TermOperand& term = call.terms[i];
      const int64_t rows = spec_.terms[i].kind == TermKind::kLookup
                               ? term.table_rows
                               : count_source_elements(term.row_broadcast, call.rows);
      arguments.terms[i] = {stage_input(term.data, rows, spec_.terms[i].element_type), term.indices,
                            term.table_rows, make_index_map(term.row_broadcast)};
    }
    const Matrix output{call.rows, spec_.features, spec_.output_type};
    arguments.scale = stage_input(call.scale, 1, spec_.parameter_type);
    arguments.bias = stage_input(call.bias, 1, spec_.parameter_type);
    arguments.output = staging.stage_output(call.output, output);
    arguments.sum = call.sum ? staging.stage_output(call.sum, output) : nullptr;
    arguments.rows = call.rows;
    arguments.row_limit = make_row_limit(context.get_row_map());
    arguments.epsilon = spec_.epsilon;

    const size_t kernel = launcher.select_kernel(call.rows);
    launcher.launch(kernel, ceil_div(call.rows, block_rows_[kernel]), &arguments);
    staging.copy_back(arguments.output, call.output, output);
    staging.copy_back(arguments.sum, call.sum, output);
  }

 private:
  const NormSpec spec_;
  const Program program_;
  std::vector<int> block_rows_;  // indexed like the plan's kernels
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::NormSpec> onnxopt::make_cuda_kernel(const NormSpec& spec,
                                                                const NodeInfo& node) {
  return std::make_unique<cuda::CudaNorm>(spec, node);
}
