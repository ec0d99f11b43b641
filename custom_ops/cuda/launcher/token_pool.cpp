// TokenPool on CUDA. Its kernel accesses single elements, so nothing needs staging.
#include "cuda/kernels/tokens/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

class CudaTokenPool : public Kernel<TokenPoolCall> {
 public:
  CudaTokenPool(const TokenPoolSpec& spec, const NodeInfo& node)
      : spec_(spec),
        program_(spec.signature, node, false),
        block_features_(program_.plan().settings.get("block_features", 1, 1024)) {}

  void run(const RunContext& context, const TokenPoolCall& call) const override {
    TokenPoolArguments arguments{};
    arguments.input = call.input;
    arguments.mask = call.mask;
    arguments.index = call.index;
    arguments.output = call.output;
    arguments.row_map = get_pointers(call.row_map);
    arguments.length = call.length;
    arguments.position = call.position;
    arguments.batch_stride = call.batch_stride;
    arguments.row_stride = call.row_stride;
    arguments.mask_batch_stride = call.mask_batch_stride;
    arguments.mask_column_stride = call.mask_column_stride;
    arguments.counted_columns = call.counted_columns;
    arguments.mask_type = static_cast<int32_t>(call.mask_type);
    arguments.features = spec_.features;
    arguments.blocks_per_sequence = ceil_div(spec_.features, block_features_);
    arguments.min_count = spec_.min_count;
    arguments.fill = spec_.fill;
    KernelLauncher launcher(program_, context);
    launcher.launch(0, call.batch * arguments.blocks_per_sequence, &arguments);
  }

 private:
  const TokenPoolSpec spec_;
  const Program program_;
  const int64_t block_features_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::TokenPoolSpec> onnxopt::make_cuda_kernel(const TokenPoolSpec& spec,
                                                                     const NodeInfo& node) {
  return std::make_unique<cuda::CudaTokenPool>(spec, node);
}
