// The float GEMM microkernel: an MR x NR tile of accumulators stays in registers, and each K step
// adds one outer product.
#pragma once

#include "cpu/microkernels/register_epilogue.h"

namespace onnxopt::cpu {

// Called every kPrefetchInterval K steps. `plan` is volatile so that it is read from memory: the
// largest tile has no spare registers.
template <class Isa, int kPanels>
ONNXOPT_INLINE void prefetch_weights(uintptr_t& prefetch_address,
                                     const volatile PrefetchPlan& plan) {
  const auto prefetch_panels = [&](uintptr_t line) ONNXOPT_INLINE_LAMBDA {
    ONNXOPT_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      if (panel > 0) line += plan.panel_bytes;
      __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    }
  };
  prefetch_panels(prefetch_address);
  if (plan.stream_stride) [[unlikely]] {
    ONNXOPT_UNROLL for (int i = 1; i < kPrefetchInterval; ++i)
        prefetch_panels(prefetch_address + i * plan.stream_stride);
  }
  prefetch_address += plan.increment;
}

// Loads kKSteps elements of A into the first lanes, without changing their bits.
template <class Isa, int kKSteps>
ONNXOPT_INLINE auto load_lanes(const float* a) {
  static_assert(kKSteps == 1 || kKSteps == Isa::kLanes, "kKSteps must be one lane or all lanes");
  return kKSteps == 1 ? typename Simd<Isa>::Value{*a} : Simd<Isa>::load(a);
}

// Adds kKSteps outer products, on an ISA that multiplies by a lane. load_a(row) holds a row's
// values for all steps, and each vector from load_b(k, i) is used as soon as it is loaded.
template <int kKSteps, int kUsedVectors, class Vector, int kTileM, int kVectorCount>
ONNXOPT_INLINE void accumulate_by_lane(Vector (&acc)[kTileM][kVectorCount], auto load_a,
                                       auto load_b, auto multiply_add_lane) {
  Vector a_values[kTileM];
  ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) a_values[row] = load_a(row);
  ONNXOPT_UNROLL for (int k = 0; k < kKSteps; ++k) {
    ONNXOPT_UNROLL for (int i = 0; i < kUsedVectors; ++i) {
      const Vector b_value = load_b(k, i);
      ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
        acc[row][i] = multiply_add_lane(acc[row][i], a_values[row], k, b_value);
      }
    }
  }
}

// Applies the register epilogue and stores the tile. See RegisterOps for `for_each_acc`.
template <class Isa>
ONNXOPT_INLINE void store_tile(const GemmArgs& args, auto for_each_acc) {
  using V = Simd<Isa>;
  RegisterOps<Isa>::add(args.partial_sums, for_each_acc);
  RegisterOps<Isa>::apply(args.epilogue, for_each_acc);
  if (args.output_scale) {
    const typename V::Value scale = V::splat(*args.output_scale);
    for_each_acc([=](typename V::Value& acc, int64_t, int64_t) { acc *= scale; });
  }
  for_each_acc(RegisterOps<Isa>::make_store_op(args.c, args.ldc));
}

// Only the first kUsedVectors vectors of each row are computed; the others stay zero.
template <class Isa, ElementType kWeightType, int kTileM, int kPanels, int kUsedVectors>
class GemmTile {
 public:
  static void run(const GemmArgs& args) {
    Value acc[kTileM][kVectorCount] = {};
    const char* b_panels[kPanels];
    ONNXOPT_UNROLL for (int i = 0; i < kPanels; ++i) {
      b_panels[i] = args.b + i * args.panel_bytes;
    }

    uintptr_t prefetch_address = args.prefetch.address;
    const float* const* indirection = args.indirection;
    for (int64_t segments_left = args.segment_count;; indirection += args.lda) {
      const float* a_rows[kTileM];
      ONNXOPT_UNROLL for (int i = 0; i < kTileM; ++i) {
        a_rows[i] = indirection ? indirection[i] + args.a_offset : args.a + i * args.lda;
      }
      for (int64_t remaining = args.k_size / kPrefetchInterval; remaining > 0; --remaining) {
        prefetch_weights<Isa, kPanels>(prefetch_address, args.prefetch);
        accumulate<kPrefetchInterval>(acc, a_rows, b_panels);
      }
      for (int64_t remaining = args.k_size % kPrefetchInterval; remaining > 0; --remaining) {
        accumulate<1>(acc, a_rows, b_panels);
      }
      if (--segments_left <= 0) break;
    }

    store_tile<Isa>(args, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      for_each_vector<0, kUsedVectors>(acc, visit);
    });
    if (args.should_skip_padding) return;
    for_each_vector<kUsedVectors, kVectorCount>(acc,
                                                RegisterOps<Isa>::make_store_op(args.c, args.ldc));
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kVectorCount = kPanels * V::kVectorsPerPanel;
  static constexpr int kKStrideBytes = kPanelWidth * kSizeOf<kWeightType>;

  template <int kBegin, int kEnd>
  ONNXOPT_INLINE static void for_each_vector(Value (&acc)[kTileM][kVectorCount], auto visit) {
    ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
      ONNXOPT_UNROLL for (int i = kBegin; i < kEnd; ++i) visit(acc[row][i], row, i * V::kLanes);
    }
  }

  template <int kKSteps>
  ONNXOPT_INLINE static void accumulate(Value (&acc)[kTileM][kVectorCount],
                                        const float* (&a_rows)[kTileM],
                                        const char* (&b_panels)[kPanels]) {
    const auto load_b = [&](int k, int i) ONNXOPT_INLINE_LAMBDA {
      const int column = i % V::kVectorsPerPanel * V::kLanes;
      return V::template load<kWeightType>(b_panels[i / V::kVectorsPerPanel] + k * kKStrideBytes +
                                           column * kSizeOf<kWeightType>);
    };
    if constexpr (V::kMultipliesByLane) {
      const auto load_a = [&](int row) ONNXOPT_INLINE_LAMBDA {
        return load_lanes<Isa, kKSteps>(a_rows[row]);
      };
      accumulate_by_lane<kKSteps, kUsedVectors>(acc, load_a, load_b,
                                                [](auto... operands) ONNXOPT_INLINE_LAMBDA {
                                                  return Isa::multiply_add_lane(operands...);
                                                });
    } else {
      ONNXOPT_UNROLL for (int k = 0; k < kKSteps; ++k) {
        Value b_values[kUsedVectors];
        ONNXOPT_UNROLL for (int i = 0; i < kUsedVectors; ++i) b_values[i] = load_b(k, i);
        ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
          const Value a_value = V::splat(a_rows[row][k]);
          ONNXOPT_UNROLL for (int i = 0; i < kUsedVectors; ++i) {
            acc[row][i] = V::multiply_add(acc[row][i], a_value, b_values[i]);
          }
        }
      }
    }
    ONNXOPT_UNROLL for (auto& row : a_rows) advance_pointer(row, kKSteps);
    ONNXOPT_UNROLL for (auto& panel : b_panels) advance_pointer(panel, kKSteps * kKStrideBytes);
  }

  // The asm hides the increment from the optimizer, which would otherwise run out of registers by
  // keeping an offset per row and K step.
  ONNXOPT_INLINE static void advance_pointer(auto*& pointer, int count) {
    pointer += count;
    asm("" : "+r"(pointer));
  }
};

}  // namespace onnxopt::cpu
