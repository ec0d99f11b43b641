// Embedding on the CPU. The weight is read in place.
#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

class CpuEmbedding : public Kernel<EmbeddingCall> {
 public:
  CpuEmbedding(const EmbeddingSpec& spec, const NodeInfo& node)
      : spec_(spec), kernels_(select_base_kernels()), arena_(node.get_arena()) {}

  void run(const RunContext& context, const EmbeddingCall& call) const override {
    const int64_t width = spec_.features;
    parallel_for_ranges(
        context, call.rows, ceil_div(kElementsPerTask, width), [&](int64_t row, int64_t end) {
          const FloatWorkspace workspace(context, arena_, 2 * width);
          float* const values = workspace.data();
          for (; row < end; ++row) {
            const int64_t column =
                read_table_index(spec_.index_type, call.indices, row, spec_.vocabulary_size);
            if (is_block_format(spec_.format)) {
              dequantize_column(column, values);
            } else {
              kernels_.upcast(spec_.weight_type, gather_column(column, values + width), width,
                              values);
            }
            kernels_.scale_and_downcast(
                spec_.output_type, values, width,
                get_element_ptr(call.output, spec_.output_type, row * width), spec_.scale);
          }
        });
  }

 private:
  void dequantize_column(int64_t column, float* values) const {
    const BlockWeight& weight = spec_.block_weight;
    for (int64_t block = 0, k = 0; k < weight.features; ++block) {
      const float scale = weight.get_scale(block, column),
                  zero_point = weight.get_zero_point(block, column);
      for (const int64_t end = std::min(weight.features, k + weight.block_size); k < end; ++k) {
        values[k] = (weight.get_value(k, column) - zero_point) * scale;
      }
    }
  }

  // Returns the column's elements as a dense row: in place, or else in `staging`.
  const void* gather_column(int64_t column, void* staging) const {
    const int64_t bytes = get_element_size(spec_.weight_type),
                  stride = spec_.strides.feature_stride;
    const std::byte* source = spec_.weight.data() + spec_.strides.get_index(0, column) * bytes;
    if (stride == 1) return source;
    const auto copy = [&]<class Element>(Element* destination) {
      for (int64_t k = 0; k < spec_.features; ++k) {
        destination[k] = reinterpret_cast<const Element*>(source)[k * stride];
      }
    };
    bytes == 4 ? copy(static_cast<uint32_t*>(staging)) : copy(static_cast<uint16_t*>(staging));
    return staging;
  }

  EmbeddingSpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::EmbeddingSpec> onnxopt::make_cpu_kernel(const EmbeddingSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cpu::CpuEmbedding>(spec, node);
}
