// Quantizes floats to block-scaled integers, within the overflow bounds of schema/formats.py.
#pragma once

#include <type_traits>

#include "cpu/microkernels/dot_product.h"
#include "cpu/microkernels/softmax.h"

namespace onnxopt::cpu {

template <class Isa, class IntOps>
class Quantizer {
 public:
  static void quantize_rows(const QuantizeArgs& args) {
    BlockBatch batch;
    for (int64_t row = 0; row < args.rows; ++row) {
      const float* values = args.src + row * args.src_stride;
      float* dst = args.dst + row * args.dst_stride;
      for (int64_t k = 0; k < args.features; k += IntOps::kBlockSize) {
        const int size =
            args.features - k < IntOps::kBlockSize ? args.features - k : IntOps::kBlockSize;
        batch.add(
            compute_stats(values + k, args.smoothing_scales + k, size, batch.smoothed[batch.count]),
            dst, size);
        dst += IntOps::kBlockWords + IntOps::kMetadataWords;
        if (batch.count == kLanes) quantize_batch(batch);
      }
    }
    if (batch.count) quantize_batch(batch);
  }

  static void exponentiate_and_quantize(const QuantizeArgs& scores, float* row_maxima,
                                        float* row_sums) {
    const float* const smoothing_scales = scores.smoothing_scales;
    BlockBatch batch;
    for (int first = 0; first < scores.rows; first += kLanes) {
      const auto process_row = [&](int row, auto for_each_vector) ONNXOPT_INLINE_LAMBDA {
        BlockStats stats = {};
        Value* const smoothed = batch.smoothed[row];
        for_each_vector([&](unsigned key, Value weight) ONNXOPT_INLINE_LAMBDA {
          const Value x = smoothed[key / kLanes] = weight * V::load(smoothing_scales + key);
          stats = {V::max(stats.absmax, x), stats.sum_squares + x * x};
        });
        if (scores.src_stride % kPackSize) smoothed[scores.src_stride / kLanes] = Value{};
        batch.add(stats, scores.dst + (first + row) * scores.dst_stride, scores.features);
      };
      SoftmaxKernel<Isa>::for_each_exponential(
          scores.src + first * scores.src_stride,
          scores.rows - first < kLanes ? scores.rows - first : kLanes, scores.src_stride,
          row_maxima + first, row_sums + first, process_row);
      quantize_batch(batch);
    }
  }

  static void quantize_panels(const float* panels, int64_t panel_count, int64_t features,
                              float* dst, float* scales) {
    for (int64_t panel = 0; panel < panel_count; ++panel) {
      for (int64_t remaining = features; remaining > 0;
           remaining -= IntOps::kBlockSize, scales += kPanelWidth) {
        const int size = remaining < IntOps::kBlockSize ? remaining : IntOps::kBlockSize;
        for (int i = 0; i < kPanelWidth; i += kLanes) {
          quantize_columns(panels + i, size, dst + i, scales + i);
        }
        panels += size * kPanelWidth;
        dst += (size + 1) / 2 * kPanelWidth;
      }
    }
  }

  static void equalize_panels(float* panels, int64_t panel_count, int64_t features,
                              float* feature_absmax) {
    const auto for_each_vector = [=](int64_t k, auto visit) ONNXOPT_INLINE_LAMBDA {
      for (int64_t panel = 0; panel < panel_count; ++panel) {
        float* row = panels + (panel * features + k) * kPanelWidth;
        ONNXOPT_UNROLL for (int i = 0; i < kPanelWidth; i += kLanes) visit(row + i);
      }
    };
    for (int64_t first = 0; first < (features + kPanelWidth - 1) / kPanelWidth * kPanelWidth;
         first += kLanes) {
      const int feature_count = features - first < kLanes ? features - first : kLanes;
      Value absmaxes[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        Value absmax = {};
        if (i < feature_count) {
          for_each_vector(first + i, [&](float* vector) {
            absmax = Shuffle::kMax(absmax, V::abs(V::load(vector)));
          });
        }
        absmaxes[i] = absmax;
      }
      const Value absmax = Shuffle::transpose_reduce(absmaxes, Shuffle::kMax);
      const Value inverse_scales = 1 / V::max(absmax, V::splat(kMinAbsmax));
      V::store(feature_absmax + first, absmax == 0 ? Value{} : 1 / inverse_scales);
      for (int i = 0; i < feature_count; ++i) {
        const Value inverse_scale = V::splat(inverse_scales[i]);
        for_each_vector(first + i,
                        [=](float* vector) { V::store(vector, V::load(vector) * inverse_scale); });
      }
    }
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename IntOps::Words;
  using Shorts = typename VectorOf<uint16_t, 2 * Isa::kLanes>::Type;
  using Shuffle = Shuffles<Isa>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kPackSize = IntOps::kValuesPerWord * kLanes;  // features per vector of words
  static constexpr float kMinAbsmax = 0x1p-110f;  // its scale still has a finite reciprocal

  struct BlockStats {
    Value absmax, sum_squares;
  };

  struct BlockScale {
    Value inverse_scale, scale;
  };

  // Up to kLanes blocks, so that one vector square root and one vector division serve them all.
  struct BlockBatch {
    Value smoothed[kLanes][IntOps::kBlockSize / kLanes];  // zero-padded to a multiple of kPackSize
    Value absmaxes[kLanes], sum_squares[kLanes];
    float* dsts[kLanes];
    float sizes[kLanes];
    int count = 0;

    ONNXOPT_INLINE void add(BlockStats stats, float* dst, int size) {
      absmaxes[count] = stats.absmax;
      sum_squares[count] = stats.sum_squares;
      dsts[count] = dst;
      sizes[count++] = size;
    }
  };

  static void quantize_batch(BlockBatch& batch) {
    const auto combine_pairs = [](Value a, Value b) ONNXOPT_INLINE_LAMBDA {
      if constexpr (IntOps::kIsInt8) return b == b ? Shuffle::kMax(a, b) : b;  // propagates NaN
      return a + b;
    };
    for (int i = batch.count; i < kLanes; ++i) {
      batch.absmaxes[i] = batch.sum_squares[i] = Value{};
      batch.sizes[i] = 0;
    }
    const BlockStats stats{
        Shuffle::transpose_reduce(batch.absmaxes, Shuffle::kMax),
        Shuffle::transpose_reduce(batch.sum_squares, Shuffle::kAdd, combine_pairs)};
    const BlockScale block_scale = compute_block_scale(stats, V::load(batch.sizes));
    for (int i = 0; i < batch.count; ++i) {
      store_block(batch.smoothed[i], batch.sizes[i], V::splat(block_scale.inverse_scale[i]),
                  block_scale.scale[i], batch.dsts[i]);
    }
    batch.count = 0;
  }

  // For int8, absmax bounds the sum of each adjacent pair, because vpmaddubsw adds the pair's
  // products with saturation.
  ONNXOPT_INLINE static BlockStats compute_stats(const float* values, const float* smoothing_scales,
                                                 int count, Value* smoothed) {
    BlockStats partial_stats[2] = {};
    const auto process_pack = [&](auto load) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int i = 0; i < IntOps::kValuesPerWord; ++i) {
        const Value x = *smoothed++ = load(values, i * kLanes) * load(smoothing_scales, i * kLanes);
        Value magnitude = V::abs(x);
        if constexpr (IntOps::kIsInt8) magnitude += Shuffle::template swap_lanes<1>(magnitude);
        BlockStats& stats = partial_stats[i % 2];
        stats = {V::max(stats.absmax, magnitude), stats.sum_squares + x * x};
      }
    };
    for (; count >= kPackSize;
         count -= kPackSize, values += kPackSize, smoothing_scales += kPackSize) {
      process_pack([](const float* row, int offset)
                       ONNXOPT_INLINE_LAMBDA { return V::load(row + offset); });
    }
    if (count > 0) {
      process_pack([=](const float* row, int offset) ONNXOPT_INLINE_LAMBDA {
        return count <= offset ? Value{}
                               : V::load_partial(row, offset,
                                                 count - offset < kLanes ? count - offset : kLanes);
      });
    }
    return {V::max(partial_stats[0].absmax, partial_stats[1].absmax),
            partial_stats[0].sum_squares + partial_stats[1].sum_squares};
  }

  ONNXOPT_INLINE static BlockScale compute_block_scale(BlockStats stats, Value size) {
    // An int8 pair may round up to 128.
    constexpr float kMaxQuantized = IntOps::kIsInt8 ? 127.f : 32767.f;
    constexpr float kMaxNorm = (IntOps::kIsInt8 ? kInt8Norm : kInt16Norm) * (1 - 0x1p-15f);
    // L2 norm of the worst-case rounding errors.
    constexpr float kRoundingNorm = IntOps::kIsInt8 ? 2.83f : 8.f;
    static_assert(4 * kRoundingNorm * kRoundingNorm >= 2 * IntOps::kBlockWords,
                  "kRoundingNorm must bound the L2 norm of 2 * kBlockWords errors of 0.5");
    // Where the squares overflow or underflow, absmax gives a looser bound on the norm.
    const Value absmax = V::max(stats.absmax, V::splat(kMinAbsmax));
    const auto is_in_range = (absmax > 0x1p-50f) & (absmax < 0x1p50f);
    Value norm = is_in_range ? stats.sum_squares : size;
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) norm[i] = __builtin_sqrtf(norm[i]);
    const Value scale_for_norm =
        norm * (1 / (kMaxNorm - kRoundingNorm)) * (is_in_range ? V::splat(1.f) : absmax);
    const Value scale = V::max(scale_for_norm, absmax * (1 / kMaxQuantized));
    const auto is_finite = (stats.sum_squares == stats.sum_squares) & (absmax < __builtin_inff());
    // A zero scale keeps slow subnormals out of the accumulators.
    const Value stored_scale = stats.absmax == 0 ? Value{} : scale;
    return {1 / scale, is_finite ? stored_scale : V::splat(__builtin_nanf(""))};
  }

  // Adding the magic bias leaves the nearest integer in the low bits.
  ONNXOPT_INLINE static Words round_to_int(Value x, Value inverse_scale) {
    return Words(x * inverse_scale + 0x1.8p23f);
  }

  ONNXOPT_INLINE static void store_block(const Value* smoothed, int size, Value inverse_scale,
                                         float scale, float* block) {
    const int word_count = unsigned(size + IntOps::kValuesPerWord - 1) / IntOps::kValuesPerWord;
    float* const dst = block + IntOps::kCompensationWords;
    Words compensation = {};
    for (int word = 0; word < word_count; word += kLanes, smoothed += IntOps::kValuesPerWord) {
      const auto round_vector = [&](int i) ONNXOPT_INLINE_LAMBDA {
        return round_to_int(smoothed[i], inverse_scale);
      };
      Words packed = Shuffle::pack_low_halves(round_vector(0), round_vector(1));
      if constexpr (IntOps::kIsInt8) {
        packed = Shuffle::pack_low_bytes(round_vector(0), round_vector(1), round_vector(2),
                                         round_vector(3));
        compensation =
            IntOps::accumulate_dot(compensation, packed, Words{} + kInt8Offset * 0x01010101u);
      }
      if (word + kLanes <= word_count) [[likely]] {
        V::store(dst + word, Value(packed));
      } else {
        V::store_partial(dst, word, word_count - word, Value(packed));
      }
    }
    dst[word_count] = scale;
    if constexpr (IntOps::kIsInt8) block[0] = Value(reduce_and_negate(compensation))[0];
  }

  // Returns the negated horizontal sum in every lane, per 16-bit half if kAccumulatesHalves.
  template <int kDistance = kLanes / 2>
  ONNXOPT_INLINE static Words reduce_and_negate(Words acc) {
    using Accumulators = std::conditional_t<IntOps::kAccumulatesHalves, Shorts, Words>;
    if constexpr (kDistance == 0) {
      return Words(-Accumulators(acc));
    } else {
      const Accumulators other = Accumulators(Shuffle::template swap_lanes<kDistance>(acc));
      return reduce_and_negate<kDistance / 2>(Words(Accumulators(acc) + other));
    }
  }

  static void quantize_columns(const float* values, int size, float* dst, float* scales) {
    const auto load_row = [=](int k) {
      return k < size ? V::load(values + k * kPanelWidth) : Value{};
    };
    BlockStats stats = {};
    for (int k = 0; k < size; k += 2) {
      const Value a = load_row(k), b = load_row(k + 1);
      stats.absmax = V::max(stats.absmax, V::max(V::abs(a), V::abs(b)));
      stats.sum_squares += a * a + b * b;
    }
    const BlockScale block_scale = compute_block_scale(stats, V::splat(size));
    V::store(scales, block_scale.scale);
    for (int k = 0; k < size; k += 2, dst += kPanelWidth) {
      const Words a = round_to_int(load_row(k), block_scale.inverse_scale),
                  b = round_to_int(load_row(k + 1), block_scale.inverse_scale);
      V::store(dst, Value((a & 0xffff) | b << 16));
    }
  }
};

}  // namespace onnxopt::cpu
