// Col2Im on CUDA.
#include "cuda/launcher/factories.h"
#include "cuda/launcher/pointwise.h"

namespace onnxopt::cuda {
namespace {

class CudaCol2Im : public Kernel<Col2ImCall> {
 public:
  CudaCol2Im(const Col2ImSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, false), kernel_(program_.plan(), 0) {}

  void run(const RunContext& context, const Col2ImCall& call) const override {
    const NhwcSizes& sizes = call.sizes;
    Col2ImArguments arguments{{}, make_geometry(sizes)};
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const Matrix input{sizes.batch * sizes.height * sizes.width, spec_.patch_size(),
                       spec_.input_type};
    const Matrix output{sizes.out_pixels(), spec_.channels, spec_.output_type};
    PointwiseArguments& pointwise = arguments.pointwise;
    if (input.rows) pointwise.input = staging.stage_input({call.input, std::nullopt}, input);
    stage_epilogue(staging, spec_.epilogue, call.operands, call.output, output, call.strides.output,
                   pointwise);
    kernel_.launch(launcher, output.rows, &arguments);
    staging.copy_back(pointwise.output, call.output, output);
  }

  StrideSupport get_stride_support() const override { return {.operands = true, .output = true}; }

 private:
  const Col2ImSpec spec_;
  const Program program_;
  const RowKernel kernel_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::Col2ImSpec> onnxopt::make_cuda_kernel(const Col2ImSpec& spec,
                                                                  const NodeInfo& node) {
  return std::make_unique<cuda::CudaCol2Im>(spec, node);
}
