// Col2Im as a gather: each thread sums the taps that fall on one vector of an output pixel.
#pragma once

#include "cuda/kernels/common/pointwise.cuh"

namespace onnxopt::cuda {

// Calls visit(input index, tap, is_valid) for each patch that may overlap `output`, which counts
// from before the crop. The trip count is a constant, so that the loads are in flight together.
template <class Axis, class Visit>
DEVICE void for_each_patch(uint32_t output, int input_size, Visit visit) {
  constexpr int kExtent = (Axis::kSize - 1) * Axis::kDilation + 1;
  constexpr bool kIsDilated = Axis::kDilation > 1;
  constexpr int kCount = kIsDilated ? Axis::kSize : kCeilDiv<kExtent, Axis::kStride>;
#pragma unroll 4
  for (int i = 0; i < kCount; ++i) {
    const int tap = kIsDilated ? i : output % Axis::kStride + i * Axis::kStride;
    const int origin = int(output) - tap * Axis::kDilation;
    const int index = kIsDilated ? origin / Axis::kStride : int(output / Axis::kStride) - i;
    const bool has_tap = kIsDilated ? origin % Axis::kStride == 0 : tap < Axis::kSize;
    visit(index, tap, has_tap && is_in_bounds(index, input_size));
  }
}

template <class Problem, class Window, int kThreads>
DEVICE void col2im(const Col2ImArguments& arguments) {
  using Input = typename Problem::Input;
  constexpr int kChannels = Problem::kChannels, kVectorSize = Problem::kVectorSize;
  const Geometry& geometry = arguments.geometry;
  Pointwise<Problem, kThreads>(arguments.pointwise).run([&](Coord coord) {
    const Pixel pixel = get_output_pixel(geometry, coord.row);
    FloatVector<kVectorSize> sum{};
    for_each_patch<typename Window::AxisH>(
        pixel.y + geometry.pad_top, geometry.height, [&](int y, int tap_y, bool is_row_valid) {
          for_each_patch<typename Window::AxisW>(
              pixel.x + geometry.pad_left, geometry.width, [&](int x, int tap_x, bool is_valid) {
                const auto* patch =
                    static_cast<const typename Input::Bits*>(arguments.pointwise.input) +
                    get_input_index(geometry, {pixel.batch, y, x}) * (Window::kTaps * kChannels);
                const auto values = RowAccessor<Input, kChannels, kVectorSize>::load(
                    patch, tap_y * Window::AxisW::kSize + tap_x, coord.column,
                    is_row_valid && is_valid);
                UNROLL for (int i = 0; i < kVectorSize; ++i) sum.values[i] += values[i];
              });
        });
    return sum;
  });
}

}  // namespace onnxopt::cuda
