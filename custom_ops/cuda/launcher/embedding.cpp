// Embedding on CUDA. The weight is uploaded as it is stored, at session creation.
#include <bit>

#include "cuda/kernels/tokens/embedding_arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

class CudaEmbedding : public Kernel<EmbeddingCall> {
 public:
  CudaEmbedding(const EmbeddingSpec& spec, const NodeInfo& node)
      : program_(spec.signature, node, false), weight_(program_.upload(spec.weight)) {
    arguments_.weight = weight_.get();
    arguments_.strides = spec.strides;
    arguments_.vocabulary_size = spec.vocabulary_size;
    arguments_.features = spec.features;
    arguments_.blocks_per_row = ceil_div(spec.features, program_.plan().kernels[0].threads);
    arguments_.scale = spec.scale;
    arguments_.is_in_panels = spec.weight_layout == WeightLayout::kPanels;
    if (!is_block_format(spec.format)) return;
    arguments_.log2_block_size = std::countr_zero(uint64_t(spec.block_size));
    arguments_.scale_strides = get_weight_strides(
        WeightLayout::kPanels, spec.block_weight.block_count(), spec.vocabulary_size);
  }

  void run(const RunContext& context, const EmbeddingCall& call) const override {
    EmbeddingArguments arguments = arguments_;
    arguments.indices = call.indices;
    arguments.scales = call.scales;
    arguments.zero_points = call.zero_points;
    arguments.output = call.output;
    KernelLauncher(program_, context).launch(0, call.rows * arguments.blocks_per_row, &arguments);
  }

 private:
  const Program program_;
  const Buffer weight_;
  EmbeddingArguments arguments_{};
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::EmbeddingSpec> onnxopt::make_cuda_kernel(const EmbeddingSpec& spec,
                                                                     const NodeInfo& node) {
  return std::make_unique<cuda::CudaEmbedding>(spec, node);
}
