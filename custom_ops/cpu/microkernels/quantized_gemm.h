// The quantized GEMM microkernel. Registers hold one block's exact integer accumulators, which are
// then dequantized and added to float32 accumulators on the stack.
#pragma once

#include "cpu/microkernels/dot_product.h"
#include "cpu/microkernels/gemm.h"

namespace onnxopt::cpu {

// Calls visit.operator()<rows, panels>() for each of the ISA's tile shapes.
template <class Isa, int kTileM = 1, int kPanels = 1>
consteval void for_each_tile_shape(auto visit) {
  visit.template operator()<kTileM, kPanels>();
  if constexpr (kPanels < Isa::get_nr_panels(kTileM)) {
    for_each_tile_shape<Isa, kTileM, kPanels + 1>(visit);
  } else if constexpr (kTileM < Isa::kMr) {
    for_each_tile_shape<Isa, kTileM + 1, 1>(visit);
  }
}

template <class Isa, class IntOps, int kTileM, int kPanels>
class QuantizedGemmTile {
 public:
  static void run(const GemmArgs& args) {
    Value spilled_acc[kTileM][kVectorCount], acc[kTileM][kVectorCount];
    static constexpr Value kZeros[kMaxMr * kMaxNrPanels * V::kVectorsPerPanel] = {};
    const Value* previous_acc = kZeros;
    const float* const* indirection = args.indirection;
    const float* scales = args.b_scales;
    Cursor cursor;
    cursor.prefetch_address = args.prefetch.address;
    ONNXOPT_UNROLL for (int i = 0; i < kPanels; ++i) {
      cursor.b_panels[i] = args.b + i * args.panel_bytes;
    }
    start_segment(cursor, args, indirection);

    for (int64_t segments_left = args.segment_count, remaining_words = args.k_size;;
         scales += kPanelWidth) {
      asm("" : "+r"(previous_acc), "+m"(spilled_acc));  // keeps the float accumulators in memory
      Words int_acc[kTileM][kVectorCount];
      accumulate_block(
          int_acc, cursor,
          remaining_words < IntOps::kBlockWords ? remaining_words : IntOps::kBlockWords,
          args.prefetch);
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
        const Value scale = V::load(scales + i / V::kVectorsPerPanel * args.b_scale_stride +
                                    i % V::kVectorsPerPanel * kLanes);
        ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
          acc[row][i] = IntOps::convert_to_float(int_acc[row][i]) * scale;
        }
      }
      ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
        const Value scale = V::splat(cursor.a_rows[row][cursor.word]);
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          acc[row][i] = acc[row][i] * scale + previous_acc[row * kVectorCount + i];
        }
      }
      ++cursor.word;
      if ((remaining_words -= IntOps::kBlockWords) <= 0) {
        if (--segments_left <= 0) break;
        remaining_words = args.k_size;
        start_segment(cursor, args, indirection += args.lda);
      }
      for_each_vector([&](int row, int i)
                          ONNXOPT_INLINE_LAMBDA { spilled_acc[row][i] = acc[row][i]; });
      previous_acc = spilled_acc[0];
    }

    store_tile<Isa>(args, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      for_each_vector([&](int row, int i)
                          ONNXOPT_INLINE_LAMBDA { visit(acc[row][i], row, i * kLanes); });
    });
  }

  // The tiles of Format::kAffine8 share the mainloop below.
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Words = typename IntOps::Words;
  static constexpr int kLanes = V::kLanes, kVectorCount = kPanels * V::kVectorsPerPanel;
  static constexpr int kKStrideBytes = kPanelWidth * kWordBytes;

  struct Cursor {
    const float* a_rows[kTileM];
    int64_t word;  // one index serves all rows, which saves an addition for each
    const char* b_panels[kPanels];
    uintptr_t prefetch_address;
  };

  ONNXOPT_INLINE static void for_each_vector(auto visit) {
    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
      ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) visit(row, i);
    }
  }

  ONNXOPT_INLINE static void start_segment(Cursor& cursor, const GemmArgs& args,
                                           const float* const* indirection) {
    cursor.word = 0;
    ONNXOPT_UNROLL for (int i = 0; i < kTileM; ++i) {
      cursor.a_rows[i] = indirection ? indirection[i] + args.a_offset : args.a + i * args.lda;
      asm("" : "+r"(cursor.a_rows[i]));
    }
  }

  ONNXOPT_INLINE static void accumulate_block(Words (&acc)[kTileM][kVectorCount], Cursor& cursor,
                                              int64_t words,
                                              const volatile PrefetchPlan& prefetch_plan) {
    // Flipped weights have no zero point left to compensate.
    constexpr bool kNeedsCompensation = IntOps::kCompensationWords && !IntOps::kWeightFlipMask;
    for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      acc[row][i] =
          kNeedsCompensation ? IntOps::broadcast(cursor.a_rows[row] + cursor.word) : Words{};
    });
    cursor.word += IntOps::kCompensationWords;
    for (; words >= kPrefetchInterval; words -= kPrefetchInterval) {
      prefetch_weights<Isa, kPanels>(cursor.prefetch_address, prefetch_plan);
      accumulate<kPrefetchInterval>(acc, cursor);
    }
    for (; words > 0; --words) accumulate<1>(acc, cursor);
  }

  template <int kKSteps>
  ONNXOPT_INLINE static void accumulate(Words (&acc)[kTileM][kVectorCount], Cursor& cursor) {
    const auto load_b = [&](int k, int i) ONNXOPT_INLINE_LAMBDA {
      const Words weights =
          IntOps::load(cursor.b_panels[i / V::kVectorsPerPanel] + k * kKStrideBytes +
                       i % V::kVectorsPerPanel * sizeof(Words));
      return weights ^ IntOps::kWeightFlipMask;
    };
    if constexpr (IntOps::kMultipliesByLane) {
      const auto load_a = [&](int row) ONNXOPT_INLINE_LAMBDA {
        return Words(load_lanes<Isa, kKSteps>(cursor.a_rows[row] + cursor.word)) ^
               IntOps::kInputFlipMask;
      };
      accumulate_by_lane<kKSteps, kVectorCount>(acc, load_a, load_b,
                                                [](auto... operands) ONNXOPT_INLINE_LAMBDA {
                                                  return IntOps::accumulate_dot_lane(operands...);
                                                });
    } else {
      ONNXOPT_UNROLL for (int k = 0; k < kKSteps; ++k) {
        const auto load_a = [&](int row) ONNXOPT_INLINE_LAMBDA {
          return IntOps::broadcast(cursor.a_rows[row] + cursor.word + k);
        };
        accumulate_outer_product(acc, load_a,
                                 [&](int i) ONNXOPT_INLINE_LAMBDA { return load_b(k, i); });
      }
    }
    cursor.word += kKSteps;
    asm("" : "+r"(cursor.word));
    ONNXOPT_UNROLL for (const char*& panel : cursor.b_panels) {
      panel += kKSteps * kKStrideBytes;
      asm("" : "+r"(panel));
    }
  }

  // The operand with fewer vectors stays in registers, and the other streams through one register.
  // Two multiplies followed by their adds balance best across AMD's execution ports.
  ONNXOPT_INLINE static void accumulate_outer_product(Words (&acc)[kTileM][kVectorCount],
                                                      auto load_a, auto load_b) {
    constexpr bool kIsAResident = kTileM < kVectorCount;
    constexpr int kResidentCount = kIsAResident ? kTileM : kVectorCount,
                  kStreamedCount = kTileM + kVectorCount - kResidentCount;
    Words resident[kResidentCount];
    ONNXOPT_UNROLL for (int i = 0; i < kResidentCount; ++i) resident[i] =
        kIsAResident ? load_a(i) : load_b(i);
    ONNXOPT_UNROLL for (int j = 0; j < kStreamedCount; ++j) {
      const Words streamed = kIsAResident ? load_b(j) : load_a(j);
      Words partial[kResidentCount];
      ONNXOPT_UNROLL for (int i = 0; i < kResidentCount; ++i) {
        partial[i] = kIsAResident ? IntOps::begin_dot(resident[i], streamed)
                                  : IntOps::begin_dot(streamed, resident[i]);
      }
      ONNXOPT_UNROLL for (int i = 0; i < kResidentCount; ++i) {
        Words& vector_acc = kIsAResident ? acc[i][j] : acc[j][i];
        vector_acc = IntOps::end_dot(vector_acc, partial[i], kIsAResident ? streamed : resident[i]);
      }
    }
  }
};

}  // namespace onnxopt::cpu
