// Converts input rows to the chunks that block_table.h describes.
#pragma once

#include "cpu/microkernels/block_ops.h"
#include "cpu/microkernels/shuffle.h"

namespace onnxopt::cpu {

template <class Isa, class Ops>
class BlockInput {
 public:
  static bool convert_row(const float* row, const BlockPanels& weight, char* dst) {
    return weight.chunk_size == kMaxChunkSize
               ? convert_chunks<kMaxChunkSize>(row, weight.features, dst)
               : convert_chunks<kMaxChunkSize / 2>(row, weight.features, dst);
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename V::Bits;
  using Shuffle = Shuffles<Isa>;
  static constexpr int kLanes = V::kLanes;
  static constexpr bool kIsFloat = Ops::kValueBytes == 4;
  static constexpr float kMaxQuantized = Ops::kValueBytes == 1 ? 127 : 32767;
  // A chunk gets a residual if its squared scale is this many times the row's mean.
  static constexpr float kOutlierRatio = 2;
  static constexpr float kMinAbsmax = 0x1p-110f;     // its scale still has a finite reciprocal
  static constexpr float kMaxFloatAbsmax = 0x1p90f;  // no sum of unscaled products overflows
  static constexpr float kRoundingOffset =
      0x1.8p23f;  // adding it leaves an integer in the low bits

  // kLanes chunks at a time, so that they share the horizontal reductions and the division.
  template <int kChunkSize>
  static bool convert_chunks(const float* row, int64_t features, char* dst) {
    constexpr int kVectorCount = kChunkSize / kLanes, kValuesBytes = kChunkSize * Ops::kValueBytes;
    constexpr int kChunkBytes = (kValuesBytes + kChunkMetadataBytes) * (1 + Ops::kHasResiduals);
    const float* const row_begin = row;
    char* const dst_begin = dst;
    Value scale_squares = {};
    Value invalid = {};  // becomes NaN
    for (int64_t remaining = features; remaining > 0;
         remaining -= kLanes * kChunkSize, row += kLanes * kChunkSize) {
      const int count =
          remaining < kLanes * kChunkSize ? (remaining + kChunkSize - 1) / kChunkSize : kLanes;
      Value chunks[kLanes][kVectorCount], partials[kLanes] = {};
      for (int i = 0; i < count; ++i) {
        load_chunk(row + i * kChunkSize, remaining - i * kChunkSize, chunks[i]);
        partials[i] = V::abs(chunks[i][0]);
        ONNXOPT_UNROLL for (int j = 1; j < kVectorCount; ++j) {
          partials[i] = V::max(partials[i], V::abs(chunks[i][j]));
        }
      }
      const Value absmax = Shuffle::transpose_reduce(partials, Shuffle::kMax);
      const Value multiplier = kMaxQuantized / V::max(absmax, V::splat(kMinAbsmax));
      for (int i = 0; i < count; ++i) {
        partials[i] = store_values(chunks[i], V::splat(multiplier[i]), dst + i * kChunkBytes);
      }
      const Value sum = Shuffle::transpose_reduce(partials, Shuffle::kAdd);
      Value scale, correction = -sum;
      if constexpr (kIsFloat) {
        scale = V::splat(1 / Ops::kMaxMultiplier);
        invalid += absmax < kMaxFloatAbsmax ? sum * 0 : V::splat(__builtin_nanf(""));
      } else {
        scale = absmax * (1 / kMaxQuantized);
        correction *= scale;
        scale_squares += scale * scale;
      }
      for (int i = 0; i < count; ++i, dst += kChunkBytes) {
        const float metadata[] = {scale[i], correction[i]};
        __builtin_memcpy(dst + kValuesBytes, metadata, sizeof metadata);
      }
    }
    if constexpr (Ops::kHasResiduals) {
      add_residuals<kChunkSize>(row_begin, features, add_lanes(scale_squares), dst_begin);
    }
    return add_lanes(invalid) == 0;
  }

  // A row's squared error is proportional to the sum of its squared scales, and in language models
  // a few chunks make up most of that.
  template <int kChunkSize>
  static void add_residuals(const float* row, int64_t features, float scale_squares, char* dst) {
    constexpr int kPartBytes = kChunkSize + kChunkMetadataBytes;
    const float threshold =
        kOutlierRatio * scale_squares / ((features + kChunkSize - 1) / kChunkSize);
    for (int64_t k = 0; k < features; k += kChunkSize, dst += 2 * kPartBytes) {
      float scale, metadata[2] = {};
      __builtin_memcpy(&scale, dst + kChunkSize, sizeof scale);
      if (scale * scale > threshold) {
        Value chunk[kChunkSize / kLanes];
        load_chunk(row + k, features - k, chunk);
        ONNXOPT_UNROLL for (int i = 0; i < kChunkSize / kLanes; ++i) {
          chunk[i] -= load_int8(dst + i * kLanes) * scale;
        }
        // An error is at most half of the scale, and a little more where float32 rounds.
        metadata[0] = scale * (0.502f / kMaxQuantized);
        const Value sums = store_values(chunk, V::splat(1 / metadata[0]), dst + kPartBytes);
        metadata[1] = -add_lanes(sums) * metadata[0];
      }
      __builtin_memcpy(dst + kPartBytes + kChunkSize, metadata, sizeof metadata);
    }
  }

  ONNXOPT_INLINE static Value load_int8(const char* src) {
    const Value bytes = V::load_bytes(src);
    return bytes > kMaxQuantized ? bytes - 256 : bytes;
  }

  ONNXOPT_INLINE static float add_lanes(Value x) {
    float sum = 0;
    ONNXOPT_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
    return sum;
  }

  template <int kCount>
  ONNXOPT_INLINE static void load_chunk(const float* src, int64_t size, Value (&chunk)[kCount]) {
    if (size >= kCount * kLanes) [[likely]] {
      ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) chunk[i] = V::load(src + i * kLanes);
      return;
    }
    __builtin_memset(chunk, 0, sizeof chunk);
    __builtin_memcpy(chunk, src, size * sizeof(float));
  }

  // Returns partial sums of the floats, or of the integers that they were rounded to.
  template <int kCount>
  ONNXOPT_INLINE static Value store_values(const Value (&chunk)[kCount], Value multiplier,
                                           char* dst) {
    Value sum = {};
    Words integers[kCount];
    ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (kIsFloat) {
        ONNXOPT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          multiplier[lane] = Ops::get_multiplier(i * kLanes + lane);
        }
        V::store(dst + i * sizeof(Value), chunk[i] * multiplier);
        sum += chunk[i];
      } else {
        const Value shifted = chunk[i] * multiplier + kRoundingOffset;
        integers[i] = Words(shifted);
        sum += shifted - kRoundingOffset;
      }
    }
    if constexpr (!kIsFloat) store_integers(integers, dst);
    return sum;
  }

  template <int kCount>
  ONNXOPT_INLINE static void store_integers(const Words (&integers)[kCount], char* dst) {
    constexpr int kGroupSize = 4 / Ops::kValueBytes;  // vectors that pack into one
    constexpr int kPackedBytes =
        (kCount < kGroupSize ? kCount : kGroupSize) * kLanes * Ops::kValueBytes;
    ONNXOPT_UNROLL for (int i = 0; i < kCount; i += kGroupSize, dst += kPackedBytes) {
      const auto get = [&](int j) ONNXOPT_INLINE_LAMBDA { return integers[(i + j) % kCount]; };
      Words packed;
      if constexpr (kGroupSize == 4) {
        packed = Shuffle::pack_low_bytes(get(0), get(1), get(2), get(3));
      } else {
        packed =
            Shuffle::pack_low_halves(separate_even_and_odd(get(0)), separate_even_and_odd(get(1)));
      }
      __builtin_memcpy(dst, &packed, kPackedBytes);
    }
  }

  // Orders each four lanes as 0, 2, 1, 3.
  ONNXOPT_INLINE static Words separate_even_and_odd(Words x) {
    Words lanes;
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] =
        (i & ~3) | (i & 1) << 1 | (i & 2) >> 1;
    return Words(V::permute(Value(x), lanes));
  }
};

}  // namespace onnxopt::cpu
