// The quantizer of affine8. A dynamic scale is computed and used on the device, so the host never
// waits for it, and a CUDA graph can replay the node.
#include <algorithm>

#include "cuda/kernels/common/affine_arguments.h"
#include "cuda/launcher/nhwc.h"
#include "cuda/launcher/quantized_weight.h"

namespace onnxopt::cuda {
namespace {

constexpr int kMinMeasuredElementsPerThread = 16;

class AffineQuantizer : public Quantizer {
 public:
  AffineQuantizer(const Program& program, const QuantizedWeight& weight, int gemm_count,
                  InputQuantization quantization)
      : program_(program),
        features_(weight.layout.features),
        quantization_(quantization),
        has_zero_points_(weight.zero_points),
        quantize_(program.plan(), require_kernel(program.plan(), kQuantizeKernel)),
        sum_windows_(RowKernel::find(program.plan(), "onnxopt_sum_windows")) {
    if (!quantization.scale) measure_ = require_kernel(program.plan(), kMeasureKernel);
    const QuantizedLayout& layout = weight.layout;
    std::vector<int32_t> sums(layout.panel_count() * kPanelWidth), zero_points(sums.size());
    const auto* const values = static_cast<const int8_t*>(weight.values);
    for (size_t column = 0; column < sums.size(); ++column) {
      if (has_zero_points_) zero_points[column] = weight.zero_points[column] - kInt8Offset;
      for (int64_t tap = 0; tap < layout.taps; ++tap) {
        for (int64_t feature = 0; feature < features_; ++feature) {
          sums[column] +=
              values[get_byte_index(layout, tap, feature, column)] - zero_points[column];
        }
      }
    }
    const auto upload = [&](int index, const void* panels) {
      columns_.upload(program, index, panels, layout.panel_count(), gemm_count);
    };
    upload(kColumnScaleIndex, weight.scales);
    upload(kColumnSumIndex, sums.data());
    if (has_zero_points_) upload(kColumnZeroPointIndex, zero_points.data());
  }

  void quantize_rows(KernelLauncher& launcher, GemmArguments& gemm) const override {
    launch_kernels(launcher, gemm.rows, gemm.rows, {}, gemm);
  }

  // The GEMM's loaders fill the padding with zeros, so the copy holds it as zero points instead.
  void quantize_images(KernelLauncher& launcher, NhwcSizes& sizes,
                       GemmArguments& gemm) const override {
    NhwcSizes copy = sizes;
    copy.out_height = sizes.pad_top + sizes.height + sizes.pad_bottom;
    copy.out_width = sizes.pad_left + sizes.width + sizes.pad_right;
    const Geometry geometry = make_geometry(copy);
    launch_kernels(launcher, sizes.batch * sizes.height * sizes.width, copy.out_pixels(), geometry,
                   gemm);
    sizes = {sizes.batch,
             copy.out_height,
             copy.out_width,
             sizes.out_height,
             sizes.out_width,
             0,
             0,
             0,
             0};
    if (!sum_windows_) return;
    SpatialArguments arguments{gemm.row_sums, allocate<int32_t>(launcher, gemm.rows),
                               make_geometry(sizes), gemm.rows};
    sum_windows_->launch(launcher, gemm.rows, &arguments);
    gemm.row_sums = static_cast<const int32_t*>(arguments.output);
  }

 private:
  template <class Value>
  static Value* allocate(KernelLauncher& launcher, int64_t count) {
    return static_cast<Value*>(launcher.staging().allocate_workspace(count * sizeof(Value)));
  }

  void launch_kernels(KernelLauncher& launcher, int64_t input_rows, int64_t output_rows,
                      const Geometry& geometry, GemmArguments& gemm) const {
    AffineArguments arguments{};
    arguments.input = gemm.input;
    gemm.input = arguments.output =
        allocate<uint8_t>(launcher, output_rows * align_to_vector(features_));
    arguments.rows = output_rows;
    arguments.row_limit = gemm.row_limit;
    arguments.geometry = geometry;
    arguments.quantization = quantization_;
    gemm.input_quantization = arguments.gemm_quantization =
        allocate<InputQuantization>(launcher, 1);
    if (has_zero_points_)
      gemm.row_sums = arguments.row_sums = allocate<int32_t>(launcher, output_rows);
    columns_.bind(gemm);
    if (measure_) {
      if (gemm.row_limit.row_count)
        throw Error("a node with a dynamic input scale cannot run on packed rows");
      // Each block of the next kernel reads all the partial ranges, one in each thread.
      const int64_t threads = program_.plan().kernels[*measure_].threads;
      arguments.element_count = input_rows * features_;
      arguments.partial_count = std::clamp<int64_t>(
          ceil_div(arguments.element_count, threads * kMinMeasuredElementsPerThread), 1,
          std::min<int64_t>(threads, 4 * program_.device().sm_count()));
      arguments.partial_ranges = allocate<ValueRange>(launcher, arguments.partial_count);
      launcher.launch(*measure_, arguments.partial_count, &arguments);
    }
    quantize_.launch(launcher, output_rows, &arguments);
  }

  const Program& program_;
  const int64_t features_;
  const InputQuantization quantization_;
  const bool has_zero_points_;
  const RowKernel quantize_;
  const std::optional<RowKernel> sum_windows_;
  std::optional<size_t> measure_;
  ColumnOperands columns_;
};

}  // namespace

std::unique_ptr<Quantizer> make_affine_quantizer(const Program& program,
                                                 const QuantizedWeight& weight, int gemm_count,
                                                 InputQuantization quantization) {
  return std::make_unique<AffineQuantizer>(program, weight, gemm_count, quantization);
}

}  // namespace onnxopt::cuda
