// Pool and Resize on CUDA.
#include <algorithm>

#include "cuda/launcher/factories.h"
#include "cuda/launcher/nhwc.h"

namespace onnxopt::cuda {
namespace {

// Stages the input and the output, and leaves the launches to its subclass.
class ResamplingKernel : public Kernel<SpatialCall> {
 public:
  template <class Spec>
  ResamplingKernel(const Spec& spec, const NodeInfo& node)
      : channels_(spec.channels),
        input_type_(spec.input_type),
        output_type_(spec.output_type),
        program_(spec.signature, node, false) {}

  void run(const RunContext& context, const SpatialCall& call) const final {
    const NhwcSizes& sizes = call.sizes;
    const Geometry geometry = make_geometry(sizes);
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const Matrix input{sizes.batch * sizes.height * sizes.width, channels_, input_type_};
    const Matrix output{sizes.out_pixels(), channels_, output_type_};
    SpatialArguments arguments{staging.stage_input({call.input, std::nullopt}, input),
                               staging.stage_output(call.output, output),
                               geometry,
                               int32_t(output.rows),
                               input.get_gap(call.strides.input),
                               output.get_gap(call.strides.output)};
    launch(launcher, arguments);
    staging.copy_back(arguments.output, call.output, output);
  }

 protected:
  virtual void launch(KernelLauncher& launcher, SpatialArguments& arguments) const = 0;

  const int64_t channels_;
  const ElementType input_type_, output_type_;
  const Program program_;
};

class PerPixelKernel : public ResamplingKernel {
 public:
  using ResamplingKernel::ResamplingKernel;

  StrideSupport get_stride_support() const override { return {.input = true, .output = true}; }

 private:
  void launch(KernelLauncher& launcher, SpatialArguments& arguments) const override {
    kernel_.launch(launcher, arguments.out_pixels, &arguments);
  }

  const RowKernel kernel_{program_.plan(), 0};
};

// Where one block per image would leave most of the GPU idle, the reduction takes two passes.
class GlobalPoolKernel : public ResamplingKernel {
 public:
  GlobalPoolKernel(const PoolSpec& spec, const NodeInfo& node)
      : ResamplingKernel(spec, node),
        channel_splits_(program_.plan().settings.get("slices", 1, kMaxFeatures)),
        block_pixels_(program_.plan().settings.get("block_pixels", 1, kMaxPixels)) {
    if (program_.plan().kernels.size() != kKernelCount) {
      throw Error("the launch plan has " + std::to_string(program_.plan().kernels.size()) +
                  " kernels, but a global pool requires " + std::to_string(kKernelCount) + "; " +
                  kCompileHint);
    }
  }

 private:
  enum { kSinglePass, kPartialReduction, kFinalReduction, kKernelCount };

  void launch(KernelLauncher& launcher, SpatialArguments& spatial) const override {
    const int32_t pixels = spatial.geometry.height * spatial.geometry.width;
    const int64_t blocks = spatial.out_pixels * channel_splits_;
    const int64_t requested_splits = std::min(ceil_div(4 * program_.device().sm_count(), blocks),
                                              ceil_div(pixels, block_pixels_));
    GlobalPoolArguments arguments{
        spatial.input, spatial.output, pixels, 1, pixels, float(std::max(pixels, 1))};
    if (requested_splits <= 4) return launcher.launch(kSinglePass, blocks, &arguments);

    const int32_t pixels_per_split = ceil_div(pixels, requested_splits),
                  split_count = ceil_div(pixels, pixels_per_split);
    void* partials = launcher.staging().allocate_workspace(spatial.out_pixels * channels_ *
                                                           split_count * sizeof(float));
    arguments = {spatial.input, partials, pixels, split_count, pixels_per_split, 1};
    launcher.launch(kPartialReduction, blocks * split_count, &arguments);
    arguments = {partials, spatial.output, split_count, 1, split_count, float(pixels)};
    launcher.launch(kFinalReduction, blocks, &arguments);
  }

  const int64_t channel_splits_;  // one block each
  const int64_t block_pixels_;    // that a block loads at once
};

}  // namespace
}  // namespace onnxopt::cuda

namespace onnxopt {

KernelPtr<PoolSpec> make_cuda_kernel(const PoolSpec& spec, const NodeInfo& node) {
  if (spec.is_global()) return std::make_unique<cuda::GlobalPoolKernel>(spec, node);
  return std::make_unique<cuda::PerPixelKernel>(spec, node);
}

KernelPtr<ResizeSpec> make_cuda_kernel(const ResizeSpec& spec, const NodeInfo& node) {
  return std::make_unique<cuda::PerPixelKernel>(spec, node);
}

}  // namespace onnxopt
