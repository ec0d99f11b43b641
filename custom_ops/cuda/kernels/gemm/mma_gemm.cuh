// The GEMM on ldmatrix and mma.sync, with one tile per block. Its pipeline has several cp.async
// stages, or on sm_75 two stages and a third in registers. gemm_variants.py describes the fields of
// `Config`.
#pragma once

#include "cuda/kernels/common/mma_tiles.cuh"
#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/gemm/prefetch.cuh"
#include "cuda/kernels/gemm/split_k.cuh"

namespace onnxopt::cuda {

// A loader selects the block's tile, and copies each K block to a destination of tile_copy.cuh.
// This one reads a row-major input as A and a packed weight as B.
template <class Problem, class Config>
class LinearLoader {
  static constexpr int kStageKBytes = Config::kStageKBytes;
  static constexpr int64_t kPitch = Problem::kInputPitch;
  using SmemTileB = SmemTile<Config::kBlockN, kStageKBytes, Config::kThreads>;

 public:
  using Arguments = GemmArguments;
  using SmemTileA = SmemTile<Config::kBlockM, kStageKBytes, Config::kThreads>;
  static constexpr bool kIsBConstant = true;

  DEVICE explicit LinearLoader(const Arguments& arguments)
      : LinearLoader(arguments, limit_rows(arguments.rows, arguments.row_limit)) {}

  DEVICE LinearLoader(const Arguments& arguments, int rows) : arguments_(arguments) {
    const TileScheduler<Config::kBlockM, Config::kBlockN> scheduler(rows, Problem::kColumns);
    has_tile = blockIdx.x < scheduler.count();
    tile = has_tile ? scheduler[blockIdx.x] : Coord{};
    end_row = rows;
    const int row = tile.row + SmemTileA::get_copy_row(),
              column = tile.column + SmemTileB::get_copy_row();
    const int byte_offset = SmemTileA::get_copy_chunk() * kVectorBytes;
    a_ = static_cast<const char*>(arguments.input) + row * get_input_pitch() + byte_offset;
    b_ = static_cast<const char*>(arguments.weight) + int64_t{column} * kBlockKBytes +
         get_packed_offset(byte_offset);
    remaining_rows_ = end_row - row;
    remaining_columns_ = Problem::kPackedColumns - column;
  }

  bool has_tile;  // the grid is sized for the padded rows
  Coord tile;
  int end_row;

  DEVICE const GemmArguments& gemm_arguments() const { return arguments_; }
  DEVICE static int k_block_count() { return (kPitch + kStageKBytes - 1) / kStageKBytes; }

  DEVICE void copy_a(auto& destination, int k_block) const {
    SmemTileA::copy(destination, [&](int offset) {
      return ChunkSource{a_ + int64_t{k_block} * kStageKBytes + offset * get_input_pitch(),
                         offset < remaining_rows_ && is_k_in_bounds(k_block)};
    });
  }

  DEVICE void copy_b(auto& destination, int k_block) const {
    constexpr bool kHasOnlyFullTiles = Problem::kPackedColumns % Config::kBlockN == 0;
    SmemTileB::copy(destination, [&](int offset) {
      return ChunkSource{
          b_ + get_packed_offset(int64_t{k_block} * kStageKBytes) + offset * kBlockKBytes,
          (kHasOnlyFullTiles || offset < remaining_columns_) && is_k_in_bounds(k_block)};
    });
  }

  template <int kCount>
  DEVICE static void load_b_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int column,
                                      int k_step) {
    SmemTileB::load_b_fragments(fragments, tile, column, k_step);
  }

 private:
  DEVICE int64_t get_input_pitch() const {
    return kPitch + arguments_.gaps.input * kSizeOf<typename Problem::Input>;
  }

  DEVICE static bool is_k_in_bounds(int k_block) {
    return k_block * SmemTileA::kRowChunks + SmemTileA::get_copy_chunk() <
           int{kPitch / kVectorBytes};
  }

  DEVICE static int64_t get_packed_offset(uint64_t byte_offset) {
    return byte_offset / kBlockKBytes * kBlockKBytes * Problem::kPackedColumns +
           byte_offset % kBlockKBytes;
  }

  const Arguments& arguments_;
  const char *a_, *b_;
  int remaining_rows_, remaining_columns_;
};

template <class Problem, class Config, template <class, class> class LoaderTemplate = LinearLoader>
class MmaGemm {
  static constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN,
                       kStageKBytes = Config::kStageKBytes;
  static constexpr int kStages = Config::kStages, kSplits = Config::kSplits;
  static constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN;
  static constexpr int kWarpsN = kBlockN / kWarpN;
  static constexpr int kWarpsPerSplit = kBlockM / kWarpM * kWarpsN;

  // The rest of a stage is the loader's B tile, which is smaller for a quantized weight.
  static constexpr int kABytes = kBlockM * kStageKBytes,
                       kStageBytes = Config::kSharedBytes / kStages;
  static constexpr int kKSteps = kStageKBytes / kSplits / kMmaKBytes;  // per warp and stage
  static constexpr int kSlotBytes = Config::kThreads * kVectorBytes;

  static constexpr bool kHasBlockScales = kIsSame<typename Problem::Input, S8>;

  using Loader = LoaderTemplate<Problem, Config>;
  using Mma = WarpMma<typename Problem::Input, kWarpM, kWarpN, Config::kIs3xTf32>;
  using AccumulatorLayout = FragmentLayout<kWarpM / 16, 16, kWarpN, Problem::kVectorSize>;

  static_assert(Config::kThreads == kWarpsPerSplit * kSplits * kWarpSize,
                "kThreads must match the warp tiling");
  static_assert(
      Config::kSharedBytes % (kStages * 128) == 0 && (kIsTuring ? kStages == 2 : kStages >= 3),
      "kSharedBytes must hold kStages aligned stages: 2 on sm_75, and otherwise at least 3");
  static_assert(kKSteps % 2 == 0, "double-buffered fragments require an even kKSteps");

 public:
  DEVICE explicit MmaGemm(const typename Loader::Arguments& arguments)
      : loader_(arguments),
        smem_(ptx::get_dynamic_smem_address()),
        split_(threadIdx.x / kWarpSize / kWarpsPerSplit % kSplits),
        warp_origin_{int(threadIdx.x / kWarpSize % kWarpsPerSplit / kWarpsN) * kWarpM,
                     int(threadIdx.x / kWarpSize % kWarpsN) * kWarpN} {}

  DEVICE void run() {
    if (!loader_.has_tile) return ptx::pdl_wait_and_trigger();
    if constexpr (Loader::kIsBConstant) {
      UNROLL for (int i = 0; i < kStages - 1; ++i) copy_b(i, i);
    }
    ptx::pdl_wait_and_trigger();
    UNROLL for (int i = 0; i < kStages - 1; ++i) {
      if constexpr (!Loader::kIsBConstant) copy_b(i, i);
      copy_a_and_commit(i, i);
    }

    const Coord tile = loader_.tile;
    Mma mma;
    if constexpr (kSplits > 1) {
      using Reduction = SplitKEpilogue<Problem, kBlockM, kBlockN, Config::kThreads, kSplits, false>;
      static_assert(Reduction::kSharedBytes <= Config::kSharedBytes,
                    "the split-K partials must fit in the stages' memory");
      Reduction epilogue(loader_.gemm_arguments(), smem_, tile, loader_.end_row, 0);
      run_mainloop(mma);
      __syncthreads();
      epilogue.template store_partials<AccumulatorLayout>(mma.accumulators, warp_origin_, split_);
      __syncthreads();
      epilogue.apply();
    } else {
      // A large tile's mainloop has no spare registers for the epilogue's operands, least of all
      // with a stage in registers.
      constexpr int kAccumulatorSets =
          Config::kIs3xTf32 || kIsSame<typename Problem::Input, E4M3> || kHasBlockScales ? 2 : 1;
      constexpr bool kIsLargeTile =
          sizeof(mma.accumulators) / 4 * kAccumulatorSets > (kIsTuring ? 32 : 64);
      if constexpr (kIsLargeTile) run_mainloop(mma);
      Epilogue<Problem, AccumulatorLayout, kBlockN, kIsLargeTile ? 32 : 48> epilogue(
          loader_.gemm_arguments(),
          AccumulatorLayout::get_first_coord(
              {tile.row + warp_origin_.row, tile.column + warp_origin_.column}),
          loader_.end_row);
      if constexpr (!kIsLargeTile) run_mainloop(mma);
      epilogue.apply([&](int row, int vector, auto& values) {
        AccumulatorLayout::read(mma.accumulators, row, vector, values);
      });
    }
  }

 private:
  // Where registers allow, fragments are loaded from shared memory one step ahead of their use,
  // also across stages. K blocks past the end are zero-filled, which keeps the loop free of
  // branches.
  DEVICE void run_mainloop(Mma& mma) {
    constexpr bool kNeedsManyRegisters =
        kHasBlockScales ||
        (kWarpM * kWarpN > 64 * 32 && !kIsSame<Loader, LinearLoader<Problem, Config>>);
    constexpr bool kLoadsAhead =
        kHasMma<typename Problem::Input> && !(kIsTuring && kNeedsManyRegisters);
    typename Mma::Operands operands[2];
    typename Mma::BlockScales scales;
    int read_stage = 0, write_stage = kStages - 1;
    wait_for_stage(read_stage, 0);
    if (kLoadsAhead) load_fragments(operands[0], read_stage, 0);
    NO_UNROLL for (int k_block = 0; k_block < loader_.k_block_count(); ++k_block) {
      UNROLL for (int k_step = 0; k_step < kKSteps; ++k_step) {
        if (!kLoadsAhead) load_fragments(operands[k_step % 2], read_stage, k_step);
        if constexpr (kHasBlockScales) {
          static_assert(kScaledBlockK == 2 * kMmaKBytes, "a block must take two steps");
          if (k_step % 2 == 0) {
            Loader::load_scales(scales, get_smem_b(read_stage), warp_origin_,
                                split_ * kKSteps + k_step);
          }
        }
        if (k_step == kKSteps - 1) {
          write_stage = read_stage;
          read_stage = read_stage == kStages - 1 ? 0 : read_stage + 1;
          wait_for_stage(read_stage, k_block + 1);
        }
        if (kLoadsAhead)
          load_fragments(operands[(k_step + 1) % 2], read_stage, (k_step + 1) % kKSteps);
        if constexpr (!kIsTuring) {
          if (k_step == 0) copy_b(write_stage, k_block + kStages - 1);
          if (k_step == kKSteps / 2 - 1) copy_a_and_commit(write_stage, k_block + kStages - 1);
        }
        mma.accumulate(operands[k_step % 2]);
        if (kHasBlockScales && k_step % 2 == 1) mma.promote(scales);
      }
      mma.promote();
    }
    if constexpr (Loader::kIsBConstant) {
      prefetch_next_weight<Config::kThreads>(loader_.gemm_arguments(), threadIdx.x);
    }
    ptx::cp_async_wait_group<0>();
    mma.finalize();
  }

  // Makes `k_block` readable in `stage`. The barrier also frees the stage that was being read.
  DEVICE void wait_for_stage(int stage, int k_block) {
    if constexpr (kIsTuring) {
      registers_a_.store(get_smem_a(stage));
      registers_b_.store(get_smem_b(stage));
      copy_b(stage, k_block + 1);
      copy_a_and_commit(stage, k_block + 1);
    }
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
  }

  DEVICE uint32_t get_smem_a(int stage) const { return smem_ + stage * kStageBytes; }
  DEVICE uint32_t get_smem_b(int stage) const { return get_smem_a(stage) + kABytes; }

  DEVICE void copy_b(int stage, int k_block) {
    if constexpr (kIsTuring) return loader_.copy_b(registers_b_, k_block);
    const DirectCopy destination{get_smem_b(stage)};
    loader_.copy_b(destination, k_block);
  }

  DEVICE void copy_a_and_commit(int stage, int k_block) {
    if constexpr (kIsTuring) return loader_.copy_a(registers_a_, k_block);
    const DirectCopy destination{get_smem_a(stage)};
    loader_.copy_a(destination, k_block);
    ptx::cp_async_commit_group();
  }

  DEVICE void load_fragments(typename Mma::Operands& operands, int stage, int warp_k_step) const {
    using SmemTileA = SmemTile<kBlockM, kStageKBytes, Config::kThreads>;
    const int k_step = split_ * kKSteps + warp_k_step;
    SmemTileA::load_a_fragments(operands.a, get_smem_a(stage), warp_origin_.row, k_step);
    Loader::load_b_fragments(operands.b, get_smem_b(stage), warp_origin_.column, k_step);
  }

  const Loader loader_;
  const uint32_t smem_;
  const int split_;          // the warp's slice of each stage's K
  const Coord warp_origin_;  // within the tile
  // Only for sm_75. A block-quantized weight has three arrays, each with a last slot of its own.
  RegisterCopy<kABytes / kSlotBytes> registers_a_;
  RegisterCopy<(kStageBytes - kABytes) / kSlotBytes + 3> registers_b_;
};

}  // namespace onnxopt::cuda
