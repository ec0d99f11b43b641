// A convolution's im2col matrix as an indirection buffer into the input, with no copy.
#pragma once

#include "cpu/conv/nhwc_tensor.h"
#include "cpu/gemm/gemm.h"

namespace onnxopt::cpu {

// One row per output pixel: its window over one group's channels. A segment is one tap or, where
// taps are contiguous, one window row.
class IndirectIm2col final : public IndirectInput {
 public:
  // A quantized input has one segment per tap. Padding points at `zeros`, which must be as long as
  // one window row.
  IndirectIm2col(const NhwcTensor& input, const Window& window, int64_t group_count,
                 bool is_quantized, const float* zeros);

  int64_t segment_count() const override { return window_.axes[0].size * segments_per_window_row_; }
  int64_t group_count() const override { return group_count_; }
  void fill_indirection(int64_t first_row, int64_t rows, int64_t first_segment,
                        int64_t segment_count, int64_t offset,
                        const float** indirection) const override;

 private:
  const NhwcTensor& input_;
  const Window& window_;
  int64_t group_count_, segments_per_window_row_;
  const float* zeros_;
};

}  // namespace onnxopt::cpu
