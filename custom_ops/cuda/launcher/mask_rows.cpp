// MaskRows on CUDA.
#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

class CudaMaskRows : public Kernel<MaskRowsCall> {
 public:
  CudaMaskRows(const MaskRowsSpec& spec, const NodeInfo& node)
      : program_(spec.signature, node, false) {}

  void run(const RunContext& context, const MaskRowsCall& call) const override {
    MaskRowsArguments arguments{};
    arguments.input = call.input;
    arguments.mask = call.mask;
    arguments.output = call.output;
    arguments.row_map = get_pointers(call.row_map);
    arguments.input_strides = call.input_strides;
    arguments.mask_strides = call.mask_strides;
    arguments.length = call.length;
    arguments.access_bytes = select_access_bytes({call.input, call.output}, {call.row_bytes});
    arguments.row_size = call.row_bytes / arguments.access_bytes;
    const int64_t blocks_per_sequence =
        ceil_div(call.length * arguments.row_size, program_.plan().kernels[0].threads);
    arguments.blocks_per_sequence = blocks_per_sequence;
    KernelLauncher(program_, context).launch(0, call.batch * blocks_per_sequence, &arguments);
  }

 private:
  const Program program_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::MaskRowsSpec> onnxopt::make_cuda_kernel(const MaskRowsSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cuda::CudaMaskRows>(spec, node);
}
