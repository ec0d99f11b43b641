// Pointwise on the CPU: applies the epilogue ops to blocks of pixels that fit in L1.
#include "cpu/conv/nhwc_tensor.h"
#include "cpu/factories.h"
#include "cpu/operands.h"
#include "cpu/packed_rows.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kBlockElements = 4096;
// An NCHW tensor is read or written in contiguous segments of at least this many pixels.
constexpr int64_t kMinTransposePixels = 128;

class CpuPointwise : public Kernel<PointwiseCall> {
 public:
  CpuPointwise(const PointwiseSpec& spec, const NodeInfo& node)
      : spec_(spec),
        resources_(node),
        block_channels_(std::min(spec.channels, spec.input_layout == spec.output_layout
                                                    ? kBlockElements
                                                    : kBlockElements / kMinTransposePixels)),
        block_pixels_(kBlockElements / round_up_to_panel(block_channels_)) {}

  void run(const RunContext& context, const PointwiseCall& call) const override {
    const bool has_float32_side =
        spec_.input_type == ElementType::kF32 || spec_.output_type == ElementType::kF32;
    if (spec_.epilogue.empty() && spec_.input_layout == spec_.output_layout && has_float32_side &&
        !call.strides.input && !call.strides.output) {
      return run_cast(context, call);
    }
    const int64_t channels = spec_.channels,
                  blocks_per_sample = ceil_div(call.pixels, block_pixels_);
    const BoundEpilogue epilogue(context, resources_.arena, spec_.epilogue, call.operands,
                                 {call.output, channels, spec_.output_type},
                                 call.batch * call.pixels, call.strides.output);
    const int64_t grain_size = ceil_div(
        kElementsPerTask, std::min(block_pixels_, call.pixels) * round_up_to_panel(channels));
    parallel_for_even_ranges(
        context, call.batch * blocks_per_sample, grain_size, [&](int64_t block, int64_t end) {
          for (; block < end; ++block) {
            const int64_t batch_index = block / blocks_per_sample,
                          pixel = block % blocks_per_sample * block_pixels_;
            for (int64_t channel = 0; channel < channels; channel += block_channels_) {
              const Region region{batch_index * call.pixels + pixel, channel,
                                  int(std::min(block_pixels_, call.pixels - pixel)),
                                  int(std::min(block_channels_, channels - channel))};
              run_block(call, epilogue, region,
                        (batch_index * channels + channel) * call.pixels + pixel);
            }
          }
        });
  }

  StrideSupport get_stride_support() const override {
    return {.input = spec_.input_layout == ImageLayout::kChannelsLast,
            .operands = true,
            .output = spec_.output_layout == ImageLayout::kChannelsLast};
  }

 private:
  // A plain cast ignores the rows, which may be much shorter than a vector.
  void run_cast(const RunContext& context, const PointwiseCall& call) const {
    const int64_t count = call.batch * call.pixels * spec_.channels;
    parallel_for_even_ranges(context, count, 4 * kElementsPerTask, [&](int64_t begin, int64_t end) {
      const void* input = get_element_ptr(call.input, spec_.input_type, begin);
      void* output = get_element_ptr(call.output, spec_.output_type, begin);
      if (spec_.output_type == ElementType::kF32) {
        resources_.kernels.upcast(spec_.input_type, input, end - begin,
                                  static_cast<float*>(output));
      } else {
        resources_.kernels.downcast(spec_.output_type, static_cast<const float*>(input),
                                    end - begin, output);
      }
    });
  }

  // `nchw_offset` is the index of the block's first element in the input or output that is NCHW.
  void run_block(const PointwiseCall& call, const Epilogue& epilogue, const Region& region,
                 int64_t nchw_offset) const {
    const BaseKernels& kernels = resources_.kernels;
    const int64_t stride = resolve_stride(call.strides.input, spec_.channels),
                  nhwc_offset = region.row * stride + region.column;
    const ElementType type = spec_.input_type;
    const bool is_input_nchw = spec_.input_layout == ImageLayout::kChannelsFirst,
               is_output_nchw = spec_.output_layout == ImageLayout::kChannelsFirst;
    const MatrixView input = is_input_nchw
                                 ? MatrixView{get_element_ptr(call.input, type, nchw_offset), type,
                                              call.pixels, region.columns, region.rows}
                                 : MatrixView{get_element_ptr(call.input, type, nhwc_offset), type,
                                              stride, region.rows, region.columns};
    if (spec_.epilogue.empty() && is_output_nchw) return store_nchw(call, input, nchw_offset);
    if (spec_.epilogue.empty() && is_input_nchw && spec_.output_type == ElementType::kF32) {
      const int64_t output_offset = region.row * epilogue.output.stride + region.column;
      return kernels.transpose(input, static_cast<float*>(call.output) + output_offset,
                               epilogue.output.stride);
    }

    alignas(kCacheLineBytes) float acc[kBlockElements + kEpiloguePadding];
    const int64_t width = round_up_to_panel(region.columns);
    if (width > region.columns) std::fill_n(acc, region.rows * width, 0.f);
    if (is_input_nchw) {
      kernels.transpose(input, acc, width);
    } else if (width == stride && width == region.columns) {
      kernels.upcast(type, input.data, region.rows * width, acc);
    } else {
      for (int64_t row = 0; row < region.rows; ++row) {
        kernels.upcast(type, get_element_ptr(input.data, type, row * stride), region.columns,
                       acc + row * width);
      }
    }
    if (!is_output_nchw) return kernels.apply_epilogue(epilogue, 0, region, acc);
    Epilogue in_place = epilogue;
    in_place.output = make_region_output(acc, width, region);
    kernels.apply_epilogue(in_place, 0, region, acc);
    store_nchw(call, {acc, ElementType::kF32, width, region.rows, region.columns}, nchw_offset);
  }

  void store_nchw(const PointwiseCall& call, const MatrixView& block, int64_t nchw_offset) const {
    const ElementType type = spec_.output_type;
    if (type == ElementType::kF32) {
      return resources_.kernels.transpose(block, static_cast<float*>(call.output) + nchw_offset,
                                          call.pixels);
    }
    alignas(kCacheLineBytes) float transposed[kBlockElements];
    resources_.kernels.transpose(block, transposed, block.rows);
    for (int64_t channel = 0; channel < block.columns; ++channel) {
      resources_.kernels.downcast(
          type, transposed + channel * block.rows, block.rows,
          get_element_ptr(call.output, type, nchw_offset + channel * call.pixels));
    }
  }

  PointwiseSpec spec_;
  ConvResources resources_;
  int64_t block_channels_, block_pixels_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::PointwiseSpec> onnxopt::make_cpu_kernel(const PointwiseSpec& spec,
                                                                    const NodeInfo& node) {
  return cpu::limit_to_packed_rows<&PointwiseCall::pixels, PointwiseCall>(
      std::make_unique<cpu::CpuPointwise>(spec, node));
}
