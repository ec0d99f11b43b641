// Divides a tile's key blocks among the thread blocks of split-KV.
#pragma once

#include "cuda/kernels/attention/tiles.cuh"

namespace onnxopt::cuda {

// One thread block's key blocks. Those before `first` precede the sliding window.
struct KeySplit {
  Range blocks;
  int first;

  DEVICE bool is_empty() const { return first >= blocks.end; }
};

// With a sliding window, only the blocks of the band are divided evenly. The first and the last
// split also take the others, which they skip unless a row is fully masked.
template <class Problem, int kBlockN>
class KeySplitter {
 public:
  // A key weight can cancel the fill, so then any block may be visible.
  static constexpr bool kStartsAtWindow =
      Problem::kHasWindow && Problem::kMask != MaskMode::kKeyWeights;

  template <class Tile>
  DEVICE KeySplitter(const AttentionArguments& arguments, const Tile& tile)
      : block_count_(count_blocks(tile.sequence().length)), divided_{0, block_count_} {
    if (kStartsAtWindow && arguments.can_skip_blocks && block_count_ > 0) {
      const Range band = tile.get_band();
      divided_.begin = min(band.begin / kBlockN, block_count_ - 1);
      divided_.end = min(max(count_blocks(band.end), divided_.begin + 1), block_count_);
    }
  }

  DEVICE static int count_blocks(uint32_t keys) { return (keys + kBlockN - 1) / kBlockN; }

  DEVICE uint32_t get_divided_count() const { return divided_.end - divided_.begin; }

  DEVICE int get_blocks_per_split(uint32_t split_count) const {
    return (get_divided_count() + split_count - 1) / split_count;
  }

  DEVICE KeySplit get_split(int index, int blocks_per_split) const {
    const int first = divided_.begin + index * blocks_per_split;
    const int end = min(first + blocks_per_split, divided_.end);
    if (!kStartsAtWindow || first >= end) return {{first, end}, first};
    return {{index == 0 ? 0 : first, end == divided_.end ? block_count_ : end}, first};
  }

  // The mainloop numbers the blocks before a split's first as if they followed its last.
  DEVICE static int get_cyclic_end(const KeySplit& split) {
    return split.blocks.end + (kStartsAtWindow ? split.first - split.blocks.begin : 0);
  }
  DEVICE static int wrap(const KeySplit& split, int block) {
    const bool wraps = kStartsAtWindow && block >= split.blocks.end;
    return wraps ? block - split.blocks.end + split.blocks.begin : block;
  }

 private:
  const int block_count_;
  Range divided_;
};

}  // namespace onnxopt::cuda
