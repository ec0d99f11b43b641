// FlashAttention. A thread block keeps a tile of queries in shared memory and streams keys and
// values through two stages. sm_75 has one, and holds the next block in registers if it fits.
// planners/attention.py describes the fields of `Config`.
#pragma once

#include "cuda/kernels/attention/combine.cuh"
#include "cuda/kernels/attention/key_split.cuh"
#include "cuda/kernels/attention/mask.cuh"

namespace onnxopt::cuda {

// Warps split either the tile's rows or the keys of each block. Only the latter supports split-KV.
template <class Problem, class Config, template <class, class> class GemmsTemplate>
class FlashAttention {
 protected:
  static constexpr int kBlockN = Config::kBlockN, kSplits = Config::kSplits;
  static constexpr int kWarps = Config::kThreads / kWarpSize;
  static constexpr bool kSplitsKeys = Config::kPartialBytes > 0;

  using QueryTile = HeadSmemTile<Problem, Config, Config::kBlockM>;
  using KeyTile = HeadSmemTile<Problem, Config, kBlockN>;
  using Mask = ScoreMask<Problem, Config>;
  using Softmax = OnlineSoftmax<Problem, Config>;
  using Partial = typename Softmax::Partial;
  using Combiner = SplitCombiner<Problem, Config>;
  using Splitter = KeySplitter<Problem, kBlockN>;
  using MaskValue = typename Problem::MaskValue;

  // Follows the tiles in shared memory.
  struct SharedStorage {
    const char *key_head, *value_head;
    const char* queries[Config::kBlockM];
    int64_t output_offsets[Config::kBlockM];
    float mask_biases[2][kBlockN];
    Range visible_keys[kWarps];
    uint32_t rows_below_threshold[kWarps];
    PackedSequence sequence;  // not in registers, which some variants would spill
  };

  static constexpr int kStages = kIsTuring ? 1 : 2;
  static constexpr bool kLoadsToRegisters = kIsTuring && Config::kHeadDimPadded <= 128 &&
                                            2 * KeyTile::kBytes / Config::kThreads <= 64 * 4;
  static constexpr int kTileBytes = QueryTile::kBytes + 2 * kStages * KeyTile::kBytes;
  static constexpr int kScanLoads = 4;  // key mask loads in flight per thread
  static constexpr bool kCanSkipBlocks = Mask::kHasBand || Mask::kHasKeyMask;

  static_assert(
      kTileBytes + sizeof(SharedStorage) <= Config::kSharedBytes && kBlockN <= Config::kThreads,
      "the tiles and SharedStorage must fit in kSharedBytes, and each key needs a thread");
  static_assert(!kSplitsKeys ? Config::kBlockM == kWarps * Config::kWarpM && kSplits == 1
                             : Config::kBlockM == Config::kWarpM && kSplits == kWarps,
                "warps must split either the rows or the keys");

 public:
  DEVICE explicit FlashAttention(const AttentionArguments& arguments)
      : arguments_(arguments),
        split_count_(kSplitsKeys ? arguments.split_count : 1),
        tile_(arguments, blockIdx.x / split_count_),
        warp_(kSplitsKeys ? make_warp_uniform(threadIdx.x / kWarpSize) : threadIdx.x / kWarpSize),
        warp_row_(kSplitsKeys ? 0 : warp_ * Config::kWarpM),
        warp_key_(kSplitsKeys ? warp_ * (kBlockN / kSplits) : 0),
        queries_{ptx::get_dynamic_smem_address()},
        storage_(*get_smem_pointer<SharedStorage>(kTileBytes)),
        mask_(arguments, tile_, storage_.sequence, warp_row_),
        gemms_(warp_row_, warp_key_) {}

  DEVICE void run() {
    if (Mask::kHasKeyMask && tile_.count() <= 0) return ptx::pdl_wait_and_trigger();
    const KeySplit split = get_split(blockIdx.x % split_count_);
    compute_row_addresses();
    ptx::pdl_wait_and_trigger();
    if (!split.is_empty()) attend(split);
    if constexpr (!kSplitsKeys) {
      softmax_.store(arguments_, storage_.output_offsets + warp_row_, *this);
    } else if (const int split_count = arguments_.splits_to_combine) {
      // With split-KV, a second launch has no key blocks and only combines the partials.
      combine(partials() + int64_t{blockIdx.x} * split_count, split_count, false, *this);
    } else {
      combine(store_warp_partials(), kWarps, split_count_ > 1, *this);
    }
  }

  // The mainloop's loader. DecodeAttention has its own, since its last keys are not stored yet.
  DEVICE int get_key_count() const { return mask_.key_count(); }
  DEVICE int get_stored_key_count() const { return get_key_count(); }
  DEVICE void complete_block(int, KeyTile, KeyTile) const {}
  DEVICE const char* get_value_row(int key) const {
    return storage_.value_head + key * arguments_.value.row_stride;
  }

 protected:
  DEVICE KeySplit get_split(int index) const {
    const Splitter splitter(arguments_, tile_);
    // With these, the host has only an estimate of the tile's keys.
    constexpr bool kDividesOnDevice = Problem::kHasWindow || Problem::kHasLengths;
    return splitter.get_split(index, kDividesOnDevice && !arguments_.splits_to_combine
                                         ? splitter.get_blocks_per_split(split_count_)
                                         : arguments_.blocks_per_split);
  }

  // Runs before the PDL wait, so the address arithmetic overlaps the previous kernel.
  DEVICE void compute_row_addresses() {
    if (const int row = threadIdx.x; row < Config::kBlockM) {
      storage_.queries[row] = arguments_.query.data + tile_.get_offset(arguments_.query, row);
      storage_.output_offsets[row] =
          row < tile_.count() ? tile_.get_offset(arguments_.output, row) : -1;
    }
    if (threadIdx.x == 0) {
      storage_.sequence = tile_.sequence();
      storage_.key_head = tile_.get_kv_head(arguments_.key);
      storage_.value_head = tile_.get_kv_head(arguments_.value);
    }
    __syncthreads();
  }

  DEVICE void load_queries() const {
    queries_.copy([&](int row) { return ChunkSource{storage_.queries[row], true}; });
  }

  DEVICE void attend(const KeySplit& split) {
    load_queries();
    load_block(split.first, *this);
    run_mainloop(split, *this);
  }

  // The split's first block is never skipped, so the caller loads it without waiting for the mask.
  template <class Loader>
  DEVICE void run_mainloop(const KeySplit& split, const Loader& loader) {
    const int second = split.first + 1;
    const Range visible = find_visible_blocks({second, split.blocks.end});
    BlockSequence sequence = {{split.first, visible.end}, {second, visible.begin}};
    NO_UNROLL while (true) {
      process_blocks(split, sequence, loader);
      const BlockSequence skipped = {{second, Splitter::get_cyclic_end(split)}, visible};
      if (!kCanSkipBlocks || sequence.all.begin == second || !skipped.has_block(skipped.first())) {
        break;
      }
      if (is_skip_exact()) break;
      sequence = skipped;
      load_block(Splitter::wrap(split, sequence.first()), loader);
    }
  }

  // The caller has already issued the loads of the first block.
  template <class Loader>
  DEVICE void process_blocks(const KeySplit& split, const BlockSequence& sequence,
                             const Loader& loader) {
    NO_UNROLL for (int block = sequence.first(); sequence.has_block(block);) {
      const int stage = stage_, next = sequence.skip_gap(block + 1);
      const int first_key = Splitter::wrap(split, block) * kBlockN;
      const bool has_mask_biases = wait_for_block(first_key, loader);
      loader.complete_block(first_key, get_key_tile(stage), get_value_tile(stage));
      typename Mask::Scores scores;
      gemms_.compute_qk(scores, queries_, get_key_tile(stage), [&] {
        if (sequence.has_block(next)) load_block(Splitter::wrap(split, next), loader);
      });
      const float* const mask_biases = storage_.mask_biases[stage] + warp_key_;
      softmax_.update(scores,
                      mask_.apply(scores, first_key + warp_key_, mask_biases, has_mask_biases));
      gemms_.accumulate_pv(softmax_.accumulators, scores, get_value_tile(stage));
      block = next;
    }
  }

  DEVICE KeyTile get_key_tile(int stage) const {
    return {queries_.address + QueryTile::kBytes + (kStages - 1) * stage * 2 * KeyTile::kBytes};
  }
  DEVICE KeyTile get_value_tile(int stage) const {
    return {get_key_tile(stage).address + KeyTile::kBytes};
  }

  template <class Loader>
  DEVICE void load_block(int block, const Loader& loader) {
    const int first_key = block * kBlockN;
    stage_ ^= 1;
    if constexpr (kLoadsToRegisters)
      copy_block(key_registers_, value_registers_, first_key, loader);
    if constexpr (!kIsTuring) copy_block_directly(first_key, loader);
    ptx::cp_async_commit_group();
    key_mask_ = mask_.load_key_mask(first_key + threadIdx.x % kBlockN);
  }

  template <class Loader>
  DEVICE void copy_block_directly(int first_key, const Loader& loader) const {
    copy_block(DirectCopy{get_key_tile(stage_).address}, DirectCopy{get_value_tile(stage_).address},
               first_key, loader);
  }

  template <class Loader>
  DEVICE void copy_block(auto&& keys, auto&& values, int first_key, const Loader& loader) const {
    copy(keys, storage_.key_head, arguments_.key.row_stride, first_key, loader);
    copy(values, storage_.value_head, arguments_.value.row_stride, first_key, loader);
  }

  template <class Loader>
  DEVICE static void copy(auto& destination, const char* head_data, int64_t stride, int first_key,
                          const Loader& loader) {
    const char* address = head_data + (first_key + KeyTile::get_copy_row()) * stride;
    const int remaining_keys = loader.get_stored_key_count() - first_key;
    KeyTile::copy(destination, [&](int row) {
      const ChunkSource source = {address, row < remaining_keys};
      address += KeyTile::kRowsPerCopy * stride;
      return source;
    });
  }

  // Returns whether the key mask affects the block. The barrier also frees the other stage.
  template <class Loader>
  DEVICE bool wait_for_block(int first_key, const Loader& loader) {
    if constexpr (kStages == 1) __syncthreads();
    if constexpr (kLoadsToRegisters) {
      key_registers_.store(get_key_tile(0).address);
      value_registers_.store(get_value_tile(0).address);
    } else if constexpr (kIsTuring) {
      copy_block_directly(first_key, loader);
    }
    const float mask_bias = mask_.get_mask_bias(key_mask_);
    if (Mask::kHasKeyMask && threadIdx.x < kBlockN) {
      storage_.mask_biases[stage_][threadIdx.x] = mask_bias;
    }
    ptx::cp_async_wait_group<0>();
    gemms_.fence_copies();
    if constexpr (Mask::kHasKeyMask) return make_warp_uniform(__syncthreads_or(mask_bias != 0));
    __syncthreads();
    return false;
  }

  // Trims from both ends the blocks that are masked for all of the tile's rows.
  DEVICE Range find_visible_blocks(Range blocks) {
    if (!kCanSkipBlocks || !arguments_.can_skip_blocks || blocks.begin == blocks.end) return blocks;
    Range keys = Mask::kHasBand ? tile_.get_band() : Range{0, mask_.key_count()};
    if constexpr (Mask::kHasKeyMask) keys = find_visible_keys(blocks, keys);
    const int begin = min(max(keys.begin / kBlockN, blocks.begin), blocks.end);
    return {begin, min(max(Splitter::count_blocks(keys.end), begin), blocks.end)};
  }

  DEVICE Range find_visible_keys(Range blocks, Range band) {
    const auto extend = [](Range& range, Range other) {
      range = {min(range.begin, other.begin), max(range.end, other.end)};
    };
    int end = min(blocks.end * kBlockN, mask_.key_count());
    if (Splitter::kStartsAtWindow) end = min(end, band.end);
    Range visible = {end, 0};
    NO_UNROLL for (int first = blocks.begin * kBlockN; first < end;
                   first += kScanLoads * Config::kThreads) {
      UNROLL for (int i = 0; i < kScanLoads; ++i) {
        const int key = first + i * Config::kThreads + threadIdx.x;
        const bool is_in_band = key < band.end && (!Problem::kHasWindow || key >= band.begin);
        if (mask_.is_key_visible(key, is_in_band) && key < end) {
          extend(visible, {key, key + 1});
        }
      }
    }
    UNROLL for (int lane_mask = 1; lane_mask < kWarpSize; lane_mask *= 2) {
      extend(visible, {__shfl_xor_sync(kFullWarpMask, visible.begin, lane_mask),
                       __shfl_xor_sync(kFullWarpMask, visible.end, lane_mask)});
    }
    if (get_lane_index() == 0) storage_.visible_keys[warp_] = visible;
    __syncthreads();
    UNROLL for (const Range& other : storage_.visible_keys) extend(visible, other);
    return {int(make_warp_uniform(visible.begin)), int(make_warp_uniform(visible.end))};
  }

  // Whether every row's maximum is so high that the skipped keys' probabilities would be zero.
  DEVICE bool is_skip_exact() {
    uint32_t rows = softmax_.get_rows_at_most(arguments_.skip_threshold);
    if constexpr (!kSplitsKeys) return !make_warp_uniform(__syncthreads_or(rows != 0));
    if (get_lane_index() == 0) storage_.rows_below_threshold[warp_] = rows;
    __syncthreads();
    UNROLL for (uint32_t other : storage_.rows_below_threshold) rows &= other;
    return make_warp_uniform(rows) == 0;
  }

  DEVICE Partial* partials() const { return static_cast<Partial*>(arguments_.partials); }

  // Reuses the tiles' shared memory.
  DEVICE Partial* store_warp_partials() {
    static_assert(
        sizeof(Partial) == Config::kPartialBytes && kWarps * sizeof(Partial) <= kTileBytes,
        "Partial must match kPartialBytes, and all warps' partials must fit in the tiles' memory");
    Partial* const warp_partials = get_smem_pointer<Partial>(0);
    __syncthreads();
    softmax_.store_partial(warp_partials[warp_]);
    __syncthreads();
    return warp_partials;
  }

  // Stores the tile's output, or with `is_partial` this thread block's partial result.
  template <class Loader>
  DEVICE void combine(const Partial* source_partials, int partial_count, bool is_partial,
                      const Loader& loader) const {
    NO_UNROLL for (int i = threadIdx.x; i < tile_.count() * Combiner::kVectorsPerRow;
                   i += Config::kThreads) {
      Combiner combiner(i);
      combiner.accumulate(source_partials, partial_count);
      if (is_partial) {
        combiner.store_partial(partials()[blockIdx.x]);
      } else {
        combiner.store(arguments_, storage_.output_offsets, loader);
      }
    }
  }

  const AttentionArguments& arguments_;
  const uint32_t split_count_;
  const QueryBlock<Problem, Config::kBlockM> tile_;
  const int warp_, warp_row_, warp_key_;
  const QueryTile queries_;
  SharedStorage& storage_;
  const Mask mask_;
  const GemmsTemplate<Problem, Config> gemms_;
  Softmax softmax_;
  typename KeyTile::Registers key_registers_, value_registers_;
  int stage_ = 1;           // of the most recently loaded block
  MaskValue key_mask_ = 1;  // of this thread's key in that block
};

}  // namespace onnxopt::cuda
