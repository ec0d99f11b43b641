// Applies the soft cap, scale, bias and masks to Q * K^T. The band is the set of scores that the
// causal mask and the sliding window leave visible.
#pragma once

#include <math.h>

#include "cuda/kernels/attention/tiles.cuh"
#include "cuda/kernels/common/epilogue.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class ScoreMask {
  using Element = typename Problem::Element;
  using MaskValue = typename Problem::MaskValue;
  using Tile = QueryBlock<Problem, Config::kBlockM>;
  static constexpr int kWarpN = Config::kBlockN / Config::kSplits;
  static constexpr MaskMode kMask = Problem::kMask;

 public:
  using Scores = AccumulatorTile<Config::kWarpM, kWarpN>;
  static constexpr bool kHasKeyMask = kIsKeyMask<kMask>;
  static constexpr bool kHasBand = Problem::kIsCausal || Problem::kHasWindow;

  DEVICE ScoreMask(const AttentionArguments& arguments, const Tile& tile,
                   const PackedSequence& sequence, int warp_row)
      : arguments_(arguments),
        sequence_(sequence),
        key_mask_(tile.template get_row_pointer<MaskValue>(arguments.mask, 0)),
        min_diagonal_(kHasBand ? make_warp_uniform(tile.get_diagonal(warp_row)) : 0),
        max_diagonal_(Problem::kHasWindow
                          ? make_warp_uniform(tile.get_diagonal(warp_row + Config::kWarpM - 1))
                          : 0) {
    UNROLL for (int row = 0; row < Scores::kRows; ++row) {
      const int tile_row = warp_row + Scores::get_warp_row(row);
      diagonals_[row] = tile.get_diagonal(tile_row);
      bias_[row] = tile.template get_row_pointer<typename Element::Bits>(arguments.bias, tile_row);
      full_mask_[row] = tile.template get_row_pointer<MaskValue>(arguments.mask, tile_row);
    }
  }

  // Only a node with a key mask can be packed.
  DEVICE int key_count() const {
    return kHasKeyMask || Problem::kHasLengths ? sequence_.length : arguments_.keys;
  }

  // Keys past the end are clamped to the last.
  DEVICE MaskValue load_key_mask(int key) const {
    return kHasKeyMask ? key_mask_[min(key, (key_count() - 1) * arguments_.mask.key_stride)] : 1;
  }

  // The additive bias of a key mask. If the band may fill the same score, or the fill
  // replaces the score, the result only flags the key as masked. Zero always means unchanged.
  DEVICE float get_mask_bias(MaskValue value) const {
    if (kMask == MaskMode::kKeyWeights) return (1 - float(value)) * arguments_.weight_fill;
    return value != 0 ? 0 : kFlagsMaskedKeys ? 1 : arguments_.fill;
  }

  // Whether a key can affect a row that has any visible key. A key weight can even cancel the
  // fill outside the band.
  DEVICE bool is_key_visible(int key, bool is_in_band) const {
    const MaskValue value = load_key_mask(key);
    if (kMask == MaskMode::kKeys) return is_in_band && value != 0;
    return !(get_mask_bias(value) <= (is_in_band ? kMaxSkippableFill : 0));
  }

  // If only the scale applies, it is deferred to the softmax, which folds it into an FMA. Returns
  // the positive scale that remains to be applied.
  DEVICE float apply(Scores& scores, int warp_key, const float* mask_biases,
                     bool has_mask_biases) const {
    const int key = warp_key + Scores::first_column();
    const bool is_full_block = warp_key + kWarpN <= key_count();
    const bool leaves_band = is_after_band(warp_key + kWarpN - 1, min_diagonal_) ||
                             is_before_band(warp_key, max_diagonal_);
    const bool is_scale_only = !Problem::kHasBias && kMask != MaskMode::kFull && !has_mask_biases &&
                               !Problem::kMasksQueries && !leaves_band && arguments_.scale > 0;
    if constexpr (Problem::kHasSoftcap) {
      scores.for_each([&](float& score, int, int) {
        score = EpilogueOps<F32>::tanh(score * arguments_.tanh_scale);
      });
    }
    if (!is_scale_only) {
      scores.for_each([&](float& score, int, int) { score *= arguments_.scale; });
      if constexpr (Problem::kHasBias) {
        for_each_element(
            scores, arguments_.bias, bias_, key, is_full_block,
            [](float& score, auto bits, int, int) { score += ptx::cvt_to_f32<Element>(bits); });
      }
      if constexpr (kMask == MaskMode::kFull) {
        for_each_element(scores, arguments_.mask, full_mask_, key, is_full_block,
                         [&](float& score, MaskValue value, int row, int i) {
                           if (value == 0 || is_outside_band(key, row, i)) apply_fill(score);
                         });
      } else {
        apply_key_mask(scores, key, mask_biases + Scores::first_column());
      }
      if constexpr (Problem::kMasksQueries) apply_query_mask(scores);
    }
    if (!is_full_block) {
      const int remaining_keys = key_count() - key;
      scores.for_each([&](float& score, int, int i) {
        if (Scores::column_offset(i) >= remaining_keys) score = -INFINITY;
      });
    }
    return is_scale_only ? arguments_.scale : 1;
  }

 private:
  static constexpr bool kFlagsMaskedKeys =
      kMask == MaskMode::kKeys && (kHasBand || Problem::kFillReplaces);

  template <class Value>
  struct alignas(2 * sizeof(Value)) Pair {
    Value values[2];
  };

  DEVICE void apply_fill(float& score) const {
    score = Problem::kFillReplaces ? arguments_.fill : score + arguments_.fill;
  }

  DEVICE bool is_before_band(int key, int diagonal) const {
    return Problem::kHasWindow && key <= diagonal - arguments_.sliding_window;
  }

  DEVICE bool is_after_band(int key, int diagonal) const {
    if (Problem::kIsCausal) return key > diagonal;
    return Problem::kHasWindow && key >= diagonal + arguments_.sliding_window;
  }

  // Relative to `key`, so that each score takes one comparison with a constant.
  DEVICE bool is_outside_band(int key, int row, int i) const {
    const int column = Scores::column_offset(i), diagonal = diagonals_[row] - key;
    return is_before_band(column, diagonal) || is_after_band(column, diagonal);
  }

  DEVICE void apply_key_mask(Scores& scores, int key, const float* mask_biases) const {
    scores.for_each([&](float& score, int row, int i) {
      float mask_bias = 0;
      if constexpr (kHasKeyMask) {
        const Pair<float> pair =
            reinterpret_cast<const Pair<float>*>(mask_biases)[i / 2 * kQuadSize];
        mask_bias = pair.values[i % 2];
      }
      if (is_outside_band(key, row, i) || (kFlagsMaskedKeys && mask_bias != 0)) {
        apply_fill(score);
      }
      if constexpr (kHasKeyMask && !kFlagsMaskedKeys) score += mask_bias;
    });
  }

  // A query's diagonal is its own index, and the fill replaces the score.
  DEVICE void apply_query_mask(Scores& scores) const {
    bool is_masked[Scores::kRows];
    UNROLL for (int row = 0; row < Scores::kRows; ++row) {
      is_masked[row] = load_key_mask(diagonals_[row]) == 0;
    }
    scores.for_each([&](float& score, int row, int) {
      if (is_masked[row]) apply_fill(score);
    });
  }

  // Calls `function(score, value, row, i)` with each score's element of a bias or a mask.
  template <class Value, class Function>
  DEVICE void for_each_element(Scores& scores, const ScoreTensor& operand,
                               const Value* const (&rows)[Scores::kRows], int key,
                               bool is_full_block, Function function) const {
    const bool has_even_start = !kHasKeyMask || sequence_.start % 2 == 0;
    if (operand.has_aligned_pairs && has_even_start && is_full_block) {
      scores.for_each([&](float&, int row, int i) {
        if (i % 2) return;
        const auto pair = reinterpret_cast<const Pair<Value>*>(rows[row] + key)[i / 2 * kQuadSize];
        UNROLL for (int j = 0; j < 2; ++j)
            function(scores.at(row, i + j), pair.values[j], row, i + j);
      });
    } else {
      const int last_key = (key_count() - 1) * operand.key_stride;
      scores.for_each([&](float& score, int row, int i) {
        function(score, rows[row][uint32_t(min(key + Scores::column_offset(i), last_key))], row, i);
      });
    }
  }

  const AttentionArguments& arguments_;
  const PackedSequence& sequence_;  // in shared memory
  const MaskValue* const key_mask_;
  const int min_diagonal_, max_diagonal_;  // of the warp's rows
  int diagonals_[Scores::kRows];
  const typename Element::Bits* bias_[Scores::kRows];
  const MaskValue* full_mask_[Scores::kRows];
};

}  // namespace onnxopt::cuda
