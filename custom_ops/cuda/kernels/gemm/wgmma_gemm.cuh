// The warp-specialized GEMM for sm_90a. Two producer warps load A and B by TMA, and one or two
// consumer warpgroups run wgmma and the epilogue. gemm_variants.py describes the fields of
// `Config`.
#pragma once

#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/gemm/pipeline.cuh"
#include "cuda/kernels/gemm/prefetch.cuh"
#include "cuda/kernels/gemm/split_k.cuh"

namespace onnxopt::cuda {

// A loader enumerates the tiles, and loads one K block of a tile's operands. This one reads a
// row-major input as A and a packed weight as B. TMA zero-fills out-of-bounds elements.
template <class Problem, class Config>
class LinearTmaLoader {
  static constexpr int kMulticast = Config::kMulticast;

 public:
  using Arguments = GemmArguments;
  using Tile = Coord;
  template <int kMTiles, int kMTileStride>
  using AccumulatorLayout =
      FragmentLayout<kMTiles, kMTileStride, Config::kBlockN, Problem::kVectorSize>;
  static constexpr bool kIsBConstant = true;

  DEVICE explicit LinearTmaLoader(const Arguments& arguments)
      : LinearTmaLoader(arguments, limit_rows(arguments.rows, arguments.row_limit)) {}
  DEVICE LinearTmaLoader(const Arguments& arguments, int rows)
      : arguments_(arguments), rows_(rows), scheduler_(rows, Problem::kColumns) {}

  DEVICE const GemmArguments& gemm_arguments() const { return arguments_; }
  DEVICE static int k_block_count() {
    static_assert(Config::kSplits <= Problem::kKBlockCount,
                  "every split needs at least one K block");
    return Problem::kKBlockCount;
  }

  // A tile here covers a whole cluster.
  DEVICE uint32_t tile_count() const { return scheduler_.count(); }
  DEVICE Tile get_tile(uint32_t index) const { return scheduler_[index]; }
  // The range of output rows of the matrix that contains the tile.
  DEVICE static int first_row(const Tile&) { return 0; }
  DEVICE int end_row(const Tile&) const { return rows_; }

  // These two return a function of (destination, barrier, k_block).
  DEVICE auto make_a_loader(const Tile& tile) const {
    uint32_t row = tile.row;
    ptx::fence_operand(row);
    return [=, map = &arguments_.input_map](uint32_t destination, uint32_t barrier, int k_block) {
      ptx::tma_load(destination, barrier, map, k_block * Problem::kBlockK, row);
    };
  }

  // Loads this block's slice of the multicast columns, which starts at `tile.column`.
  DEVICE auto make_b_loader(const Tile& tile) const {
    return [=, map = &arguments_.weight_map](uint32_t destination, uint32_t barrier, int k_block) {
      if constexpr (kMulticast == 1) {
        ptx::tma_load(destination, barrier, map, 0, get_packed_row(tile, k_block));
      } else {
        ptx::tma_load_multicast(destination, barrier, map, 0, get_packed_row(tile, k_block),
                                (1 << kMulticast) - 1);
      }
    };
  }

  DEVICE void prefetch_b(const Tile& tile, int k_block) const {
    ptx::tma_prefetch_to_l2(&arguments_.weight_map, 0, get_packed_row(tile, k_block));
  }

 private:
  DEVICE static int get_packed_row(const Tile& tile, int k_block) {
    return k_block * Problem::kPackedColumns + tile.column;
  }

  const Arguments& arguments_;
  const int rows_;
  const TileScheduler<Config::kBlockM * kMulticast, Config::kBlockN> scheduler_;
};

template <class Problem, class Config,
          template <class, class> class LoaderTemplate = LinearTmaLoader>
class WgmmaGemm {
  using Loader = LoaderTemplate<Problem, Config>;
  using Tile = typename Loader::Tile;
  using Input = typename Problem::Input;

  static constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN;
  static constexpr int kMulticast = Config::kMulticast, kSplits = Config::kSplits;
  static constexpr int kClusterSize = kMulticast * kSplits;
  static constexpr int kWarpgroupSize = 4 * kWarpSize, kWgmmaM = 64;
  static constexpr int kConsumerWarps = 4 * Config::kWarpgroups;

  // In ping-pong, warpgroups alternate whole tiles. Otherwise they split each tile's rows.
  static constexpr int kConcurrentTiles = Config::kIsPingPong ? 2 : 1;
  static constexpr int kWarpgroupsPerTile = Config::kWarpgroups / kConcurrentTiles;
  static constexpr int kWarpgroupM = kBlockM / kWarpgroupsPerTile;
  static constexpr int kMTiles = kWarpgroupM / kWgmmaM;
  using AccumulatorLayout = typename Loader::template AccumulatorLayout<kMTiles, kWgmmaM>;
  using Accumulators = typename AccumulatorLayout::Accumulators;

  // Three warpgroups start with 168 registers per thread, and the producers give up what they do
  // not need. A single consumer warpgroup keeps 168, which leaves room for a second block per SM.
  static constexpr bool kReallocatesRegisters = Config::kWarpgroups == 2;
  static constexpr int kProducerRegisters = 40,
                       kConsumerRegisters = kReallocatesRegisters ? 232 : 168;
  static constexpr int kSpareRegisters = kConsumerRegisters - sizeof(Accumulators) / 4 - 56;

  // With e4m3, tensor cores accumulate with only 13 mantissa bits. For a long K, the partial
  // results are promoted to a second set of registers every kPromotionInterval K blocks.
  static constexpr int kPromotionInterval = Config::kPromotionInterval;
  static constexpr bool kPrefetchesEpilogue =
      kPromotionInterval == 0 || sizeof(Accumulators) / 4 <= 32;

  static constexpr int kABytes = kBlockM * kBlockKBytes, kBBytes = kBlockN * kBlockKBytes;
  using MainloopPipeline = Pipeline<Config::kStages, kABytes + kBBytes, kMulticast>;

  static constexpr int kOrderBarrier = 1;  // and 2: one per warpgroup
  static constexpr int kStagesFreeBarrier = 3;

  static_assert(MainloopPipeline::kSharedBytes == Config::kSharedBytes,
                "kSharedBytes must match the pipeline's size");
  static_assert(Config::kThreads ==
                    (kReallocatesRegisters ? 3 * kWarpgroupSize : kWarpgroupSize + 2 * kWarpSize),
                "kThreads must cover the consumer warpgroups and the producers");
  static_assert(
      kWarpgroupM % kWgmmaM == 0 && kBlockN / kMulticast % 8 == 0,
      "a warpgroup needs a multiple of 64 rows, and a multicast slice a multiple of 8 columns");
  static_assert(kSplits == 1 || (Config::kWarpgroups == 1 && kMulticast == 1),
                "split-K requires one warpgroup and no multicast");

 public:
  DEVICE explicit WgmmaGemm(const typename Loader::Arguments& arguments)
      : loader_(arguments),
        pipeline_(ptx::get_dynamic_smem_address()),
        cluster_rank_(blockIdx.x % kClusterSize) {}

  DEVICE void run() {
    // The grid is sized for the padded rows. All blocks of a cluster exit together.
    if (first_tile_index() >= loader_.tile_count()) return ptx::pdl_wait_and_trigger();
    // The shuffle tells the compiler that `warp`, and all that derives from it, is warp-uniform.
    const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
    if (threadIdx.x == kConsumerWarps * kWarpSize) {
      ptx::prefetch_tensor_map(&loader_.gemm_arguments().weight_map);
    }
    if (threadIdx.x == 0) pipeline_.initialize(2, 4 * kWarpgroupsPerTile);
    __syncthreads();
    if constexpr (kMulticast > 1) ptx::cluster_sync();

    if (warp >= kConsumerWarps) {
      if constexpr (kReallocatesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
      if (warp == kConsumerWarps && ptx::elect_one()) produce_b();
      if (warp == kConsumerWarps + 1 && ptx::elect_one()) produce_a();
      if constexpr (kSplits > 1) {
        __syncwarp();
        ptx::cluster_sync();  // with the consumers, once they have stored their partials
      }
    } else {
      if constexpr (kReallocatesRegisters) ptx::setmaxnreg_inc<kConsumerRegisters>();
      ptx::pdl_wait_and_trigger();
      if constexpr (kSplits > 1) {
        compute_split_tile(warp);
      } else {
        compute_tiles(warp);
      }
    }
    // Other blocks may still be reading this block's partials.
    if constexpr (kSplits > 1) ptx::cluster_sync();
  }

 private:
  // A cluster takes every tile_stride()-th tile. Blocks that share B are adjacent along M.
  DEVICE static uint32_t first_tile_index() { return blockIdx.x / kClusterSize; }
  DEVICE static uint32_t tile_stride() { return gridDim.x / kClusterSize; }
  DEVICE Tile get_block_tile(uint32_t tile_index) const {
    Tile tile = loader_.get_tile(tile_index);
    tile.row += cluster_rank_ % kMulticast * kBlockM;
    return tile;
  }

  DEVICE int first_k_block() const {
    return kSplits == 1 ? 0 : cluster_rank_ * loader_.k_block_count() / kSplits;
  }
  DEVICE int end_k_block() const {
    return kSplits == 1 ? loader_.k_block_count()
                        : (cluster_rank_ + 1) * loader_.k_block_count() / kSplits;
  }

  DEVICE void produce_b() {
    const int column_offset = cluster_rank_ % kMulticast * (kBlockN / kMulticast);
    for (uint32_t tile_index = first_tile_index(); tile_index < loader_.tile_count();
         tile_index += tile_stride()) {
      Tile tile = loader_.get_tile(tile_index);
      tile.column += column_offset;
      const auto load = loader_.make_b_loader(tile);
      if (!Loader::kIsBConstant && tile_index == first_tile_index()) ptx::pdl_wait_and_trigger();
      NO_UNROLL for (int k_block = first_k_block(); k_block < end_k_block();
                     ++k_block, pipeline_.advance()) {
        if constexpr (Loader::kIsBConstant && !kReallocatesRegisters) {
          if (k_block == first_k_block() + Config::kStages) prefetch_b(tile, k_block);
        }
        pipeline_.producer_acquire(kBBytes);
        load(pipeline_.stage_address() + kABytes + column_offset * kBlockKBytes,
             pipeline_.full_barrier(), k_block);
      }
    }
    if constexpr (kMulticast > 1) pipeline_.producer_tail();
  }

  // Under PDL, a small block may wait for the previous kernel with all of its stages full.
  DEVICE void prefetch_b(const Tile& tile, int begin) const {
    const int end = min(end_k_block(), begin + Config::kStages);
    NO_UNROLL for (int k_block = begin; k_block < end; ++k_block) loader_.prefetch_b(tile, k_block);
  }

  DEVICE void produce_a() {
    ptx::prefetch_tensor_map(&loader_.gemm_arguments().input_map);
    for (uint32_t tile_index = first_tile_index(); tile_index < loader_.tile_count();
         tile_index += tile_stride()) {
      // Wait as late as possible: all work after the wait adds to the model's latency.
      const auto load = loader_.make_a_loader(get_block_tile(tile_index));
      if (tile_index == first_tile_index()) ptx::pdl_wait_and_trigger();
      NO_UNROLL for (int k_block = first_k_block(); k_block < end_k_block();
                     ++k_block, pipeline_.advance()) {
        pipeline_.producer_acquire(kABytes);
        load(pipeline_.stage_address(), pipeline_.full_barrier(), k_block);
      }
    }
    // Not in produce_b, which can finish while the previous kernel still loads its own weight.
    if constexpr (Loader::kIsBConstant) prefetch_next_weight<1>(loader_.gemm_arguments(), 0);
  }

  DEVICE void compute_tiles(int warp) {
    const int ping_pong_index = Config::kIsPingPong ? warp / 4 : 0;
    const int warpgroup_row = Config::kIsPingPong ? 0 : warp / 4 * kWarpgroupM;
    pipeline_.skip(ping_pong_index * loader_.k_block_count());
    for (uint32_t tile_index = first_tile_index() + ping_pong_index * tile_stride();
         tile_index < loader_.tile_count(); tile_index += kConcurrentTiles * tile_stride()) {
      const Tile tile = get_block_tile(tile_index);
      const int row = loader_.first_row(tile) + tile.row + warpgroup_row + warp % 4 * 16;
      Accumulators accumulators = {};
      if constexpr (!kPrefetchesEpilogue) {
        run_ordered_mainloop(accumulators, warpgroup_row, tile_index, ping_pong_index);
      }
      Epilogue<Problem, AccumulatorLayout, kBlockN, kSpareRegisters> epilogue(
          loader_.gemm_arguments(), AccumulatorLayout::get_first_coord({row, tile.column}),
          loader_.end_row(tile));
      if constexpr (kPrefetchesEpilogue) {
        run_ordered_mainloop(accumulators, warpgroup_row, tile_index, ping_pong_index);
      }

      AccumulatorLayout::shuffle(accumulators);
      epilogue.apply([&](int row, int vector, auto& values) {
        AccumulatorLayout::read(accumulators, row, vector, values);
      });
    }
  }

  // The ordering also keeps a warpgroup from consuming a stage of an earlier phase.
  DEVICE void run_ordered_mainloop(Accumulators& accumulators, int warpgroup_row,
                                   uint32_t tile_index, int ping_pong_index) {
    if (Config::kIsPingPong && tile_index != first_tile_index()) {
      ptx::bar_sync(kOrderBarrier + ping_pong_index, 2 * kWarpgroupSize);
    }
    run_mainloop(accumulators, warpgroup_row, [&] {
      if (Config::kIsPingPong && tile_index + tile_stride() < loader_.tile_count()) {
        ptx::bar_arrive(kOrderBarrier + 1 - ping_pong_index, 2 * kWarpgroupSize);
      }
    });
    if constexpr (Config::kIsPingPong) pipeline_.skip(loader_.k_block_count());
  }

  // The grid has one cluster per tile, so the pipeline's memory can be reused for the partials.
  DEVICE void compute_split_tile(int warp) {
    using Reduction = SplitKEpilogue<Problem, kBlockM, kBlockN, kWarpgroupSize, kSplits, true>;
    static_assert(Reduction::kSharedBytes <= Config::kStages * (kABytes + kBBytes),
                  "the split-K partials must fit in the stages' memory");
    const Coord tile = get_block_tile(first_tile_index());
    Reduction epilogue(loader_.gemm_arguments(), ptx::get_dynamic_smem_address(), tile,
                       loader_.end_row(tile), cluster_rank_);
    Accumulators accumulators = {};
    run_mainloop(accumulators, 0, [] {});
    ptx::bar_sync(kStagesFreeBarrier, kWarpgroupSize);
    epilogue.template store_partials<AccumulatorLayout>(accumulators, {warp * 16, 0},
                                                        cluster_rank_);
    ptx::fence_release_cluster();
    ptx::cluster_sync();
    epilogue.apply();
  }

  // `on_last_issue` runs while the last K block is still in flight.
  template <class Callback>
  DEVICE void run_mainloop(Accumulators& accumulators, int warpgroup_row, Callback on_last_issue) {
    const int block_count = end_k_block() - first_k_block();
    if constexpr (kIsSame<Input, U8>) {
      int32_t sums[kMTiles][kBlockN / 2] = {};
      accumulate_k_blocks(sums, warpgroup_row, block_count, on_last_issue);
      copy_bits(accumulators, sums);
    } else if constexpr (kPromotionInterval == 0) {
      accumulate_k_blocks(accumulators, warpgroup_row, block_count, on_last_issue);
    } else {
      NO_UNROLL for (int remaining = block_count; remaining > 0; remaining -= kPromotionInterval) {
        Accumulators unpromoted = {};
        accumulate_k_blocks(unpromoted, warpgroup_row, min(remaining, kPromotionInterval), [&] {
          if (remaining <= kPromotionInterval) on_last_issue();
        });
        UNROLL for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          UNROLL for (int i = 0; i < kBlockN / 2; ++i) accumulators[m_tile][i] +=
              unpromoted[m_tile][i];
        }
      }
    }
  }

  // One K block stays in flight while the previous one is released, so tensor cores never idle.
  template <class Callback>
  DEVICE void accumulate_k_blocks(auto& accumulators, int warpgroup_row, int count,
                                  Callback on_last_issue) {
    fence_operands(accumulators);
    MainloopPipeline previous = pipeline_;
    NO_UNROLL for (int k_block = 0; k_block < count; ++k_block) {
      const uint64_t a_descriptor =
          ptx::make_wgmma_descriptor(pipeline_.stage_address() + warpgroup_row * kBlockKBytes);
      const uint64_t b_descriptor = make_b_descriptor(pipeline_.stage_address() + kABytes);
      pipeline_.consumer_wait();
      ptx::wgmma_fence();
      UNROLL for (int k_byte = 0; k_byte < kBlockKBytes; k_byte += kMmaKBytes) {
        UNROLL for (int m_tile = 0; m_tile < kMTiles; ++m_tile) {
          issue_wgmma(accumulators[m_tile], a_descriptor + m_tile * kWgmmaM * kBlockKBytes / 16,
                      b_descriptor, k_byte);
        }
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (k_block > 0) previous.consumer_release();
      previous = pipeline_;
      pipeline_.advance();
    }
    on_last_issue();
    ptx::wgmma_wait_group<0>();
    previous.consumer_release();
    fence_operands(accumulators);
  }

  // An N-major B operand is stored as consecutive square panels.
  DEVICE static uint64_t make_b_descriptor(uint32_t address) {
    return Problem::kIsBKMajor ? ptx::make_wgmma_descriptor(address)
                               : ptx::make_wgmma_descriptor(address, kPanelN * kBlockKBytes);
  }

  // Issues one instruction, at offset `k_byte` of the K block.
  DEVICE static void issue_wgmma(auto& accumulators, uint64_t a_descriptor, uint64_t b_descriptor,
                                 int k_byte) {
    if constexpr (Problem::kIsBKMajor) {
      ptx::wgmma<Input, kBlockN>(accumulators, a_descriptor + k_byte / 16,
                                 b_descriptor + k_byte / 16);
    } else {
      const int k = k_byte / kSizeOf<Input>;
      ptx::wgmma_trans_b<Input, kBlockN>(accumulators, a_descriptor + k_byte / 16,
                                         b_descriptor + k * kBlockKBytes / 16);
    }
  }

  // The compiler does not know that wgmma writes the accumulators asynchronously.
  DEVICE static void fence_operands(auto& accumulators) {
    UNROLL for (auto& m_tile : accumulators) {
      UNROLL for (auto& value : m_tile) ptx::fence_operand(value);
    }
  }

  const Loader loader_;
  MainloopPipeline pipeline_;
  const int cluster_rank_;  // within the cluster
};

}  // namespace onnxopt::cuda
