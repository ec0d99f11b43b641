// Resizes an NHWC tensor, with one thread per vector of each output pixel.
#pragma once

#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

enum class Sampling { kNearest, kLinear, kLinearCorners };

struct InterpolationPoints {
  int low, high;
  float fraction;  // the weight of `high`
};

// Matches the schema's arithmetic bit for bit, since a rounding difference can select another
// pixel.
template <Sampling kSampling>
DEVICE InterpolationPoints get_interpolation_points(int output, int size, int out_size) {
  const float i = output, scale = float(out_size) / float(size);
  const float coordinate = kSampling == Sampling::kNearest  ? i / scale
                           : kSampling == Sampling::kLinear ? fmaxf((i + 0.5f) / scale - 0.5f, 0)
                                                            : i * (size - 1) / max(out_size - 1, 1);
  const int low = min(int(coordinate), size - 1);
  return {low, min(low + 1, size - 1), fminf(coordinate, size - 1) - low};
}

template <Sampling kSampling, class Input, class Output, int kChannels, int kVectorSize>
DEVICE void resize(const SpatialArguments& arguments) {
  const Geometry& geometry = arguments.geometry;
  const Coord thread_coord = get_thread_coord<kChannels, kVectorSize>();
  const Pixel pixel = get_output_pixel(geometry, thread_coord.row);
  const InterpolationPoints y =
      get_interpolation_points<kSampling>(pixel.y, geometry.height, geometry.out_height.value);
  const InterpolationPoints x =
      get_interpolation_points<kSampling>(pixel.x, geometry.width, geometry.out_width.value);
  materialize_and_pdl_wait(y.low, x.low, thread_coord.column);
  if (thread_coord.row >= arguments.out_pixels) return;

  const auto load = [&](int row, int column) {
    return RowAccessor<Input, kChannels, kVectorSize>::load(
        arguments.input, get_input_index(geometry, {pixel.batch, row, column}), thread_coord.column,
        true, arguments.input_gap);
  };
  const auto lerp = [](float low, float high, float fraction) {
    return low * (1 - fraction) + high * fraction;
  };
  float values[kVectorSize];
  const auto top_left = load(y.low, x.low);
  if constexpr (kSampling == Sampling::kNearest) {
    UNROLL for (int i = 0; i < kVectorSize; ++i) values[i] = top_left[i];
  } else {
    const auto top_right = load(y.low, x.high);
    const auto bottom_left = load(y.high, x.low), bottom_right = load(y.high, x.high);
    UNROLL for (int i = 0; i < kVectorSize; ++i) {
      values[i] = lerp(lerp(top_left[i], bottom_left[i], y.fraction),
                       lerp(top_right[i], bottom_right[i], y.fraction), x.fraction);
    }
  }
  RowAccessor<Output, kChannels, kVectorSize>::store(
      arguments.output, thread_coord.row, thread_coord.column, values, arguments.output_gap);
}

}  // namespace onnxopt::cuda
