// GatherRows on CUDA.
#include "cuda/kernels/tokens/gather_rows_arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

class CudaGatherRows : public Kernel<GatherRowsCall> {
 public:
  CudaGatherRows(const GatherRowsSpec& spec, const NodeInfo& node)
      : program_(spec.signature, node, false) {}

  void run(const RunContext& context, const GatherRowsCall& call) const override {
    GatherRowsArguments arguments{};
    arguments.indices = call.indices;
    arguments.input = call.input;
    arguments.output = call.output;
    arguments.access_bytes = select_access_bytes({call.input, call.output}, {call.row_bytes});
    const int64_t row_size = call.row_bytes / arguments.access_bytes;
    const int64_t access_count = call.index_count * row_size;
    require(access_count <= kMaxFeatures, "one batch item of the output has ",
            call.index_count * call.row_bytes, " bytes, but must have at most ",
            int64_t{kMaxFeatures} * arguments.access_bytes, " on CUDA");
    const int64_t blocks_per_item = ceil_div(access_count, program_.plan().kernels[0].threads);
    arguments.row_size = make_divisor(row_size);
    arguments.blocks_per_item = make_divisor(blocks_per_item);
    arguments.row_count = call.row_count;
    arguments.index_count = call.index_count;
    KernelLauncher(program_, context).launch(0, call.batch * blocks_per_item, &arguments);
  }

 private:
  const Program program_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::GatherRowsSpec> onnxopt::make_cuda_kernel(const GatherRowsSpec& spec,
                                                                      const NodeInfo& node) {
  return std::make_unique<cuda::CudaGatherRows>(spec, node);
}
