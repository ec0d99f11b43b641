#include "cuda/launcher/input_norm.h"

#include "cuda/launcher/nhwc.h"

namespace onnxopt::cuda {

InputNormalizer::InputNormalizer(const Program& program, const LinearSpec& spec,
                                 const NodeInfo& node)
    : features_(spec.in_features),
      output_type_(spec.weight_type),
      epsilon_(spec.epsilon),
      kernel_(require_kernel(program.plan(), "onnxopt_input_norm")),
      block_rows_(program.plan().kernels[kernel_].settings.get("block_rows", 1, 32)) {
  std::vector<std::byte> bytes(features_ * (spec.input_norm == InputNorm::kLayer ? 2 : 1) *
                               sizeof(float));
  node.download(bytes.data(), spec.norm_parameters, bytes.size());
  parameters_ = program.upload(bytes);
}

void InputNormalizer::bind(GemmArguments& gemm) const {
  gemm.norm_parameters = parameters_.get();
  gemm.epsilon = epsilon_;
}

void InputNormalizer::normalize_rows(KernelLauncher& launcher, int64_t pitch_bytes,
                                     GemmArguments& gemm) const {
  const Matrix output{gemm.rows, features_, output_type_};
  NormArguments arguments{};
  arguments.terms[0].data = gemm.input;
  arguments.scale = parameters_.get();
  arguments.bias = static_cast<const float*>(parameters_.get()) + features_;
  arguments.output = launcher.staging().allocate_workspace(output.rows * output.row_bytes());
  arguments.rows = output.rows;
  arguments.row_limit = gemm.row_limit;
  arguments.epsilon = epsilon_;
  launcher.launch(kernel_, ceil_div(output.rows, block_rows_), &arguments);
  gemm.input =
      launcher.staging().stage_input({arguments.output, std::nullopt}, output, pitch_bytes);
}

}  // namespace onnxopt::cuda
