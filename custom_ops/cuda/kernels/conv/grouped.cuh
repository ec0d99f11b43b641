// Confines a grouped convolution's NaNs and infinities to their groups. A band multiplies other
// groups' channels by zero, which turns such values into NaN, so the epilogue recomputes those
// outputs.
#pragma once

#include "cuda/kernels/conv/im2col_loader.cuh"

namespace onnxopt::cuda {

template <class Conv, int kGroupInputs, int kGroupOutputs>
struct GroupedExtents : Conv {
  // Computes one output from its own group only, without tensor cores.
  template <class Problem>
  DEVICE static float recompute_output(const GemmArguments& gemm, Coord output) {
    using Input = typename Problem::Input;
    using AxisH = typename Conv::Window::AxisH;
    using AxisW = typename Conv::Window::AxisW;
    static_assert(offsetof(ConvArguments, gemm) == 0,
                  "the cast below requires gemm to be the first member");
    const Geometry& geometry = reinterpret_cast<const ConvArguments&>(gemm).geometry;
    const Pixel origin = Conv::Window::get_origin(geometry, get_output_pixel(geometry, output.row));
    const int group_channel = output.column / kGroupOutputs * kGroupInputs;
    const int band_channel = group_channel - Conv::get_band_first_channel(output.column);
    const int64_t column = get_packed_position(output.column, Problem::kVectorSize);

    float sum = 0;
    NO_UNROLL for (int tap = 0; tap < Conv::Window::kTaps && !isnan(sum); ++tap) {
      const Pixel pixel{origin.batch, origin.y + tap / AxisW::kSize * AxisH::kDilation,
                        origin.x + tap % AxisW::kSize * AxisW::kDilation};
      if (!is_in_bounds(pixel.y, geometry.height) || !is_in_bounds(pixel.x, geometry.width)) {
        continue;
      }
      const int64_t pixel_offset = int64_t{get_input_index(geometry, pixel)} *
                                   (Conv::kPixelChunks * Conv::kChunkElements + gemm.gaps.input);
      NO_UNROLL for (int i = 0; i < kGroupInputs; ++i) {
        const int64_t k = tap * Conv::kTapChunks * Conv::kChunkElements + band_channel + i;
        const int64_t packed_row = k / Conv::kBlockK * Conv::kPackedColumns + column;
        sum += load_value<Input>(gemm.input, pixel_offset + group_channel + i) *
               load_value<Input>(gemm.weight, packed_row * Conv::kBlockK + k % Conv::kBlockK);
      }
    }
    return sum;
  }

 private:
  // The inverse of get_column_at in launcher/packed_weight.h.
  DEVICE static int get_packed_position(int column, int vector_size) {
    const int index_in_group = column % (4 * vector_size), lane = index_in_group / vector_size,
              fragment = index_in_group % vector_size / 2;
    return column - index_in_group + fragment * 8 + lane * 2 + column % 2;
  }
};

}  // namespace onnxopt::cuda
