// GroupNorm on CUDA.
#include "cuda/kernels/norm/group_norm_arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/pointwise.h"

namespace onnxopt::cuda {
namespace {

class CudaGroupNorm : public Kernel<GroupNormCall> {
 public:
  CudaGroupNorm(const GroupNormSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, false) {}

  void run(const RunContext& context, const GroupNormCall& call) const override {
    const int64_t channels = spec_.channels, rows = check_pixel_count(call.batch * call.pixels);
    const int64_t split_count = ceil_div(call.pixels, split_pixels_);
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const auto allocate_triples = [&](int64_t count) {
      return static_cast<float*>(staging.allocate_workspace(3 * count * channels * sizeof(float)));
    };
    GroupNormArguments arguments{{},
                                 call.parameters,
                                 call.addend,
                                 call.addend_stride,
                                 allocate_triples(call.batch * split_count),
                                 allocate_triples(call.batch),
                                 int32_t(split_count),
                                 spec_.epsilon};
    PointwiseArguments& pointwise = arguments.pointwise;
    pointwise.pixels = make_divisor(call.pixels);
    const Matrix input{rows, channels, spec_.input_type};
    pointwise.input = staging.stage_input({call.input, std::nullopt}, input);
    pointwise.gaps.input = input.get_gap(call.strides.input);
    const Matrix output{rows, channels, spec_.output_type};
    stage_epilogue(staging, spec_.epilogue, call.operands, call.output, output, call.strides.output,
                   pointwise);
    launcher.launch(moments_kernel_, call.batch * split_count * channel_splits_, &arguments);
    launcher.launch(merge_kernel_, call.batch * spec_.groups, &arguments);
    normalize_kernel_.launch(launcher, rows, &arguments);
    staging.copy_back(pointwise.output, call.output, output);
  }

  StrideSupport get_stride_support() const override {
    return {.input = true, .operands = true, .output = true};
  }

 private:
  const GroupNormSpec spec_;
  const Program program_;
  const RowKernel normalize_kernel_{program_.plan(),
                                    require_kernel(program_.plan(), "onnxopt_group_norm")};
  const size_t moments_kernel_ = require_kernel(program_.plan(), "onnxopt_group_moments");
  const size_t merge_kernel_ = require_kernel(program_.plan(), "onnxopt_group_merge");
  const int64_t channel_splits_ = program_.plan().settings.get("channel_splits", 1, kMaxFeatures);
  const int64_t split_pixels_ = program_.plan().settings.get("split_pixels", 1, kMaxPixels);
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::GroupNormSpec> onnxopt::make_cuda_kernel(const GroupNormSpec& spec,
                                                                     const NodeInfo& node) {
  return std::make_unique<cuda::CudaGroupNorm>(spec, node);
}
