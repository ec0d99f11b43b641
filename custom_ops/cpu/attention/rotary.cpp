// Rotary on the CPU.
#include "cpu/attention/row_rotator.h"
#include "cpu/factories.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

class CpuRotary : public Kernel<RotaryCall> {
 public:
  CpuRotary(const RotarySpec& spec, const NodeInfo& node)
      : spec_(spec), kernels_(select_base_kernels()), arena_(node.get_arena()) {}

  void run(const RunContext& context, const RotaryCall& call) const override {
    const int64_t row_count = call.row_map ? *call.row_map->row_count() : call.batch * call.length;
    const int64_t grain_size = ceil_div(kElementsPerTask, spec_.output_width());
    parallel_for_even_ranges(context, row_count, grain_size, [&](int64_t begin, int64_t end) {
      rotate_rows(context, call, begin, end);
    });
  }

 private:
  void rotate_rows(const RunContext& context, const RotaryCall& call, int64_t begin,
                   int64_t end) const {
    const RowRotator rotator(spec_, kernels_, call.scale, context, arena_);
    for (int64_t row = begin; row < end; ++row) {
      const auto [sequence, position] = locate_row(call, row);
      const int64_t index =
          call.row_map ? row * call.input.width : call.input.get_index(sequence, position);
      rotator.rotate(
          get_element_ptr(call.input.data, spec_.input_type, index + spec_.offset),
          get_element_ptr(call.cos.data, spec_.table_type, call.cos.get_index(sequence, position)),
          get_element_ptr(call.sin.data, spec_.table_type, call.sin.get_index(sequence, position)),
          get_element_ptr(call.output, spec_.output_type, row * spec_.output_width()),
          spec_.head_size);
    }
  }

  // The sequence and the position of an output row.
  static std::pair<int64_t, int64_t> locate_row(const RotaryCall& call, int64_t row) {
    if (!call.row_map) return {row / call.length, row % call.length};
    const int32_t* offsets = call.row_map->offsets;
    const int64_t sequence = std::upper_bound(offsets, offsets + call.batch, row) - offsets - 1;
    return {sequence, call.row_map->starts[sequence] + row - offsets[sequence]};
  }

  const RotarySpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::RotarySpec> onnxopt::make_cpu_kernel(const RotarySpec& spec,
                                                                 const NodeInfo& node) {
  return std::make_unique<cpu::CpuRotary>(spec, node);
}
