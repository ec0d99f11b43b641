// The GEMM microkernel for block-quantized weights. Registers hold one chunk's dot products with
// the unsigned values. Zero points and scales are applied to those, once per chunk.
#pragma once

#include "cpu/microkernels/block_ops.h"

namespace onnxopt::cpu {

// Leaves half of the registers for the input, and for unpacking the weights.
template <class Isa>
inline constexpr int kBlockTileVectors = Simd<Isa>::kMultipliesByLane ? 16 : 8;

// Reads the scales and zero points of one block of one panel.
template <class Isa, int kBits>
class BlockParameters {
 public:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kVectorCount = V::kVectorsPerPanel;

  // `block` counts the blocks of all panels.
  ONNXOPT_INLINE BlockParameters(const BlockPanels& weight, int64_t block) {
    const int64_t index = block * kPanelWidth;
    dispatch_type(weight.scale_type, [&]<ElementType kType>() ONNXOPT_INLINE_LAMBDA {
      const char* src = weight.scales + index * kSizeOf<kType>;
      __builtin_prefetch(src + kPrefetchBlocks * kPanelWidth * kSizeOf<kType>);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        scales[i] = V::template load<kType>(src + i * V::kLanes * kSizeOf<kType>);
      }
    });
    if (weight.zero_point_type == ZeroPointType::kNone) [[likely]] {
      ONNXOPT_UNROLL for (Value& zero_point : zero_points) zero_point = V::splat(1 << (kBits - 1));
    } else if (weight.zero_point_type == ZeroPointType::kU8) {
      const char* src = weight.zero_points + index;
      __builtin_prefetch(src + kPrefetchBlocks * kPanelWidth);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        zero_points[i] = V::load_bytes(src + i * V::kLanes);
      }
    } else {
      const float* src = reinterpret_cast<const float*>(weight.zero_points) + index;
      __builtin_prefetch(src + kPrefetchBlocks * kPanelWidth);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        zero_points[i] = V::load(src + i * V::kLanes);
      }
    }
  }

  Value scales[kVectorCount] = {}, zero_points[kVectorCount];

 private:
  static constexpr int kPrefetchBlocks = 8;
};

template <class Isa, class Ops, int kTileM>
class BlockGemmTile {
 public:
  static void run(const BlockGemmArgs& args) {
    const BlockPanels weight = *args.weight;
    const int block_shift = __builtin_ctz(weight.block_size);
    const int64_t b_step = args.panel_step * weight.panel_bytes,
                  block_step = args.panel_step * weight.block_count, c_step = args.c_step;
    const int64_t lda = args.a_row_bytes / sizeof(float), ldc = args.ldc;
    const int chunk_words = weight.chunk_size * Ops::kValueBytes / sizeof(float);
    const int chunk_stride = chunk_words + kChunkMetadataBytes / sizeof(float);
    const char* b_chunk = weight.values + args.panel * weight.panel_bytes;
    const float* a = reinterpret_cast<const float*>(args.a);
    const int64_t first_block = args.panel * weight.block_count;
    float *const c_begin = args.c, *const c_end = c_begin + args.stream_count * c_step;

    for (int64_t k = 0; k < weight.features; k += weight.chunk_size) {
      const float* const end = a + (1 + Ops::kHasResiduals) * chunk_stride;
      do {
        const char* b = b_chunk;
        int64_t block = first_block + (k >> block_shift);
        for (float* c = c_begin; c < c_end; c += c_step, b += b_step, block += block_step) {
          Accumulator acc[kChainCount][kTileM][kVectorCount];
          accumulate<0>(acc, a, lda, b);
          if (weight.chunk_size == kMaxChunkSize) [[likely]] {
            accumulate<kWordsPerStep>(acc, a, lda, b);
          }
          add_chunk(acc, a + chunk_words, lda, {weight, block}, c, ldc);
        }
        a += chunk_stride;
      } while (Ops::kHasResiduals && a < end && has_nonzero_scale(a + chunk_words, lda));
      a = end;
      b_chunk += weight.chunk_size * kPanelWidth * Ops::kBits / 8;
    }
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename V::Bits;
  using Accumulator = typename Ops::Accumulator;
  static constexpr int kVectorCount = V::kVectorsPerPanel;
  static constexpr int kWordsPerStep = kMaxChunkSize / 2 * Ops::kBits / 32;
  // A small tile hides the latency of its additions with a second set of accumulators.
  static constexpr int kChainCount = 2 * kTileM * kVectorCount <= Ops::kMinChainCount ? 2 : 1;
  // Panels follow each other in memory, so this continues into the next one.
  static constexpr int kPrefetchBytes = 768;

  ONNXOPT_INLINE static bool has_nonzero_scale(const float* metadata, int64_t lda) {
    uint32_t any_bits = 0;
    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
      any_bits |= __builtin_bit_cast(uint32_t, metadata[row * lda]);
    }
    return any_bits;
  }

  // Multiplies half of a full chunk.
  template <int kFirstWord>
  ONNXOPT_INLINE static void accumulate(Accumulator (&acc)[kChainCount][kTileM][kVectorCount],
                                        const float* a, int64_t lda, const char* chunk) {
    ONNXOPT_UNROLL for (int word = kFirstWord; word < kFirstWord + kWordsPerStep; ++word) {
      const char* b = chunk + word * kPanelWidth * kWordBytes;
      __builtin_prefetch(b + kPrefetchBytes);
      ONNXOPT_UNROLL for (int part = 0; part < Ops::kParts; ++part) {
        const int index = word * Ops::kParts + part;
        Accumulator weights[kVectorCount];
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          weights[i] = Ops::extract(Words(V::load(b + i * sizeof(Words))), part);
        }
        ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
          accumulate_row(acc[index % kChainCount][row], a + row * lda, index, weights);
        }
      }
    }
  }

  ONNXOPT_INLINE static void accumulate_row(Accumulator (&sums)[kVectorCount], const float* a,
                                            int index, const Accumulator (&weights)[kVectorCount]) {
    const bool is_first = index < kChainCount;
    if constexpr (Ops::kMultipliesByLane) {
      const int lane = index % V::kLanes;
      const Accumulator inputs = Accumulator(V::load(a + index - lane));
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        sums[i] =
            Ops::accumulate_lane(is_first ? Accumulator{} : sums[i], inputs, lane, weights[i]);
      }
    } else {
      const Accumulator input = Ops::broadcast(a + index);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        sums[i] = is_first ? Ops::multiply(input, weights[i])
                           : Ops::accumulate(sums[i], input, weights[i]);
      }
    }
  }

  ONNXOPT_INLINE static void add_chunk(Accumulator (&acc)[kChainCount][kTileM][kVectorCount],
                                       const float* metadata, int64_t lda,
                                       const BlockParameters<Isa, Ops::kBits>& parameters, float* c,
                                       int64_t ldc) {
    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row, metadata += lda, c += ldc) {
      const Value scale = V::splat(metadata[0]), correction = V::splat(metadata[1]);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        Accumulator sum = acc[0][row][i];
        if constexpr (kChainCount == 2) sum += acc[1][row][i];
        const Value centered =
            Ops::convert_to_float(sum) * scale + parameters.zero_points[i] * correction;
        V::store(c + i * V::kLanes, centered * parameters.scales[i] + V::load(c + i * V::kLanes));
      }
    }
  }
};

template <class Isa, int kBits>
void dequantize_panel(const BlockPanels& weight, int64_t panel, int64_t k, int64_t k_size,
                      float* dst) {
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Signed = typename VectorOf<int32_t, Isa::kLanes>::Type;
  constexpr int kElementsPerWord = 32 / kBits;
  const int block_shift = __builtin_ctz(weight.block_size);
  const char* src = weight.values + panel * weight.panel_bytes + k * kPanelWidth * kBits / 8;
  for (const int64_t end = k + k_size; k < end; k += kMinBlockSize) {
    const BlockParameters<Isa, kBits> parameters(weight,
                                                 panel * weight.block_count + (k >> block_shift));
    for (int word = 0; word < kMinBlockSize / kElementsPerWord;
         ++word, dst += kElementsPerWord * kPanelWidth) {
      ONNXOPT_UNROLL for (int i = 0; i < V::kVectorsPerPanel; ++i, src += sizeof(Value)) {
        const Signed words = Signed(V::load(src));
        ONNXOPT_UNROLL for (int j = 0; j < kElementsPerWord; ++j) {
          const Signed values = words >> get_bit_offset<Isa, kBits>(j) & ((1 << kBits) - 1);
          V::store(dst + j * kPanelWidth + i * V::kLanes,
                   (__builtin_convertvector(values, Value) - parameters.zero_points[i]) *
                       parameters.scales[i]);
        }
      }
    }
  }
}

}  // namespace onnxopt::cpu
