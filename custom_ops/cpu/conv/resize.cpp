// Resize on the CPU: each output row interpolates two input rows, and then pairs of their pixels.
#include "cpu/conv/nhwc_tensor.h"
#include "cpu/factories.h"

namespace onnxopt::cpu {
namespace {

// An output coordinate along one axis: its two input neighbors, and the weight of `high`.
struct Sample {
  int64_t low, high;
  float fraction;
};

std::vector<Sample> compute_samples(Sampling sampling, int64_t input_size, int64_t output_size) {
  const float scale = float(output_size) / float(input_size);
  std::vector<Sample> samples(output_size);
  for (int64_t i = 0; i < output_size; ++i) {
    float coordinate = float(i) / scale;
    if (sampling == Sampling::kLinear) coordinate = (float(i) + 0.5f) / scale - 0.5f;
    if (sampling == Sampling::kLinearCorners) {
      coordinate = float(i) * float(input_size - 1) / float(std::max<int64_t>(output_size - 1, 1));
    }
    coordinate = std::clamp(coordinate, 0.f, float(input_size - 1));
    const int64_t low = std::min(int64_t(coordinate), input_size - 1);
    samples[i] = {low, std::min(low + 1, input_size - 1), coordinate - float(low)};
  }
  return samples;
}

class CpuResize : public Kernel<SpatialCall> {
 public:
  CpuResize(const ResizeSpec& spec, const NodeInfo& node) : spec_(spec), resources_(node) {}

  void run(const RunContext& context, const SpatialCall& call) const override {
    const NhwcSizes& sizes = call.sizes;
    const NhwcTensor input(context, resources_,
                           {call.input, spec_.input_type, ImageLayout::kChannelsLast,
                            spec_.channels, call.strides.input},
                           sizes);
    const auto y_samples = compute_samples(spec_.sampling, sizes.height, sizes.out_height),
               x_samples = compute_samples(spec_.sampling, sizes.width, sizes.out_width);
    const int64_t output_stride = resolve_stride(call.strides.output, spec_.channels),
                  output_row_length = sizes.out_width * output_stride;
    const bool needs_downcast = spec_.output_type != ElementType::kF32;
    parallel_for_even_ranges(
        context, sizes.batch * sizes.out_height,
        ceil_div(kElementsPerTask, sizes.out_width * spec_.channels),
        [&](int64_t output_row, int64_t end) {
          const FloatWorkspace interpolated_row(context, resources_.arena,
                                                is_linear() ? input.row_length() : 0);
          const FloatWorkspace staging(context, resources_.arena,
                                       needs_downcast ? output_row_length : 0);
          for (; output_row < end; ++output_row) {
            const int64_t batch_index = output_row / sizes.out_height;
            const Sample& y = y_samples[output_row % sizes.out_height];
            const float* src = input.get_row(batch_index, y.low);
            if (is_linear()) {
              resources_.conv_kernels.lerp(src, input.get_row(batch_index, y.high), y.fraction,
                                           input.row_length(), interpolated_row.data());
              src = interpolated_row.data();
            }
            void* dst =
                get_element_ptr(call.output, spec_.output_type, output_row * output_row_length);
            resample_row(src, input.pixel_stride, x_samples,
                         needs_downcast ? staging.data() : static_cast<float*>(dst), output_stride);
            if (needs_downcast) {
              resources_.kernels.downcast(spec_.output_type, staging.data(), output_row_length,
                                          dst);
            }
          }
        });
  }

  StrideSupport get_stride_support() const override {
    return {.input = !is_linear(), .output = spec_.output_type == ElementType::kF32};
  }

 private:
  bool is_linear() const { return spec_.sampling != Sampling::kNearest; }

  void resample_row(const float* src, int64_t src_stride, const std::vector<Sample>& x_samples,
                    float* dst, int64_t dst_stride) const {
    const int64_t channels = spec_.channels;
    for (const Sample& x : x_samples) {
      if (is_linear()) {
        resources_.conv_kernels.lerp(src + x.low * src_stride, src + x.high * src_stride,
                                     x.fraction, channels, dst);
      } else {
        std::copy_n(src + x.low * src_stride, channels, dst);
      }
      dst += dst_stride;
    }
  }

  ResizeSpec spec_;
  ConvResources resources_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::ResizeSpec> onnxopt::make_cpu_kernel(const ResizeSpec& spec,
                                                                 const NodeInfo& node) {
  return std::make_unique<cpu::CpuResize>(spec, node);
}
