// The GEMM for up to 8 rows, which is bound by the weight's bandwidth. Weights go from global
// memory straight into registers, as the A operand of mma.sync; the input's rows are its 8 columns
// of B.
//
// A dot product may take K in any order. So each lane takes one contiguous chunk of a step's K, in
// both operands, and no value moves between lanes. gemm_variants.py describes `Config`.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/mma_tiles.cuh"
#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/gemm/gemv_input.cuh"
#include "cuda/kernels/gemm/gemv_weights.cuh"
#include "cuda/kernels/gemm/prefetch.cuh"

namespace onnxopt::cuda {

// `Source` is the input's stored type, and `Weights` a class of gemv_weights.cuh.
template <class Problem, class Config, class Source, int kNormParameters, class Weights>
class Gemv {
  using Operand = typename Problem::Input;
  using Chunk = typename Weights::Chunk;
  using Input = GemvInput<Problem, Config, Source, kNormParameters, Weights::kVectorsPerChunk>;
  static constexpr int kMmaRows = 8, kMmaColumns = 16;
  static constexpr int kBlockM = Config::kBlockM, kBlockN = Config::kBlockN;
  static constexpr int kSplits = Config::kSplits, kColumnWarps = kCeilDiv<kBlockN, kMmaColumns>;
  static constexpr int kLaneColumns = kBlockN < kMmaColumns ? 1 : 2;
  static constexpr int kWarpSteps = kCeilDiv<Input::kStepCount, kSplits>;
  static constexpr int kStages = Config::kStages;  // steps in flight in each warp
  // Shared memory starts with the accumulators, as [split][column][row].
  static constexpr int kColumnBytes = kMmaRows * 4,
                       kSplitBytes = kColumnWarps * kMmaColumns * kColumnBytes;

  // The tensor cores have time to spare, so float32 gets its full accuracy whatever use_tf32 says.
  using Mma = WarpMma<Operand, kMmaColumns, kMmaRows, kIsSame<Operand, F32>>;

  static_assert(Config::kThreads == kSplits * kColumnWarps * kWarpSize && kBlockM <= kMmaRows,
                "kThreads must match the warp tiling, and one MMA must cover the rows");
  static_assert(kStages == kWarpSteps || (kStages & (kStages - 1)) == 0,
                "Weights needs a power of 2 for kStages, unless the stages hold every step");
  static_assert(Config::kSharedBytes ==
                    kSplits * kSplitBytes + Input::kStatisticsBytes + kBlockM * Input::kPitch,
                "kSharedBytes must end with the staged rows, since the launcher omits unused ones");

 public:
  DEVICE explicit Gemv(const GemmArguments& arguments)
      : arguments_(arguments),
        smem_(ptx::get_dynamic_smem_address()),
        lane_(threadIdx.x % kWarpSize),
        split_(threadIdx.x / kWarpSize / kColumnWarps) {}

  DEVICE void run() {
    // The next kernel loads its weights while this one waits and runs.
    ptx::griddepcontrol_launch_dependents();
    constexpr uint32_t kColumnTiles = kCeilDiv<Problem::kPackedColumns, kBlockN>;
    const int first_row = blockIdx.x / kColumnTiles * kBlockM;
    const int rows = min(limit_rows(arguments_.rows, arguments_.row_limit) - first_row, kBlockM);
    if (rows <= 0) return ptx::pdl_wait_and_trigger();
    first_column_ = blockIdx.x % kColumnTiles * kBlockN;

    const uint32_t input_smem = smem_ + kSplits * kSplitBytes;
    const Weights weights = locate_weights(0);
    UNROLL for (int stage = 0; stage < kStages; ++stage) load_stage(weights, 0, stage);
    Input input(arguments_, input_smem, first_row, rows);
    ptx::pdl_wait_and_trigger();

    // The epilogue's constructor loads its operands, for which a full pipeline leaves the prologue
    // no registers.
    constexpr bool kIsPipelineFull = kStages * kLaneColumns > 6 || kStages < kWarpSteps;
    if constexpr (kIsPipelineFull) input.stage_rows();
    // Each thread finishes two rows of two columns, which are adjacent when packed too.
    const int row = threadIdx.x % 4 * 2, column = threadIdx.x / 4 * 2;
    const bool has_outputs = column < kBlockN && row < rows;
    const int output_column = get_column_at(first_column_ + column % kBlockN, Problem::kVectorSize);
    Epilogue<Problem, ColumnLayout<2, 2>, kCeilDiv<kBlockN, 32> * 32, 16> epilogue(
        arguments_, {first_row + row, output_column}, first_row + (has_outputs ? rows : 0));
    if constexpr (!kIsPipelineFull) input.stage_rows();
    __syncthreads();

    Mma mma;
    run_mainloop(mma, Input::get_lane_address(input_smem, min(lane_ / 4, rows - 1), lane_ % 4));
    prefetch_next_weight<Config::kThreads>(arguments_, threadIdx.x);
    const uint32_t warp_partials = smem_ + threadIdx.x / kWarpSize * kMmaColumns * kColumnBytes;
    UNROLL for (int i = 0; i < kLaneColumns; ++i) {
      ptx::st_shared<2>(warp_partials + i * 8 * kColumnBytes + lane_ * 8,
                        mma.accumulators[0] + 2 * i);
    }
    __syncthreads();
    if (!has_outputs) return;

    float sums[2][2] = {};  // by column and row
    UNROLL for (int split = 0; split < kSplits; ++split) {
      UNROLL for (int i = 0; i < 2; ++i) {
        float partial[2];
        ptx::ld_shared<2, false>(
            partial, smem_ + split * kSplitBytes + (column + i) * kColumnBytes + row * 4);
        UNROLL for (int j = 0; j < 2; ++j) sums[i][j] += partial[j];
      }
    }
    epilogue.store_results([&](int index, int, float (&values)[2]) {
      UNROLL for (int i = 0; i < 2; ++i) values[i] = sums[i][index];
    });
  }

 private:
  // Warps take steps in turn. `index` counts the calling warp's.
  DEVICE int get_step(int index) const { return index * kSplits + split_; }
  DEVICE bool has_step(int index) const {
    return index < Input::kStepCount / kSplits ||
           (index < kWarpSteps && get_step(index) < Input::kStepCount);
  }

  // Lanes beyond the block's columns or the weight's repeat a column, whose results go unused.
  DEVICE Weights locate_weights(int index) const {
    const int warp_column = threadIdx.x / kWarpSize % kColumnWarps * kMmaColumns;
    int column = first_column_ + warp_column + lane_ / 4 % kBlockN;
    if constexpr (Problem::kPackedColumns % kBlockN != 0) {
      column = column < Problem::kPackedColumns ? column : 0;
    }
    return {arguments_.weight, uint32_t(get_step(index) * kChunksPerStep + lane_ % 4), column};
  }

  // `weights` points at the warp's step `first`.
  DEVICE void load_stage(const Weights& weights, int first, int stage) {
    // Otherwise a predicated load would keep the previous chunk alive, in other registers.
    UNROLL for (Chunk& chunk : chunks_[stage]) chunk = {};
    if (!has_step(first + stage)) return;
    UNROLL for (int i = 0; i < kLaneColumns; ++i) {
      weights.load(chunks_[stage][i], stage * kSplits * kChunksPerStep, 8 * i);
    }
  }

  DEVICE void run_mainloop(Mma& mma, uint32_t input_address) {
    NO_UNROLL for (int first = 0; first < kWarpSteps; first += kStages) {
      const Weights next_weights = locate_weights(first + kStages);
      UNROLL for (int stage = 0; stage < kStages; ++stage) {
        // A loop needs this branch even where it is never taken. Given one basic block, ptxas
        // unpacks every stage ahead of the first MMA, and spills.
        uint32_t step = get_step(first + stage);
        if constexpr (kStages < kWarpSteps) ptx::fence_operand(step);
        if (step >= Input::kStepCount) break;
        multiply_step(mma, chunks_[stage], input_address, step);
        if constexpr (kStages < kWarpSteps) load_stage(next_weights, first + kStages, stage);
      }
    }
    mma.finalize();
  }

  DEVICE static void multiply_step(Mma& mma, const Chunk (&chunks)[kLaneColumns],
                                   uint32_t input_address, int step) {
    UNROLL for (int vector = 0; vector < Weights::kVectorsPerChunk; ++vector) {
      float input[4];
      ptx::ld_shared<4, false>(input, input_address + Input::get_offset(step, vector));
      UNROLL for (int first_word = 0; first_word < 4; first_word += 2) {
        typename Mma::Operands operands{};
        UNROLL for (int word = 0; word < 2; ++word) {
          operands.b[0][word] = __float_as_uint(input[first_word + word]);
          UNROLL for (int i = 0; i < kLaneColumns; ++i) {
            operands.a[0][2 * word + i] = chunks[i].get_word(vector, first_word + word);
          }
        }
        mma.accumulate(operands);
      }
    }
  }

  const GemmArguments& arguments_;
  const uint32_t smem_;
  const int lane_, split_;
  int first_column_;  // as packed
  Chunk chunks_[kStages][kLaneColumns];
};

}  // namespace onnxopt::cuda
