// Quantizes rows as QuantizeLinear does, into the layout of affine_table.h.
#pragma once

#include "cpu/microkernels/affine_table.h"
#include "cpu/microkernels/shuffle.h"

namespace onnxopt::cpu {

template <class Isa>
struct AffineRounder {
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr float kRounder = 0x1.8p23f;  // leaves a rounded integer in the low bits

  ONNXOPT_INLINE explicit AffineRounder(const QuantizeArgs& args)
      : scale(V::splat(args.smoothing_scales[AffineInput::kScale])),
        low(V::splat(-args.smoothing_scales[AffineInput::kZeroPoint])),
        high(low + float{kUint8Max}) {}

  // Clamped, but not yet rounded. This operand order turns a NaN into `low`.
  ONNXOPT_INLINE Value to_steps(Value x) const { return V::min(V::max(low, x / scale), high); }

  Value scale, low, high;
};

template <class Isa, bool kHasBounds>
class AffineQuantizer {
 public:
  static void quantize_rows(const QuantizeArgs& args) {
    if (kHasBounds && args.smoothing_scales[AffineInput::kZeroPoint] != 0) {
      return quantize_all_rows<kHasBounds>(args);
    }
    quantize_all_rows<false>(args);
  }

  static ValueRange find_range(const float* values, int64_t count) {
    constexpr int kChainCount = 4;
    Value minima[kChainCount] = {}, maxima[kChainCount] = {};
    const auto update = [&](int chain, Value x) ONNXOPT_INLINE_LAMBDA {
      minima[chain] = V::min(minima[chain], x);
      maxima[chain] = V::max(maxima[chain], x);
    };
    int64_t index = 0;
    for (; index + kChainCount * kLanes <= count; index += kChainCount * kLanes) {
      ONNXOPT_UNROLL for (int i = 0; i < kChainCount; ++i) {
        update(i, V::load(values + index + i * kLanes));
      }
    }
    for (; index < count; index += kLanes) {
      update(0, V::load_partial(values, index, count - index < kLanes ? count - index : kLanes));
    }
    ONNXOPT_UNROLL for (int i = 1; i < kChainCount; ++i) {
      update(0, minima[i]);
      update(0, maxima[i]);
    }
    ValueRange range{};
    for (int lane = 0; lane < kLanes; ++lane) {
      if (minima[0][lane] < range.min) range.min = minima[0][lane];
      if (maxima[0][lane] > range.max) range.max = maxima[0][lane];
    }
    return range;
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Bits = typename V::Bits;
  using Shuffle = Shuffles<Isa>;
  static constexpr int kLanes = V::kLanes, kBlockVectors = kAffineBlockSize / kLanes;
  static constexpr float kRounder = AffineRounder<Isa>::kRounder;

  // The lanes of kLanes blocks are reduced together.
  struct BoundsBatch {
    Value squares[kLanes], maxima[kLanes];
    float* destinations[kLanes];
  };

  template <bool kBoundsBytes>
  static void quantize_all_rows(const QuantizeArgs args) {
    const float scale = args.smoothing_scales[AffineInput::kScale],
                zero_point = args.smoothing_scales[AffineInput::kZeroPoint];
    const bool needs_row_sums = args.smoothing_scales[AffineInput::kNeedsRowSums] != 0;
    const AffineRounder<Isa> rounder(args);
    BoundsBatch batch;
    int batch_size = 0;
    for (int64_t row = 0; row < args.rows; ++row) {
      const float* src = args.src + row * args.src_stride;
      float* const row_start = args.dst + row * args.dst_stride;
      float* bounds = row_start + sizeof(AffineRowHeader) / kWordBytes;
      float* dst =
          bounds + kHasBounds * ((args.features + kAffineBlockSize - 1) / kAffineBlockSize);
      Value sums = {};
      const auto quantize_block = [&](const float* values, int word_count) ONNXOPT_INLINE_LAMBDA {
        Value steps[kBlockVectors];
        ONNXOPT_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
          steps[i] = (rounder.to_steps(V::load(values + i * kLanes)) + kRounder) - kRounder;
        }
        if (needs_row_sums) {
          ONNXOPT_UNROLL for (const Value& x : steps) sums += x;
        }
        store_bytes(steps, V::splat(kRounder + zero_point), dst, word_count);
        if constexpr (kHasBounds) {
          add_block<kBoundsBytes>(steps, batch.squares[batch_size], batch.maxima[batch_size]);
          batch.destinations[batch_size] = bounds++;
          if (++batch_size == kLanes) {
            store_bounds<kBoundsBytes>(batch, kLanes, zero_point);
            batch_size = 0;
          }
        }
        dst += kAffineBlockWords;
      };
      int64_t remaining = args.features;
      for (; remaining >= kAffineBlockSize; remaining -= kAffineBlockSize) {
        quantize_block(src, kAffineBlockWords);
        src += kAffineBlockSize;
      }
      if (remaining) {
        float staging[kAffineBlockSize] = {};
        __builtin_memcpy(staging, src, remaining * sizeof(float));
        quantize_block(staging, (remaining + kWordBytes - 1) / kWordBytes);
      }
      AffineRowHeader header{scale, int32_t(zero_point), 0};
      for (int lane = 0; needs_row_sums && lane < kLanes; ++lane) header.sum += int32_t(sums[lane]);
      // Copying the whole struct would load it from two stores, which cannot be forwarded.
      row_start[0] = header.scale;
      __builtin_memcpy(row_start + 1, &header.zero_point, kWordBytes);
      __builtin_memcpy(row_start + 2, &header.sum, kWordBytes);
    }
    if (!batch_size) return;
    for (int i = batch_size; i < kLanes; ++i) batch.squares[i] = batch.maxima[i] = Value{};
    store_bounds<kBoundsBytes>(batch, batch_size, zero_point);
  }

  ONNXOPT_INLINE static void store_bytes(const Value (&steps)[kBlockVectors], Value offset,
                                         float* dst, int word_count) {
    const auto get_bits = [&](int i) ONNXOPT_INLINE_LAMBDA {
      return Bits(steps[i % kBlockVectors] + offset);
    };
    Bits packed[(kBlockVectors + 3) / 4];
    ONNXOPT_UNROLL for (int i = 0; i < kBlockVectors; i += 4) {
      packed[i / 4] =
          Shuffle::pack_low_bytes(get_bits(i), get_bits(i + 1), get_bits(i + 2), get_bits(i + 3));
    }
    if constexpr (sizeof(Bits) == kAffineBlockSize) {
      if (word_count == kAffineBlockWords) return V::store(dst, Value(packed[0]));
    }
    __builtin_memcpy(dst, packed, word_count * kWordBytes);
  }

  template <bool kBoundsBytes>
  ONNXOPT_INLINE static void add_block(const Value (&steps)[kBlockVectors], Value& squares,
                                       Value& maxima) {
    ONNXOPT_UNROLL for (int i = 0; i < kBlockVectors / 2; ++i) {
      const Value first = steps[i], second = steps[i + kBlockVectors / 2];
      const Value sums = first * first + second * second;
      const Value candidates =
          kBoundsBytes ? V::max(first, second) : sums + Shuffle::template swap_lanes<1>(sums);
      squares = i ? squares + sums : sums;
      maxima = i ? V::max(maxima, candidates) : candidates;
    }
  }

  template <bool kBoundsBytes>
  ONNXOPT_INLINE static void store_bounds(const BoundsBatch& batch, int count, float zero_point) {
    using Signed = typename VectorOf<int32_t, kLanes>::Type;
    const auto to_field = [](Value x) ONNXOPT_INLINE_LAMBDA {
      return Bits(__builtin_convertvector(V::min(x, V::splat(kMaxBound)), Signed));
    };
    const auto to_units = [](Value squared_norms) ONNXOPT_INLINE_LAMBDA {
      return (squared_norms + float{kSquaredNormUnit - 1}) * (1.f / kSquaredNormUnit);
    };
    const Value halves = Shuffle::transpose_reduce(batch.squares, Shuffle::kAdd, Shuffle::kMax),
                maxima = Shuffle::transpose_reduce(batch.maxima, Shuffle::kMax);
    const Bits words = to_field(to_units(halves)) |
                       to_field(kBoundsBytes ? maxima + zero_point : to_units(maxima)) << 16;
    for (int i = 0; i < count; ++i) {
      const uint32_t word = words[i];
      __builtin_memcpy(batch.destinations[i], &word, sizeof word);
    }
  }
};

}  // namespace onnxopt::cpu
