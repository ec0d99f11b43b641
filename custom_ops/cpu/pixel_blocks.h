// A parallel loop that computes an NHWC output in blocks that fit in L1, and applies its epilogue.
#pragma once

#include "cpu/operands.h"

namespace onnxopt::cpu {

inline constexpr int64_t kBlockElements = 4096;

// The output is `segment_count` segments of `segment_pixels` pixels, and no block spans two.
// compute(region, acc) writes a block's values, in rows that are padded to whole panels.
template <class Compute>
void compute_pixel_blocks(const RunContext& context, const BaseKernels& kernels,
                          const Epilogue& epilogue, int64_t segment_count, int64_t segment_pixels,
                          int64_t channels, Compute compute) {
  const int64_t block_channels = std::min(channels, kBlockElements);
  const EvenPartition blocks(
      segment_pixels, ceil_div(segment_pixels, kBlockElements / round_up_to_panel(block_channels)));
  const int64_t grain_size =
      ceil_div(kElementsPerTask, blocks.size(0) * round_up_to_panel(channels));
  parallel_for_even_ranges(
      context, segment_count * blocks.part_count(), grain_size, [&](int64_t index, int64_t end) {
        alignas(kCacheLineBytes) float acc[kBlockElements + kEpiloguePadding];
        for (; index < end; ++index) {
          const int64_t block = index % blocks.part_count();
          const int64_t row = index / blocks.part_count() * segment_pixels + blocks.begin(block);
          for (int64_t channel = 0; channel < channels; channel += block_channels) {
            const Region region{row, channel, int(blocks.size(block)),
                                int(std::min(block_channels, channels - channel))};
            compute(region, acc);
            kernels.apply_epilogue(epilogue, 0, region, acc);
          }
        }
      });
}

}  // namespace onnxopt::cpu
