#include "cuda/launcher/quantizer.h"

#include "cuda/launcher/nhwc.h"

namespace onnxopt::cuda {
namespace {

// e4m3 has a scale for each row or image, and int8 for each vector of a row or pixel.
class AbsmaxQuantizer : public Quantizer {
 public:
  AbsmaxQuantizer(const Program& program, const QuantizedWeight& weight, int gemm_count)
      : program_(program),
        has_block_scales_(weight.layout.format == Format::kInt8),
        pitch_(align_to_vector(weight.layout.groups * weight.layout.features)),
        kernel_(require_kernel(program.plan(), kQuantizeKernel)),
        row_kernel_(program.plan(), kernel_) {
    const QuantizedLayout& layout = weight.layout;
    smoothing_scales_ = program.upload(
        std::as_bytes(std::span(weight.smoothing_scales, layout.groups * layout.features)));
    if (has_block_scales_) return;  // the weight's scales are packed with it
    columns_.upload(program, kColumnScaleIndex, weight.scales, layout.panel_count(), gemm_count);
  }

  void quantize_rows(KernelLauncher& launcher, GemmArguments& gemm) const override {
    launch_on_rows(launcher, gemm.rows, gemm);
  }

  void quantize_images(KernelLauncher& launcher, NhwcSizes& sizes,
                       GemmArguments& gemm) const override {
    const int64_t batch = sizes.batch, pixels = sizes.height * sizes.width;
    if (has_block_scales_) return launch_on_rows(launcher, batch * pixels, gemm);
    const Plan& plan = program_.plan();
    const int64_t threads = plan.kernels[kernel_].threads;
    QuantizeArguments arguments = redirect_input(launcher, batch * pixels, batch, gemm);
    arguments.rows = pixels;
    arguments.split_count =
        std::min({threads, ceil_div(pixels * pitch_, kQuantizeVectorSize * threads),
                  ceil_div(8 * program_.device().sm_count(), batch)});
    const int64_t blocks = batch * arguments.split_count;
    arguments.partial_absmax =
        static_cast<float*>(launcher.staging().allocate_workspace(blocks * sizeof(float)));
    gemm.rows_per_scale = make_divisor(gemm.rows / batch);
    launcher.launch(require_kernel(plan, kMeasureKernel), blocks, &arguments);
    launcher.launch(kernel_, blocks, &arguments);
  }

 private:
  void launch_on_rows(KernelLauncher& launcher, int64_t rows, GemmArguments& gemm) const {
    const int64_t scale_count = has_block_scales_ ? rows * pitch_ / kVectorBytes : rows;
    QuantizeArguments arguments = redirect_input(launcher, rows, scale_count, gemm);
    arguments.rows = rows;
    arguments.row_limit = gemm.row_limit;
    gemm.rows_per_scale = make_divisor(1);
    row_kernel_.launch(launcher, rows, &arguments);
  }

  QuantizeArguments redirect_input(KernelLauncher& launcher, int64_t rows, int64_t scale_count,
                                   GemmArguments& gemm) const {
    QuantizeArguments arguments{};
    arguments.input = gemm.input;
    arguments.smoothing_scales = smoothing_scales_.get();
    gemm.input = arguments.output = launcher.staging().allocate_workspace(rows * pitch_);
    gemm.row_scales = arguments.scales =
        static_cast<float*>(launcher.staging().allocate_workspace(scale_count * sizeof(float)));
    columns_.bind(gemm);
    return arguments;
  }

  const Program& program_;
  const bool has_block_scales_;
  const int64_t pitch_;
  const size_t kernel_;
  const RowKernel row_kernel_;
  Buffer smoothing_scales_;
  ColumnOperands columns_;
};

}  // namespace

bool has_quantize_kernel(const std::string& signature, const NodeInfo& node) {
  const Device device(node.get_arena().get_device_id());
  const Plan plan = find_plan(signature, device.arch(), device.sm_count());
  return find_kernel(plan, kQuantizeKernel).has_value();
}

void ColumnOperands::upload(const Program& program, int operand_index, const void* panels,
                            int64_t panel_count, int gemm_count) {
  constexpr int kPanelBytes = kPanelWidth * 4;
  for (int gemm_index = 0; gemm_index < gemm_count; ++gemm_index) {
    std::vector<std::byte> bytes;
    for (int64_t panel = gemm_index; panel < panel_count; panel += gemm_count) {
      const std::byte* first = static_cast<const std::byte*>(panels) + panel * kPanelBytes;
      bytes.insert(bytes.end(), first, first + kPanelBytes);
    }
    buffers_.emplace_back(operand_index + gemm_index, program.upload(bytes));
  }
}

void ColumnOperands::bind(GemmArguments& gemm) const {
  for (const auto& [index, buffer] : buffers_) gemm.operands[index] = buffer.get();
}

std::unique_ptr<Quantizer> make_absmax_quantizer(const Program& program,
                                                 const QuantizedWeight& weight, int gemm_count) {
  return std::make_unique<AbsmaxQuantizer>(program, weight, gemm_count);
}

}  // namespace onnxopt::cuda
