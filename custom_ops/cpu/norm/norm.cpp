// Norm on the CPU: each row is summed, normalized and stored while it is in the L1 cache.
#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/norm/short_rows.h"
#include "cpu/operands.h"
#include "cpu/packed_rows.h"

namespace onnxopt::cpu {
namespace {

class CpuNorm : public Kernel<NormCall> {
 public:
  CpuNorm(const NormSpec& spec, const NodeInfo& node)
      : spec_(spec), kernels_(select_base_kernels()), arena_(node.get_arena()) {}

  void run(const RunContext& context, const NormCall& call) const override {
    const int64_t width = spec_.features;
    const UpcastBuffer scale(context, arena_, kernels_, spec_.parameter_type, call.scale, width);
    const UpcastBuffer bias(context, arena_, kernels_, spec_.parameter_type, call.bias, width);
    const NormParams params{width, spec_.kind, spec_.epsilon, scale.data(), bias.data()};
    const ElementType type = spec_.output_type;
    const bool needs_downcast = type != ElementType::kF32;

    parallel_for_ranges(
        context, call.rows, ceil_div(kElementsPerTask / 2, width), [&](int64_t row, int64_t end) {
          const FloatWorkspace staging(context, arena_, needs_downcast ? width : 0);
          for (; row < end; ++row) {
            void* output = get_element_ptr(call.output, type, row * width);
            float* values = needs_downcast ? staging.data() : static_cast<float*>(output);
            const float* sum = add_terms(call, row, values);
            if (call.sum) {
              kernels_.downcast(type, sum, width, get_element_ptr(call.sum, type, row * width));
            }
            kernels_.normalize(params, sum, values);
            if (needs_downcast) kernels_.downcast(type, values, width, output);
          }
        });
  }

 private:
  // Sums the terms into `dst` and returns it, or returns the only term if that is already float32.
  const float* add_terms(const NormCall& call, int64_t row, float* dst) const {
    for (size_t i = 0; i < spec_.terms.size(); ++i) {
      const Term& term = spec_.terms[i];
      const int64_t first = get_data_row(term, call.terms[i], row) * spec_.features;
      const void* src = get_element_ptr(call.terms[i].data, term.element_type, first);
      if (spec_.terms.size() == 1 && term.element_type == ElementType::kF32) {
        return static_cast<const float*>(src);
      }
      (i == 0 ? kernels_.upcast : kernels_.accumulate)(term.element_type, src, spec_.features, dst);
    }
    return dst;
  }

  static int64_t get_data_row(const Term& term, const TermOperand& operand, int64_t row) {
    const int64_t position = get_source_index(operand.row_broadcast, row);
    if (term.kind != TermKind::kLookup) return position;
    return read_table_index(term.index_type, operand.indices, position, operand.table_rows);
  }

  NormSpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::NormSpec> onnxopt::make_cpu_kernel(const NormSpec& spec,
                                                               const NodeInfo& node) {
  return cpu::limit_to_packed_rows<&NormCall::rows, NormCall>(
      cpu::has_short_rows(spec) ? cpu::make_short_row_norm(spec)
                                : std::make_unique<cpu::CpuNorm>(spec, node));
}
