#include "cpu/conv/indirect_im2col.h"

namespace onnxopt::cpu {

IndirectIm2col::IndirectIm2col(const NhwcTensor& input, const Window& window, int64_t group_count,
                               bool is_quantized, const float* zeros)
    : input_(input), window_(window), group_count_(group_count), zeros_(zeros) {
  const bool are_taps_contiguous =
      group_count == 1 && !is_quantized && window.axes[1].dilation == 1 &&
      input.pixel_stride == input.channels && input.sizes.pad_left + input.sizes.pad_right == 0;
  segments_per_window_row_ = are_taps_contiguous ? 1 : window.axes[1].size;
}

void IndirectIm2col::fill_indirection(int64_t first_row, int64_t rows, int64_t first_segment,
                                      int64_t segment_count, int64_t offset,
                                      const float** indirection) const {
  const NhwcSizes& sizes = input_.sizes;
  const auto [height_axis, width_axis] = window_.axes;
  const int64_t input_stride = input_.pixel_stride,
                first_window_row = first_segment / segments_per_window_row_;
  const uint64_t row_length = input_.row_length(), pixel_stride = width_axis.stride * input_stride;
  // One output row at a time.
  for (int64_t row_offset = 0, count; row_offset < rows; row_offset += count) {
    const int64_t output_row = (first_row + row_offset) / sizes.out_width,
                  x = (first_row + row_offset) % sizes.out_width;
    const int64_t batch_index = output_row / sizes.out_height;
    count = std::min(rows - row_offset, sizes.out_width - x);
    int64_t y = output_row % sizes.out_height * height_axis.stride - sizes.pad_top +
                first_window_row * height_axis.dilation;
    int64_t tap = first_segment - first_window_row * segments_per_window_row_;
    for (int64_t segment = 0; segment < segment_count; ++segment) {
      const float** dst = indirection + segment * rows + row_offset;
      if (y < 0 || y >= sizes.height) {
        std::fill_n(dst, count, zeros_);
      } else {
        const float* src = input_.get_row(batch_index, y) + offset;
        uint64_t element_offset =
            (x * width_axis.stride - sizes.pad_left + tap * width_axis.dilation) * input_stride;
        for (int64_t i = 0; i < count; ++i, element_offset += pixel_stride) {
          dst[i] = element_offset < row_length ? src + element_offset : zeros_;
        }
      }
      if (++tap == segments_per_window_row_) tap = 0, y += height_axis.dilation;
    }
  }
}

}  // namespace onnxopt::cpu
