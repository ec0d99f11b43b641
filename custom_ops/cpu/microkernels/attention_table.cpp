// Builds one ISA's AttentionKernels table.
#include "cpu/microkernels/attention_table.h"

#include "cpu/microkernels/few_query_attention.h"
#include "cpu/microkernels/pack.h"
#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

// As many as the GEMM microkernel keeps in registers.
template <class Isa>
inline constexpr int kAccumulatorCount =
    Isa::kMr * Isa::get_nr_panels(Isa::kMr) * Simd<Isa>::kVectorsPerPanel;

template <class Isa, int kVectors>
class QueryTileKernel {
 public:
  static void load_queries(const QueryTile& tile, ElementType type, const void* const* rows,
                           int row_count, float scale) {
    dispatch_type(type, [=]<ElementType kType>() {
      for (int first = 0; first < kWidth; first += kLanes) {
        const void* src_rows[kLanes];
        ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
          src_rows[i] = rows[first + i < row_count ? first + i : row_count - 1];
        }
        for_each_column_block(tile, [&](int64_t column, int count) ONNXOPT_INLINE_LAMBDA {
          Value block[kLanes];
          ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
            block[i] = V::template load_partial<kType>(src_rows[i], column, count) * scale;
          }
          PackKernels<Isa>::transpose_vectors(block);
          ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
            if (i < count) V::store(tile.queries + (column + i) * kWidth + first, block[i]);
          }
        });
      }
    });
  }

  static void compute_scores(const QueryTile& tile, const PackedRows& keys) {
    const int64_t head_size = tile.head_size, panel_stride = keys.panel_stride;
    const float* const all_queries = tile.queries;
    float* scores = tile.scores;
    PrefetchQueue& prefetch_queue = *tile.prefetch_queue;
    for (const float *rows = keys.data, *end = rows + keys.count * kPanelWidth; rows < end;
         rows += kTileRows * kPanelWidth, scores += kTileRows * kWidth) {
      Value acc[kTileRows][kVectors] = {};
      const float *panel = rows, *queries = all_queries;
      int64_t remaining = head_size;
      for (; remaining >= kPanelWidth; remaining -= kPanelWidth) {
        prefetch_queue.prefetch_row();
        multiply<kPanelWidth, kPanelWidth, 1>(acc, panel, queries);
        panel += panel_stride, queries += kPanelWidth * kWidth;
      }
      if (remaining) multiply<kHeadAlignment, kPanelWidth, 1>(acc, panel, queries);
      store_accumulators(acc, scores);
    }
  }

  static void accumulate_values(const QueryTile& tile, const PackedRows& values, bool is_first) {
    const Row correction = update_softmax(tile, values.count, is_first);
    for (int64_t column = 0; column < tile.head_size; column += kTileRows) {
      float* output = tile.output_acc + column * kWidth;
      const float* value =
          values.data + column / kPanelWidth * values.panel_stride + column % kPanelWidth;
      const float* weights = tile.scores;
      Value acc[kTileRows][kVectors] = {};
      for (int remaining = values.count / kUnroll; remaining > 0; --remaining) {
        multiply<kUnroll, 1, kPanelWidth>(acc, value, weights);
        value += kUnroll * kPanelWidth, weights += kUnroll * kWidth;
      }
      for (int remaining = values.count % kUnroll; remaining > 0; --remaining) {
        multiply<1, 1, kPanelWidth>(acc, value, weights);
        value += kPanelWidth, weights += kWidth;
      }
      if (!is_first) {
        ONNXOPT_UNROLL for (int row = 0; row < kTileRows; ++row) {
          ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
            acc[row][i] = V::multiply_add_from_memory(acc[row][i], correction[i],
                                                      output + row * kWidth + i * kLanes);
          }
        }
      }
      store_accumulators(acc, output);
    }
  }

  static void store_output(const QueryTile& tile, ElementType type, void* const* rows,
                           int row_count) {
    dispatch_type(type, [=]<ElementType kType>() {
      for (int first = 0; first < row_count; first += kLanes) {
        const Value scale = 1.f / V::load(tile.sums + first);
        for_each_column_block(tile, [&](int64_t column, int count) ONNXOPT_INLINE_LAMBDA {
          Value block[kLanes];
          ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
            block[i] = i < count ? V::load(tile.output_acc + (column + i) * kWidth + first) * scale
                                 : Value{};
          }
          PackKernels<Isa>::transpose_vectors(block);
          ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
            if (first + i >= row_count) break;
            V::template store_partial<kType>(rows[first + i], column, count, block[i]);
          }
        });
      }
    });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Row = VectorArray<Isa, kVectors>;  // one value per query
  static constexpr int kLanes = V::kLanes, kWidth = kVectors * kLanes;
  // Keys per tile of the QK GEMM, and output columns per tile of the PV GEMM.
  static constexpr int kTileRows = kAccumulatorCount<Isa> >= 8 * kVectors ? 8 : 4;
  static constexpr int kUnroll = 4;
  static_assert(kKeyAlignment % kTileRows == 0 && kHeadAlignment % kTileRows == 0,
                "kTileRows must divide kKeyAlignment and kHeadAlignment");
  static_assert(kPanelWidth == 2 * kHeadAlignment,
                "a head must end with a whole panel or with kHeadAlignment columns");

  // Calls visit(column, count). The count is a constant at each call site.
  ONNXOPT_INLINE static void for_each_column_block(const QueryTile& tile, auto visit) {
    int64_t column = 0;
    for (; column + kLanes <= tile.head_size; column += kLanes) visit(column, kLanes);
    if constexpr (kLanes > kHeadAlignment) {
      if (column < tile.head_size) visit(column, kHeadAlignment);
    }
  }

  // acc += A @ B for kKSteps rows of B, where A[row][k] is a[row * kRowStride + k * kKStride].
  template <int kKSteps, int kRowStride, int kKStride>
  ONNXOPT_INLINE static void multiply(Value (&acc)[kTileRows][kVectors], const float* a,
                                      const float* b) {
    ONNXOPT_UNROLL for (int k = 0; k < kKSteps; ++k) {
      const Row b_values = Row::load(b + k * kWidth);
      ONNXOPT_UNROLL for (int row = 0; row < kTileRows; ++row) {
        const int index = row * kRowStride + k * kKStride;
        if constexpr (V::kMultipliesByLane) {
          // The compiler loads each vector once for its four lanes.
          const Value a_values = V::load(a + index / kLanes * kLanes);
          ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
            acc[row][i] =
                Isa::multiply_add_lane(acc[row][i], a_values, index % kLanes, b_values[i]);
          }
        } else {
          const Value a_value = V::splat(a[index]);
          ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
            acc[row][i] = V::multiply_add(acc[row][i], a_value, b_values[i]);
          }
        }
      }
    }
  }

  ONNXOPT_INLINE static void store_accumulators(Value (&acc)[kTileRows][kVectors], float* dst) {
    ONNXOPT_UNROLL for (int row = 0; row < kTileRows; ++row) {
      ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
        V::store(dst + row * kWidth + i * kLanes, acc[row][i]);
      }
    }
  }

  // Replaces each score by exp(score - max), and returns the factor for the earlier results.
  [[gnu::noinline]] static Row update_softmax(const QueryTile& tile, int key_count, bool is_first) {
    const Row previous_max = is_first ? Row(-__builtin_inff()) : Row::load(tile.maxima);
    const Row maximum = compute_max(tile.scores, key_count, previous_max);
    maximum.store(tile.maxima);
    // A finite shift keeps the weights zero while all scores are -inf.
    const Row shift = Row::clamp_min(maximum, -__FLT_MAX__);
    const Row correction = Row::exp_nonpositive(previous_max - shift);

    Row sum = 0.f;
    float* scores = tile.scores;
    const auto exponentiate = [&]<int kKeys>() ONNXOPT_INLINE_LAMBDA {
      using Array = VectorArray<Isa, kKeys * kVectors>;
      for (; key_count >= kKeys; key_count -= kKeys, scores += kKeys * kWidth) {
        Array x = Array::load(scores);
        ONNXOPT_UNROLL for (int i = 0; i < kKeys * kVectors; ++i) x.vectors[i] -=
            shift[i % kVectors];
        x = Array::exp_nonpositive(x);
        x.store(scores);
        ONNXOPT_UNROLL for (int i = 0; i < kKeys * kVectors; ++i) sum.vectors[i % kVectors] += x[i];
      }
    };
    exponentiate.template operator()<kUnroll / kVectors>();
    exponentiate.template operator()<1>();
    (is_first ? sum : sum + Row::load(tile.sums) * correction).store(tile.sums);
    return correction;
  }

  // Ignores a NaN score, whose weight is NaN in any case.
  ONNXOPT_INLINE static Row compute_max(const float* scores, int key_count, Row initial_max) {
    Row even = initial_max, odd = initial_max;
    for (; key_count >= 2; key_count -= 2, scores += 2 * kWidth) {
      even = Row::clamp_min(even, Row::load(scores));
      odd = Row::clamp_min(odd, Row::load(scores + kWidth));
    }
    if (key_count) even = Row::clamp_min(even, Row::load(scores));
    return Row::clamp_min(even, odd);
  }
};

template <class Isa>
void apply_softcap(float* scores, int64_t count, float softcap) {
  const auto apply = [&]<class Array>() ONNXOPT_INLINE_LAMBDA {
    for (; count >= Array::kElementCount;
         count -= Array::kElementCount, scores += Array::kElementCount) {
      (epilogue::Ops<Array>::tanh(Array::load(scores) * (1 / softcap)) * softcap).store(scores);
    }
  };
  apply.template operator()<VectorArray<Isa, 4>>();
  apply.template operator()<VectorArray<Isa, 1>>();
}

template <class Kernel>
inline constexpr QueryTileKernels kTileKernels{Kernel::load_queries, Kernel::compute_scores,
                                               Kernel::accumulate_values, Kernel::store_output};

template <>
const AttentionKernels& get_isa_table<AttentionKernels, kThisIsaId>() {
  static constexpr AttentionKernels kTable{
      {{}, kTileKernels<QueryTileKernel<ThisIsa, 1>>, kTileKernels<QueryTileKernel<ThisIsa, 2>>},
      FewQueryKernel<ThisIsa>::compute_scores,
      FewQueryKernel<ThisIsa>::accumulate_values,
      apply_softcap<ThisIsa>};
  return kTable;
}

}  // namespace onnxopt::cpu
