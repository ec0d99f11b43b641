// Pool on the CPU.
#include "cpu/conv/depthwise.h"
#include "cpu/factories.h"

namespace onnxopt::cpu {
namespace {

class CpuPool : public Kernel<SpatialCall> {
 public:
  CpuPool(const PoolSpec& spec, const NodeInfo& node)
      : spec_(spec),
        resources_(node),
        reduction_(spec.kind == PoolKind::kMax || spec.kind == PoolKind::kGlobalMax
                       ? Reduction::kMax
                       : Reduction::kSum) {}

  void run(const RunContext& context, const SpatialCall& call) const override {
    if (spec_.is_global()) {
      const int64_t pixels = call.sizes.height * call.sizes.width;
      if (pixels == 0) return store_identity(call);
      return reduce_globally(context, call, call.input, spec_.input_type, pixels, 1.f / pixels);
    }
    const NhwcTensor input(context, resources_,
                           {call.input, spec_.input_type, ImageLayout::kChannelsLast,
                            spec_.channels, call.strides.input},
                           call.sizes);
    const DepthwiseParams params{.window = spec_.window,
                                 .reduction = reduction_,
                                 .channels = spec_.channels,
                                 .count_include_pad = spec_.kind == PoolKind::kPaddedAverage};
    run_depthwise(
        context, resources_, params, input,
        {nullptr,
         0,
         {},
         {call.output, resolve_stride(call.strides.output, spec_.channels), spec_.output_type}});
  }

  StrideSupport get_stride_support() const override {
    return {.input = !spec_.is_global(), .output = !spec_.is_global()};
  }

 private:
  // What onnxruntime's ReduceMax and ReduceMean give for an empty image.
  void store_identity(const SpatialCall& call) const {
    const std::vector<float> values(count_elements({call.sizes.batch, spec_.channels}),
                                    reduction_ == Reduction::kMax ? -__builtin_inff() : 0.f);
    resources_.kernels.downcast(spec_.output_type, values.data(), values.size(), call.output);
  }

  // Reduces blocks of pixels and then, recursively, their results, which keeps large sums accurate.
  void reduce_globally(const RunContext& context, const SpatialCall& call, const void* input,
                       ElementType type, int64_t pixels, float scale) const {
    constexpr int64_t kBlockPixels = 64, kBlockChannels = 256;
    const int64_t channels = spec_.channels, channel_blocks = ceil_div(channels, kBlockChannels);
    const EvenPartition blocks(pixels, ceil_div(pixels, kBlockPixels));
    const int64_t partial_count = call.sizes.batch * blocks.part_count();
    const FloatWorkspace partials(context, resources_.arena, partial_count * channels);
    const int64_t grain_size =
        ceil_div(2 * kElementsPerTask, blocks.size(0) * std::min(channels, kBlockChannels));
    parallel_for_even_ranges(
        context, partial_count * channel_blocks, grain_size, [&](int64_t index, int64_t end) {
          for (; index < end; ++index) {
            const int64_t partial = index / channel_blocks,
                          channel = index % channel_blocks * kBlockChannels;
            const int64_t block = partial % blocks.part_count();
            const int64_t pixel = partial / blocks.part_count() * pixels + blocks.begin(block);
            const MatrixView matrix{get_element_ptr(input, type, pixel * channels + channel), type,
                                    channels, blocks.size(block),
                                    std::min(kBlockChannels, channels - channel)};
            resources_.conv_kernels.reduce_rows(reduction_, matrix,
                                                blocks.part_count() == 1 ? scale : 1,
                                                partials.data() + partial * channels + channel);
          }
        });
    if (blocks.part_count() > 1) {
      return reduce_globally(context, call, partials.data(), ElementType::kF32, blocks.part_count(),
                             scale);
    }
    resources_.kernels.downcast(spec_.output_type, partials.data(), partial_count * channels,
                                call.output);
  }

  PoolSpec spec_;
  ConvResources resources_;
  Reduction reduction_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::PoolSpec> onnxopt::make_cpu_kernel(const PoolSpec& spec,
                                                               const NodeInfo& node) {
  return std::make_unique<cpu::CpuPool>(spec, node);
}
