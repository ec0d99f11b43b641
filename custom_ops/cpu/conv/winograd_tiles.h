// Runs a Winograd convolution: splits the output into tiles, and schedules the tasks on them.
#pragma once

#include "cpu/conv/nhwc_tensor.h"
#include "cpu/gemm/gemm.h"
#include "cpu/microkernels/affine_winograd_table.h"

namespace onnxopt::cpu {

inline int get_point_count(int variant) {
  return (kWinogradTileSizes[variant] + 2) * (kWinogradTileSizes[variant] + 2);
}

// The tiles along one axis. Dilation d splits the axis into d sub-grids whose tiles interleave.
struct TileAxis {
  int64_t output_size, tile_size, dilation;

  int64_t count() const {
    return output_size / (tile_size * dilation) * dilation +
           std::min(dilation, output_size % (tile_size * dilation));
  }
  int64_t get_origin(int64_t tile) const {
    return tile / dilation * tile_size * dilation + tile % dilation;
  }
  int get_valid_size(int64_t origin) const {
    return std::min(tile_size, ceil_div(output_size - origin, dilation));
  }
};

struct WinogradTiling {
  WinogradTiling(const Window& window, const NhwcSizes& sizes, int variant)
      : height_axis{sizes.out_height, kWinogradTileSizes[variant], window.axes[0].dilation},
        width_axis{sizes.out_width, kWinogradTileSizes[variant], window.axes[1].dilation},
        tiles_per_row(width_axis.count()),
        tiles_per_sample(height_axis.count() * tiles_per_row),
        count(sizes.batch * tiles_per_sample) {}

  struct TileOrigin {
    int64_t batch_index, y, x;
  };
  TileOrigin get_origin(int64_t tile) const {
    return {tile / tiles_per_sample,
            height_axis.get_origin(tile % tiles_per_sample / tiles_per_row),
            width_axis.get_origin(tile % tiles_per_row)};
  }

  TileAxis height_axis, width_axis;
  int64_t tiles_per_row, tiles_per_sample, count;
};

// A transformed weight. Its K axis is [point][input channel of one group].
struct WinogradWeight {
  int variant;
  PackedWeight packed;
  int64_t group_count;
  const float* smoothing_scales;  // for a quantized weight
  // For Format::kAffine8, whose input is quantized already. A run sets the scales of the sums.
  const AffineWinogradKernels* affine_kernels = nullptr;
  const float* output_scales = nullptr;
};

// Returns whether all results were finite. `zeros` is one pixel of padding.
bool run_winograd_tiles(const RunContext& context, const ConvResources& resources,
                        const Window& window, const WinogradWeight& weight, const NhwcTensor& input,
                        const float* zeros, const Epilogue& epilogue);

}  // namespace onnxopt::cpu
