// Rotary on CUDA.
#include "cuda/launcher/rotary.h"

#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

class CudaRotary : public Kernel<RotaryCall> {
 public:
  CudaRotary(const RotarySpec& spec, const NodeInfo& node)
      : spec_(spec),
        program_(spec.signature, node, false),
        vector_length_(program_.plan().settings.get("vector_length", 2, kHeadAlignment)) {}

  void run(const RunContext& context, const RotaryCall& call) const override {
    const int64_t width = spec_.output_width();
    require(call.length <= INT32_MAX / width, "length=", call.length, " times the output width ",
            width, " exceeds ", INT32_MAX);
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const Matrix output{call.batch * call.length, width, spec_.output_type};
    RotaryArguments arguments{};
    arguments.input = stage_rotary_operand(staging, call.input, spec_.input_type);
    arguments.cos = stage_rotary_operand(staging, call.cos, spec_.table_type);
    arguments.sin = stage_rotary_operand(staging, call.sin, spec_.table_type);
    if (call.scale) {
      arguments.scale =
          stage_rotary_operand(staging, {call.scale, 0, 0, 1, width}, ElementType::kF32).data;
    }
    arguments.epsilon = spec_.epsilon;
    arguments.output = staging.stage_output(call.output, output);
    arguments.row_map = get_pointers(call.row_map);
    arguments.length = call.length;
    arguments.offset = spec_.offset;
    arguments.vectors_per_row = width / vector_length_;
    arguments.blocks_per_sequence =
        ceil_div(call.length * arguments.vectors_per_row, program_.plan().kernels[0].threads);
    launcher.launch(0, call.batch * arguments.blocks_per_sequence, &arguments);
    staging.copy_back(arguments.output, call.output, output);
  }

 private:
  const RotarySpec spec_;
  const Program program_;
  const int64_t vector_length_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::RotarySpec> onnxopt::make_cuda_kernel(const RotarySpec& spec,
                                                                  const NodeInfo& node) {
  return std::make_unique<cuda::CudaRotary>(spec, node);
}
