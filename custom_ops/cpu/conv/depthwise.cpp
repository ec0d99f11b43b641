#include "cpu/conv/depthwise.h"

#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

// Keeps the accumulators in L1 until apply_epilogue reads them.
constexpr int64_t kChunkElements = 4096;
constexpr int64_t kMaxChunkPixels = 128;

// Counts the taps of an undilated window at `start` that lie in [low, high).
int64_t count_taps_within(const WindowAxis& axis, int64_t start, int64_t low, int64_t high) {
  return std::min(start + axis.size, high) - std::max(start, low);
}

// Splits each output row into chunks of pixels.
class DepthwiseRunner {
 public:
  DepthwiseRunner(const ConvResources& resources, const DepthwiseParams& params,
                  const NhwcTensor& input, const Epilogue& epilogue)
      : resources_(resources),
        params_(params),
        input_(input),
        sizes_(input.sizes),
        epilogue_(epilogue),
        register_epilogue_(params.channels < kPanelWidth ? RegisterEpilogue{}
                                                         : extract_register_epilogue(epilogue)),
        padded_channels_(round_up_to_panel(params.channels)) {
    const int64_t max_pixels = register_epilogue_.is_complete
                                   ? kMaxChunkPixels
                                   : std::min(kMaxChunkPixels, kChunkElements / padded_channels_);
    const int tile_width = resources.conv_kernels.depthwise_tile_width;
    chunk_pixels_ =
        std::min(sizes_.out_width, std::max<int64_t>(1, max_pixels / tile_width) * tile_width);
    chunks_per_row_ = ceil_div(sizes_.out_width, chunk_pixels_);
    kernel_ = select_kernel();
  }

  int64_t chunk_count() const { return sizes_.batch * sizes_.out_height * chunks_per_row_; }
  int64_t chunk_macs() const {
    return chunk_pixels_ * padded_channels_ * params_.window.taps() * params_.pass_count;
  }
  int64_t acc_size() const {
    return register_epilogue_.is_complete ? 0 : chunk_pixels_ * padded_channels_ + kEpiloguePadding;
  }

  void run_chunk(int64_t chunk, float* acc) const {
    const int64_t output_row = chunk / chunks_per_row_, x = chunk % chunks_per_row_ * chunk_pixels_;
    const int64_t top = output_row % sizes_.out_height * height_axis().stride - sizes_.pad_top;
    const int64_t row = output_row * sizes_.out_width + x, stride = epilogue_.output.stride;
    DepthwiseArgs args = make_args(output_row / sizes_.out_height, top, x);
    float average_scales[kMaxChunkPixels];
    if (params_.reduction == Reduction::kSum) {
      compute_average_scales(top, x, args.pixel_count, average_scales);
    }
    args.average_scales = average_scales;
    args.epilogue = offset_addends(register_epilogue_, row, 0);
    args.dst = acc ? acc : static_cast<float*>(epilogue_.output.data) + row * stride;
    args.dst_stride = acc ? padded_channels_ : stride;
    const int64_t element_bytes = get_element_size(epilogue_.output.type);
    args.next_output =
        uintptr_t(epilogue_.output.data) + (row + args.pixel_count) * stride * element_bytes;
    args.prefetch_increment =
        stride == args.channels && !SerialScope::is_active() ? kPanelWidth * element_bytes : 0;
    kernel_(args);
    if (acc) {
      resources_.kernels.apply_epilogue(epilogue_, register_epilogue_.op_count,
                                        {row, 0, int(args.pixel_count), int(args.channels)}, acc);
    }
  }

 private:
  const WindowAxis& height_axis() const { return params_.window.axes[0]; }
  const WindowAxis& width_axis() const { return params_.window.axes[1]; }

  using Microkernel = void (*)(const DepthwiseArgs&);
  Microkernel select_kernel() const {
    const bool can_unroll = params_.weights && params_.pass_count == 1 &&
                            width_axis().dilation == 1 && height_axis().size == width_axis().size;
    for (int i = 0; can_unroll && i < kUnrolledWindowCount; ++i) {
      const auto [size, stride] = kUnrolledWindows[i];
      if (size == width_axis().size && stride == width_axis().stride)
        return resources_.conv_kernels.unrolled_depthwise[i];
    }
    return resources_.conv_kernels.depthwise[int(params_.reduction)];
  }

  DepthwiseArgs make_args(int64_t batch_index, int64_t top, int64_t x) const {
    const int64_t first =
        std::min<int64_t>(height_axis().size, ceil_div(-top, height_axis().dilation));
    const int64_t end = std::min<int64_t>(height_axis().size,
                                          ceil_div(sizes_.height - top, height_axis().dilation));
    const int64_t input_stride = input_.pixel_stride;
    DepthwiseArgs args{};
    args.zeros = params_.zeros;
    args.window_rows = std::max<int64_t>(end - first, 0);
    args.input = input_.get_row(batch_index,
                                args.window_rows > 0 ? top + first * height_axis().dilation : 0);
    args.row_length = input_.row_length();
    args.row_stride = height_axis().dilation * args.row_length;
    args.first_offset = (x * width_axis().stride - sizes_.pad_left) * input_stride;
    args.pixel_count = std::min(chunk_pixels_, sizes_.out_width - x);
    args.pixel_stride = width_axis().stride * input_stride;
    args.window_columns = width_axis().size;
    args.tap_stride = width_axis().dilation * input_stride;
    args.channels = params_.channels;
    args.input_pass_stride = input_.channels > args.channels ? args.channels : 0;
    args.pass_count = params_.pass_count;
    if (params_.weights) {
      args.weights = params_.weights + first * args.window_columns * kPanelWidth;
      args.weight_pass_stride = params_.window.taps() * kPanelWidth;
    }
    return args;
  }

  void compute_average_scales(int64_t top, int64_t x, int64_t pixels, float* average_scales) const {
    const int pad_multiplier = params_.count_include_pad;
    const int64_t window_rows =
        count_taps_within(height_axis(), top, -pad_multiplier * sizes_.pad_top,
                          sizes_.height + pad_multiplier * sizes_.pad_bottom);
    for (int64_t i = 0; i < pixels; ++i) {
      const int64_t left = (x + i) * width_axis().stride - sizes_.pad_left;
      average_scales[i] =
          1.f /
          (window_rows * count_taps_within(width_axis(), left, -pad_multiplier * sizes_.pad_left,
                                           sizes_.width + pad_multiplier * sizes_.pad_right));
    }
  }

  const ConvResources& resources_;
  const DepthwiseParams& params_;
  const NhwcTensor& input_;
  const NhwcSizes& sizes_;
  const Epilogue& epilogue_;
  RegisterEpilogue register_epilogue_;
  Microkernel kernel_;
  int64_t padded_channels_, chunk_pixels_, chunks_per_row_;
};

}  // namespace

void run_depthwise(const RunContext& context, const ConvResources& resources,
                   const DepthwiseParams& params, const NhwcTensor& input,
                   const Epilogue& epilogue) {
  const DepthwiseRunner runner(resources, params, input, epilogue);
  const int64_t grain_size = ceil_div(kMinTaskMacs / 2, runner.chunk_macs());
  parallel_for_even_ranges(
      context, runner.chunk_count(), grain_size, [&](int64_t chunk, int64_t end) {
        // The arena takes a lock, which is too slow for such short tasks.
        alignas(kCacheLineBytes) float stack_acc[2 * kChunkElements + kEpiloguePadding];
        const int64_t size = runner.acc_size();
        const FloatWorkspace arena_acc(context, resources.arena,
                                       size > std::ssize(stack_acc) ? size : 0);
        float* const acc = arena_acc.data() ? arena_acc.data() : size ? stack_acc : nullptr;
        // Microkernels do not write a partial panel's padding, and stale values could be slow
        // subnormals.
        if (params.channels % kPanelWidth) std::fill_n(acc, size, 0.f);
        for (; chunk < end; ++chunk) runner.run_chunk(chunk, acc);
      });
}

}  // namespace onnxopt::cpu
