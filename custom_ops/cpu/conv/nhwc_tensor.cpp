#include "cpu/conv/nhwc_tensor.h"

namespace onnxopt::cpu {

NhwcTensor::NhwcTensor(const RunContext& context, const ConvResources& resources,
                       const InputTensorView& input, const NhwcSizes& run_sizes,
                       bool should_materialize_padding)
    : sizes(run_sizes),
      channels(input.channels),
      pixel_stride(resolve_stride(input.row_stride, channels)),
      data_(static_cast<const float*>(input.data)) {
  const int64_t pad_left = should_materialize_padding ? sizes.pad_left : 0,
                pad_right = should_materialize_padding ? sizes.pad_right : 0;
  const bool needs_transpose = input.layout == ImageLayout::kChannelsFirst && channels > 1;
  if (input.type == ElementType::kF32 && !needs_transpose && pad_left + pad_right == 0 &&
      channels >= kPanelWidth && (pixel_stride == channels || !should_materialize_padding)) {
    return;
  }
  const int64_t plane_size = sizes.height * sizes.width, source_stride = pixel_stride;
  // Without padding between rows, each sample is copied as one long row.
  const int64_t width = pad_left + pad_right ? sizes.width : plane_size,
                row_count = plane_size / width;
  sizes.width += pad_left + pad_right;
  sizes.pad_left -= pad_left;
  sizes.pad_right -= pad_right;
  float* const copy = allocate(context, resources.arena);

  const int64_t chunk_width =
      std::min(width, 4 * round_up_to_panel(ceil_div(kElementsPerTask / 4, channels)));
  const int64_t chunks_per_row = ceil_div(width, chunk_width);
  const auto copy_chunk = [&](int64_t row, int64_t x) {
    const int64_t pixels = std::min(chunk_width, width - x);
    float* const start = copy + (row * (pad_left + width + pad_right) + pad_left) * channels;
    if (x == 0) {
      std::fill(start - pad_left * channels, start, 0.f);
      std::fill_n(start + width * channels, pad_right * channels, 0.f);
    }
    if (!needs_transpose) {
      const int64_t pixels_per_call = source_stride == channels ? pixels : 1;
      for (int64_t i = x; i < x + pixels; i += pixels_per_call) {
        const void* src =
            get_element_ptr(input.data, input.type, (row * width + i) * source_stride);
        resources.kernels.upcast(input.type, src, pixels_per_call * channels, start + i * channels);
      }
      return;
    }
    const int64_t first = row / row_count * channels * plane_size + row % row_count * width + x;
    const MatrixView planes{get_element_ptr(input.data, input.type, first), input.type,
                            resolve_stride(input.row_stride, plane_size), channels, pixels};
    resources.kernels.transpose(planes, start + x * channels, channels);
  };
  parallel_for_even_ranges(
      context, sizes.batch * row_count * chunks_per_row,
      ceil_div(kElementsPerTask, chunk_width * channels), [&](int64_t chunk, int64_t end) {
        for (; chunk < end; ++chunk) {
          copy_chunk(chunk / chunks_per_row, chunk % chunks_per_row * chunk_width);
        }
      });
}

NhwcTensor::NhwcTensor(const RunContext& context, const ConvResources& resources,
                       const NhwcTensor& src, const Window& window,
                       const QuantizedKernels& quantized_kernels, const float* smoothing_scales)
    : sizes(src.sizes),
      channels(quantized_kernels.get_row_length(quantized_kernels.count_words(src.channels))) {
  float* const copy = allocate(context, resources.arena);
  // A strided 1x1 convolution skips most pixels.
  const auto get_pixel_step = [](const WindowAxis& axis, int pad) {
    return axis.size == 1 && pad == 0 ? axis.stride : 1;
  };
  const int64_t step_y = get_pixel_step(window.axes[0], sizes.pad_top),
                step_x = get_pixel_step(window.axes[1], sizes.pad_left);
  const int64_t row_count = ceil_div(sizes.height, step_y), width = ceil_div(sizes.width, step_x);
  parallel_for_even_ranges(
      context, sizes.batch * row_count * width, ceil_div(kElementsPerTask, src.channels),
      [&](int64_t index, int64_t end) {
        for (int64_t count; index < end; index += count) {
          const int64_t row = index / width, x = index % width;
          const int64_t pixel =
              (row / row_count * sizes.height + row % row_count * step_y) * sizes.width +
              x * step_x;
          count = std::min(end - index, width - x);
          quantized_kernels.quantize_rows(
              {src.data_ + pixel * src.pixel_stride, step_x * src.pixel_stride, count, src.channels,
               smoothing_scales, copy + pixel * channels, step_x * channels});
        }
      });
}

NhwcTensor::NhwcTensor(const RunContext& context, const ConvResources& resources,
                       const NhwcTensor& src, const std::vector<int>& channel_indices)
    : sizes(src.sizes), channels(channel_indices.size()) {
  float* const copy = allocate(context, resources.arena);
  const int64_t pixels = sizes.batch * sizes.height * sizes.width;
  parallel_for_even_ranges(
      context, pixels, ceil_div(kElementsPerTask, channels), [&](int64_t pixel, int64_t end) {
        for (float* dst = copy + pixel * channels; pixel < end; ++pixel) {
          const float* values = src.data_ + pixel * src.pixel_stride;
          _Pragma("GCC unroll 4") for (int channel : channel_indices)* dst++ = values[channel];
        }
      });
}

float* NhwcTensor::allocate(const RunContext& context, const Arena& arena) {
  const int64_t count = count_elements({sizes.batch, sizes.height, sizes.width, channels});
  copy_ = context.allocate_workspace(arena, count_elements({count + kPanelWidth, sizeof(float)}));
  float* const copy = static_cast<float*>(copy_.get());
  data_ = copy;
  pixel_stride = channels;
  std::fill_n(copy + count, kPanelWidth, 0.f);
  return copy;
}

}  // namespace onnxopt::cpu
