#include "cpu/gemm/input_norm.h"

#include "cpu/factories.h"
#include "cpu/gemm/row_workspace.h"
#include "cpu/operands.h"
#include "cpu/packed_rows.h"

namespace onnxopt::cpu {
namespace {

LinearSpec remove_input_norm(LinearSpec spec) {
  spec.input_norm = InputNorm::kNone;
  spec.input_type = ElementType::kF32;
  return spec;
}

NormParams make_norm_params(const LinearSpec& spec) {
  const bool is_layer_norm = spec.input_norm == InputNorm::kLayer;
  return {spec.in_features, is_layer_norm ? NormKind::kLayer : NormKind::kRms, spec.epsilon,
          spec.norm_parameters, is_layer_norm ? spec.norm_parameters + spec.in_features : nullptr};
}

class NormalizedLinear : public Kernel<LinearCall> {
 public:
  NormalizedLinear(const LinearSpec& spec, const NodeInfo& node)
      : input_type_(spec.input_type),
        params_(make_norm_params(spec)),
        kernels_(select_base_kernels()),
        arena_(node.get_arena()),
        gemm_(make_cpu_kernel(remove_input_norm(spec), node)) {}

  void run(const RunContext& context, const LinearCall& call) const override {
    const int64_t width = params_.count;
    const int64_t rows = get_source_index(call.input.broadcast, call.rows * width - 1) / width + 1;
    RowWorkspace normalized(context, arena_, rows * width);
    // A decode step's rows are one task, which runs on the calling thread.
    parallel_for_ranges(
        context, rows, ceil_div(kElementsPerTask, width), [&](int64_t row, int64_t end) {
          for (; row < end; ++row) {
            const void* source = get_element_ptr(call.input.data, input_type_, row * width);
            float* values = normalized.data() + row * width;
            if (input_type_ != ElementType::kF32) {
              kernels_.upcast(input_type_, source, width, values);
              source = values;
            }
            kernels_.normalize(params_, static_cast<const float*>(source), values);
          }
        });
    LinearCall gemm_call = call;
    gemm_call.input.data = normalized.data();
    gemm_->run(context, gemm_call);
  }

 private:
  const ElementType input_type_;
  const NormParams params_;
  const BaseKernels& kernels_;
  Arena arena_;
  const KernelPtr<LinearSpec> gemm_;
};

}  // namespace

KernelPtr<LinearSpec> make_normalized_linear(const LinearSpec& spec, const NodeInfo& node) {
  return limit_to_packed_rows<&LinearCall::rows, LinearCall>(
      std::make_unique<NormalizedLinear>(spec, node));
}

}  // namespace onnxopt::cpu
