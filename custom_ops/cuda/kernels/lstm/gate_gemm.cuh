// A warp's slice of the gate GEMMs: all gates of the block's units, over every kSplits-th chunk of
// K. No two warps read the same inputs, so those go from L2 directly to registers.
#pragma once

#include "cuda/kernels/common/mma_tiles.cuh"
#include "cuda/kernels/lstm/exchange.cuh"
#include "cuda/kernels/lstm/scheduler.cuh"

namespace onnxopt::cuda {

// A K tile is one chunk per warp. The resident K tiles are those of the hidden state, followed by
// those of the input. The first kRegisterKTiles are in registers, and the rest in thread-private
// shared memory. Hidden chunks that are not resident are streamed from global memory at each use.
//
// A GRU's four partials are its update and reset gates, and its candidate's hidden and input terms.
template <class Element, class Config, bool kIsGru>
class GateGemm {
  static constexpr int kGroups = Config::kUnits / kLstmGroupUnits, kSplits = Config::kSplits;
  static constexpr int kHiddenKTiles = Config::kHiddenKTiles, kInputKTiles = Config::kInputKTiles;
  static constexpr int kResidentKTiles = kHiddenKTiles + kInputKTiles;
  static constexpr int kRegisterKTiles = Config::kRegisterKTiles;
  static constexpr int kKTileBytes = kSplits * kLstmChunkBytes;

  // A lane's fragments of a weight tile: two pairs of gates for each half of the chunk.
  struct WeightTile {
    Vector128 fragments[2][2];
  };
  using Mma = WarpMma<Element, 4 * kLstmGroupUnits, kLstmBatchTile, Config::kIs3xTf32>;

 public:
  static constexpr int kSharedBytes =
      (kResidentKTiles - kRegisterKTiles) * kGroups * kSplits * kWeightTileBytes;

  // `partials` and `smem_weights` are shared memory addresses. Reads only load-time constants.
  DEVICE GateGemm(const LstmBlockInfo& block, uint32_t partials, uint32_t smem_weights)
      : arguments_(block.arguments),
        group_bytes_(int64_t{arguments_.hidden_chunks + arguments_.input_chunks} *
                     kWeightTileBytes),
        remaining_groups_((arguments_.units - block.first_unit) / kLstmGroupUnits),
        weights_(arguments_.weights + lane() * kVectorBytes +
                 (int64_t{block.layer_direction} * arguments_.units + block.first_unit) /
                     kLstmGroupUnits * group_bytes_),
        smem_weights_(smem_weights + threadIdx.x * kVectorBytes),
        partials_(partials + GatePartials<Config>::get_offset(split(), lane() % 4 * 2, lane() / 4)),
        load_limit_(is_warp_active() ? arguments_.batch - lane() / 4 : 0),
        store_limit_(arguments_.batch - lane() % 4 * 2),
        input_bytes_(get_input_pitch(block) - first_byte()),
        hidden_bytes_(arguments_.units * kSizeOf<Element> - first_byte()),
        input_rows_(block.layer ? block.history() - arguments_.history_bytes : arguments_.input,
                    get_input_pitch(block), lane() / 4 - (block.layer ? 0 : arguments_.batch),
                    first_byte()),
        hidden_rows_(block.history(), arguments_.history_pitch,
                     lane() / 4 - block.time_stride * arguments_.batch,
                     block.direction * arguments_.units * kSizeOf<Element> + first_byte()) {
    ptx::fence_operand(partials_);  // keeps the compiler from rematerializing it at each store
    if (!is_warp_active()) return;
    UNROLL for (int k_tile = 0; k_tile < kResidentKTiles; ++k_tile) {
      const bool is_input = k_tile >= kHiddenKTiles;
      const int chunk = (k_tile - is_input * kHiddenKTiles) * kSplits + split();
      const bool is_valid = chunk < (is_input ? arguments_.input_chunks : arguments_.hidden_chunks);
      WeightTile tiles[kGroups];
      load(tiles, is_input * arguments_.hidden_chunks + chunk, is_valid);
      UNROLL for (int group = 0; group < kGroups; ++group)
          store_resident(tiles[group], k_tile, group);
    }
  }

  DEVICE static bool is_warp_active() {
    return Config::kThreads == kSplits * kWarpSize || split() < kSplits;
  }

  DEVICE void prefetch_input(const LstmTask& task, bool is_valid) {
    input_.prefetch(get_input_row(task, is_valid));
  }
  DEVICE void prefetch_hidden(const LstmTask& task, bool is_valid) {
    hidden_.prefetch(get_hidden_row(task, is_valid));
  }

  DEVICE void multiply_input(const LstmTask& task) {
    UNROLL for (Mma& mma : mmas_) mma = {};
    input_.wait(get_input_row(task));
    UNROLL for (int i = 0; i < kInputKTiles; ++i)
        accumulate_resident(kHiddenKTiles + i, input_.chunks[i]);
    if constexpr (kIsGru) save_input_candidates();
  }

  // Leaves the warp's partials in shared memory.
  DEVICE void multiply_hidden(const LstmTask& task) {
    hidden_.wait(get_hidden_row(task));
    UNROLL for (int i = 0; i < kHiddenKTiles; ++i) accumulate_resident(i, hidden_.chunks[i]);
    if constexpr (Config::kStreamsWeights) accumulate_streamed(get_hidden_row(task));
    UNROLL for (int group = 0; group < kGroups; ++group) {
      mmas_[group].finalize();
      const auto& accumulators = mmas_[group].accumulators;
      UNROLL for (int i = 0; i < 2; ++i) {
        const float gates[] = {accumulators[0][i], accumulators[0][2 + i], accumulators[1][i],
                               kIsGru ? input_candidates_[group][i] : accumulators[1][2 + i]};
        if (task.sequence + i >= store_limit_) continue;
        ptx::st_shared<4>(
            partials_ + GatePartials<Config>::get_offset(0, i, group * kLstmGroupUnits), gates);
      }
    }
  }

 private:
  DEVICE static int split() { return threadIdx.x / kWarpSize; }
  DEVICE static int lane() { return threadIdx.x % kWarpSize; }
  DEVICE static int first_byte() { return split() * kLstmChunkBytes + lane() % 4 * kVectorBytes; }
  DEVICE static int get_input_pitch(const LstmBlockInfo& block) {
    return block.layer ? block.arguments.history_pitch : block.arguments.input_pitch;
  }

  DEVICE void save_input_candidates() {
    UNROLL for (int group = 0; group < kGroups; ++group) {
      Mma input = mmas_[group];
      input.finalize();
      mmas_[group] = {};
      UNROLL for (int i = 0; i < 4; ++i) mmas_[group].accumulators[0][i] = input.accumulators[0][i];
      UNROLL for (int i = 0; i < 2; ++i) input_candidates_[group][i] = input.accumulators[1][i];
    }
  }

  DEVICE RowSpan get_input_row(const LstmTask& task, bool is_valid = true) const {
    return {input_rows_[task.row], is_valid && task.sequence < load_limit_ ? input_bytes_ : 0};
  }
  DEVICE RowSpan get_hidden_row(const LstmTask& task, bool is_valid = true) const {
    return {hidden_rows_[task.row], is_valid && task.sequence < load_limit_ ? hidden_bytes_ : 0};
  }

  // With 3xTF32 and no branch between groups, ptxas splits all their weights at once and spills.
  template <class Function>
  DEVICE void for_each_group(Function function) const {
    UNROLL for (int group = 0; group < kGroups; ++group) {
      if (!Config::kIs3xTf32 || group < remaining_groups_) function(group);
    }
  }

  DEVICE static Vector128 round_operand(Vector128 vector) {
    if constexpr (kIsSame<Element, F32> && !Config::kIs3xTf32) {
      UNROLL for (uint32_t& word : vector.words) word = ptx::cvt_rna_tf32(__uint_as_float(word));
    }
    return vector;
  }

  template <class Function>
  DEVICE static void for_each_fragment(WeightTile& tile, Function function) {
    UNROLL for (int i = 0; i < 4; ++i) function(tile.fragments[i / 2][i % 2], i);
  }

  DEVICE void load(WeightTile (&tiles)[kGroups], int64_t chunk, bool is_valid) const {
    UNROLL for (int group = 0; group < kGroups; ++group) {
      auto* source = reinterpret_cast<const Vector128*>(weights_ + group * group_bytes_ +
                                                        chunk * kWeightTileBytes);
      for_each_fragment(tiles[group], [&](Vector128& fragment, int i) {
        fragment = {};
        if (is_valid && group < remaining_groups_) fragment = source[i * kWarpSize];
        fragment = round_operand(fragment);
      });
    }
  }

  DEVICE uint32_t get_smem_address(int k_tile, int group, int fragment) const {
    const int slot = ((k_tile - kRegisterKTiles) * kGroups + group) * 4 + fragment;
    return smem_weights_ + slot * kSplits * kWarpSize * kVectorBytes;
  }

  DEVICE void store_resident(WeightTile& tile, int k_tile, int group) {
    if (k_tile < kRegisterKTiles) {
      register_weights_[k_tile][group] = tile;
      return;
    }
    for_each_fragment(tile, [&](const Vector128& fragment, int i) {
      float values[4];
      UNROLL for (int j = 0; j < 4; ++j) values[j] = __uint_as_float(fragment.words[j]);
      ptx::st_shared<4>(get_smem_address(k_tile, group, i), values);
    });
  }

  DEVICE WeightTile load_resident(int k_tile, int group) const {
    if (k_tile < kRegisterKTiles) return register_weights_[k_tile][group];
    WeightTile tile;
    for_each_fragment(tile, [&](Vector128& fragment, int i) {
      float values[4];
      ptx::ld_shared<4, false>(values, get_smem_address(k_tile, group, i));
      UNROLL for (int j = 0; j < 4; ++j) fragment.words[j] = __float_as_uint(values[j]);
    });
    return tile;
  }

  DEVICE void accumulate_resident(int k_tile, const Vector128& chunk) {
    for_each_group([&](int group) { accumulate(group, load_resident(k_tile, group), chunk); });
  }

  DEVICE void accumulate_streamed(RowSpan row) {
    NO_UNROLL for (int k_tile = kHiddenKTiles;
                   k_tile * kSplits + split() < arguments_.hidden_chunks; ++k_tile) {
      PolledChunks<1, kKTileBytes> hidden;
      hidden.prefetch(row.advance(k_tile * kKTileBytes));
      WeightTile tiles[kGroups];
      load(tiles, k_tile * kSplits + split(), true);
      hidden.wait(row.advance(k_tile * kKTileBytes));
      for_each_group([&](int group) { accumulate(group, tiles[group], hidden.chunks[0]); });
    }
  }

  DEVICE void accumulate(int group, const WeightTile& tile, const Vector128& chunk) {
    const Vector128 values = round_operand(chunk);
    UNROLL for (int half = 0; half < 2; ++half) {
      typename Mma::Operands operands = {};
      UNROLL for (int i = 0; i < 8; ++i) {
        operands.a[i / 4][i % 4] = tile.fragments[half][i / 4].words[i % 4];
      }
      UNROLL for (int i = 0; i < 2; ++i) operands.b[0][i] = values.words[2 * half + i];
      if constexpr (Config::kIs3xTf32) {
        mmas_[group].accumulate(operands);
      } else {  // Mma::accumulate would round the weights again
        mmas_[group].accumulate_rounded(operands);
      }
    }
  }

  const LstmArguments& arguments_;
  const int64_t group_bytes_;
  const int remaining_groups_;
  const char* const weights_;
  const uint32_t smem_weights_;
  uint32_t partials_;
  const int load_limit_, store_limit_;  // the lane is in bounds in tiles that start below these
  const int input_bytes_, hidden_bytes_;
  const RowPointer<const char> input_rows_, hidden_rows_;
  WeightTile register_weights_[kRegisterKTiles ? kRegisterKTiles : 1][kGroups];
  PolledChunks<kInputKTiles, kKTileBytes> input_;
  PolledChunks<kHiddenKTiles, kKTileBytes> hidden_;
  Mma mmas_[kGroups];
  float input_candidates_[kGroups][2];
};

}  // namespace onnxopt::cuda
