// One launch for a few new tokens: rotates them, appends them to the cache, and attends.
//
// It runs FlashAttention's mainloop on the past, and writes the new rows into the last tiles. The
// grid does not depend on the key count: thread blocks that get no keys exit.
#pragma once

#include "cuda/kernels/attention/cache_append.cuh"
#include "cuda/kernels/attention/mma_gemms.cuh"
#include "cuda/kernels/attention/split_counter.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config, int kMaxNewRows>
class DecodeAttention : FlashAttention<Problem, Config, MmaAttentionGemms> {
  using Base = FlashAttention<Problem, Config, MmaAttentionGemms>;
  using Base::kBlockN, Base::kWarps, Base::queries_, Base::split_count_, Base::tile_;
  using typename Base::Combiner, typename Base::KeyTile, typename Base::Partial,
      typename Base::QueryTile, typename Base::Splitter;

  static constexpr int kThreads = Config::kThreads, kHeadBytes = KeyTile::kHeadBytes;
  static constexpr int kRowChunks = kHeadBytes / kVectorBytes;
  static constexpr bool kRotates = Problem::Rotation::kRotates;
  // With fewer key blocks, combining splits costs more than they save.
  static constexpr int kMinBlocksToSplit = 4;
  // All blocks of a short cache. At a large batch size, more would evict each other from L2.
  static constexpr int kMaxPrefetchedBlocks = kMinBlocksToSplit - 1;

  using NewRows = uint4[2][kMaxNewRows][kRowChunks];  // the keys, then the values
  static constexpr int kNewRowsOffset = Config::kSharedBytes - sizeof(NewRows);
  static_assert(Base::kSplitsKeys && kNewRowsOffset % kVectorBytes == 0 &&
                    Base::kTileBytes + sizeof(typename Base::SharedStorage) <= kNewRowsOffset,
                "the warps must split the keys, and NewRows must fit after SharedStorage");

 public:
  DEVICE static void run(const CachedAttentionArguments& arguments) {
    prefetch_past(arguments);
    DecodeAttention(arguments).decode();
  }

  // The mainloop's loader.
  DEVICE int get_key_count() const { return sequence_.key_count; }
  DEVICE int get_stored_key_count() const { return sequence_.first_new_row; }

  DEVICE void complete_block(int first_key, KeyTile keys, KeyTile values) const {
    const int past_rows = sequence_.first_new_row - first_key;
    if (copies_past_) {
      copy_to_present(arguments_.caches[kKeyRole], keys, first_key, min(past_rows, kBlockN));
      copy_to_present(arguments_.caches[kValueRole], values, first_key, min(past_rows, kBlockN));
    }
    if (past_rows >= kBlockN) return;
    NO_UNROLL for (uint32_t i = threadIdx.x; i < 2 * sequence_.new_row_count * kRowChunks;
                   i += kThreads) {
      const int chunk = i % kRowChunks, role = i / kRowChunks % 2, token = i / kRowChunks / 2;
      const uint32_t row = past_rows + token;
      // A padded prompt has new rows that are not keys.
      if (row >= kBlockN || first_key + row >= sequence_.key_count) continue;
      const KeyTile tile = role == kKeyRole ? keys : values;
      *tile.template get_pointer<uint4>(row, chunk * kVectorBytes) = new_rows_[role][token][chunk];
    }
    __syncthreads();
  }

  DEVICE const char* get_value_row(int key) const {
    const int token = key - sequence_.first_new_row;
    if (token < 0) return Base::get_value_row(key);
    return arguments_.caches[kValueRole].new_rows.get_row(tile_.batch(), tile_.key_head(), token);
  }

 private:
  struct Schedule {
    KeySplit split;
    int active_splits;
  };

  DEVICE explicit DecodeAttention(const CachedAttentionArguments& arguments)
      : Base(arguments),
        arguments_(arguments),
        sequence_(tile_.get_cached_sequence()),
        new_rows_(*get_smem_pointer<NewRows>(kNewRowsOffset)),
        copies_past_(tile_.is_first_of_head() && !(arguments.caches[kKeyRole].is_in_place &&
                                                   arguments.caches[kValueRole].is_in_place)) {}

  template <class Tile>
  DEVICE static Schedule make_schedule(const AttentionArguments& arguments, const Tile& tile) {
    const Splitter splitter(arguments, tile);
    const uint32_t block_count = max(splitter.get_divided_count(), 1u);
    const uint32_t blocks_per_split = block_count < kMinBlocksToSplit
                                          ? block_count
                                          : splitter.get_blocks_per_split(arguments.split_count);
    return {splitter.get_split(blockIdx.x % arguments.split_count, blocks_per_split),
            int((block_count + blocks_per_split - 1) / blocks_per_split)};
  }

  // The previous kernel may still write the past or the last indices. A prefetch reads no value,
  // and L2 stays coherent, so it is safe with the host's estimate of the key count.
  DEVICE static void prefetch_past(const CachedAttentionArguments& arguments) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x >= kWarpSize || !ptx::elect_one()) return;
    const QueryBlock<Problem, Config::kBlockM, false> tile(arguments,
                                                           blockIdx.x / arguments.split_count);
    const KeySplit split = make_schedule(arguments, tile).split;
    const int end_block = min(split.blocks.end, split.first + kMaxPrefetchedBlocks);
    const int begin = split.first * kBlockN;
    const int end =
        min(end_block * kBlockN, min(arguments.cache_rows.first_new_row, arguments.past_rows));
    if (begin >= end) return;
    UNROLL for (const CacheOperands& cache : arguments.caches) {
      ptx::bulk_prefetch_l2(cache.past.get_row(tile.batch(), tile.key_head(), begin),
                            (end - begin) * kHeadBytes);
    }
#endif
  }

  DEVICE void decode() {
    const auto [split, active_splits] = make_schedule(arguments_, tile_);
    const int split_index = blockIdx.x % split_count_;
    const SplitCounter counter(arguments_.counters + blockIdx.x / split_count_,
                               arguments_.counter_tag);
    if (split_index < active_splits) {
      if constexpr (kRotates) zero_queries();
      this->compute_row_addresses();
    }
    ptx::pdl_wait_and_trigger();
    if (tile_.is_first_of_head()) {
      zero_unused_rows<Problem>(arguments_, tile_.batch(), tile_.key_head(), sequence_,
                                split_index * kThreads + threadIdx.x, split_count_ * kThreads);
    }
    if (split_index >= active_splits) return;

    if (!split.is_empty()) {
      if constexpr (!kRotates) this->load_queries();
      this->load_block(split.first, *this);
      if (active_splits > 1) counter.initialize();
      load_new_rows(split_index == 0 && tile_.is_first_of_head());
      this->run_mainloop(split, *this);
    }
    Partial* const warp_partials = this->store_warp_partials();
    // The second iteration, in the last thread block to finish, combines all the splits.
    NO_UNROLL for (bool is_partial = active_splits > 1;; is_partial = false) {
      this->combine(warp_partials, kWarps, is_partial, *this);
      if (!is_partial || !counter.arrive(active_splits)) return;
      reduce_splits(this->partials() + (blockIdx.x - split_index), active_splits, warp_partials);
    }
  }

  // The GEMM also reads the tile's unused rows and padding.
  DEVICE void zero_queries() const {
    uint4* const chunks = queries_.template get_pointer<uint4>(0, 0);
    UNROLL for (int first = 0; first < QueryTile::kBytes / kVectorBytes; first += kThreads) {
      if (first + threadIdx.x < QueryTile::kBytes / kVectorBytes) chunks[first + threadIdx.x] = {};
    }
  }

  // Writes the new keys and values to `new_rows_`, and rotated queries to their tile.
  DEVICE void load_new_rows(bool appends) const {
    constexpr int kCountPerRow = NewVector<Problem>::kCountPerRow;
    const int cache_rows = 2 * sequence_.new_row_count;
    const int vector_count = (cache_rows + (kRotates ? tile_.count() : 0)) * kCountPerRow;
    NO_UNROLL for (int first = this->warp_ * kWarpSize; first < vector_count; first += kThreads) {
      const uint32_t index = first + get_lane_index();
      const int row_index = index / kCountPerRow, query_row = row_index - cache_rows;
      const bool is_valid = index < vector_count, is_query = kRotates && query_row >= 0;
      NewRow row = {row_index % 2, tile_.key_head(), row_index / 2};
      if (is_query) {
        const QueryIndex query = tile_[query_row];
        row = {kQueryRole, query.head, query.index};
      }
      const NewVector<Problem> vector(arguments_, tile_.batch(), sequence_, row, index, is_valid);
      if (!is_valid) continue;
      if (is_query) {
        vector.store(
            [&](int offset) { return queries_.template get_pointer<char>(query_row, offset); });
        continue;
      }
      vector.store(reinterpret_cast<char*>(new_rows_[row.role][row.token]));
      if (appends) {
        const auto& present = arguments_.caches[row.role].present;
        vector.store(present.get_row(tile_.batch(), row.head, sequence_.first_new_row + row.token));
      }
    }
  }

  // The launcher disables block skipping for a copy, so every tile of the past gets here once.
  DEVICE void copy_to_present(const CacheOperands& cache, KeyTile tile, int first_key,
                              int row_count) const {
    if (cache.is_in_place) return;
    auto* const present =
        reinterpret_cast<uint4*>(cache.present.get_row(tile_.batch(), tile_.key_head(), first_key));
#pragma unroll 4
    for (uint32_t i = threadIdx.x; int(i) < row_count * kRowChunks; i += kThreads) {
      present[i] = *tile.template get_pointer<uint4>(i / kRowChunks, i % kRowChunks * kVectorBytes);
    }
  }

  // Each warp reduces a share of the splits, which keeps more loads in flight.
  DEVICE void reduce_splits(const Partial* partials, int count, Partial* warp_partials) const {
    const int count_per_warp = (count + kWarps - 1) / kWarps, first = this->warp_ * count_per_warp;
    NO_UNROLL for (int i = get_lane_index(); i < tile_.count() * Combiner::kVectorsPerRow;
                   i += kWarpSize) {
      Combiner combiner(i);
      combiner.accumulate(partials + first, min(count_per_warp, count - first));
      combiner.store_partial(warp_partials[this->warp_]);
    }
    __syncthreads();
  }

  const CachedAttentionArguments& arguments_;
  const CachedSequence sequence_;
  NewRows& new_rows_;  // in shared memory
  const bool copies_past_;
};

}  // namespace onnxopt::cuda
