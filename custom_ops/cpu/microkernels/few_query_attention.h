// Attention's two GEMMs for a few queries, as in decoding. They read keys and values in place, and
// each tile of them from L1 for all queries.
#pragma once

#include "cpu/microkernels/attention_table.h"
#include "cpu/microkernels/shuffle.h"

namespace onnxopt::cpu {

template <class Isa>
class FewQueryKernel {
 public:
  static void compute_scores(const FewQueries& queries, const MatrixView& keys,
                             const KeyValueBytes& next) {
    dispatch_type(keys.type, [&]<ElementType kType>() {
      const int64_t head_size = keys.columns;
      PacedPrefetcher prefetcher(next, (keys.rows + kLanes - 1) / kLanes * queries.count *
                                           ((head_size + kLanes - 1) / kLanes));
      for (int64_t first = 0; first < keys.rows; first += kLanes) {
        const void* rows[kLanes];
        ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
          rows[i] = get_row<kType>(keys, first + i < keys.rows ? first + i : first);
        }
        for (int index = 0; index < queries.count; ++index) {
          const float* query = queries.queries + index * head_size;
          Value acc[kLanes] = {};
          const auto multiply = [&](int64_t column, int count) ONNXOPT_INLINE_LAMBDA {
            prefetcher.advance();
            const Value x = V::load_partial(query, column, count);
            ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
              acc[i] += x * V::template load_partial<kType>(rows[i], column, count);
            }
          };
          int64_t column = 0;
          for (; column + kLanes <= head_size; column += kLanes) multiply(column, kLanes);
          if (kHasHalfVector && column < head_size) multiply(column, kHeadAlignment);
          V::store(queries.scores + index * queries.score_stride + first,
                   Shuffle::transpose_reduce(acc, Shuffle::kAdd));
        }
      }
    });
  }

  static void accumulate_values(const FewQueries& queries, const MatrixView& values,
                                const KeyValueBytes& next) {
    dispatch_type(values.type, [&]<ElementType kType>() {
      PacedPrefetcher prefetcher(next, values.rows * queries.count);
      for (int64_t first = 0; first < values.rows; first += kValueTileRows) {
        const int64_t end =
            values.rows - first < kValueTileRows ? values.rows : first + kValueTileRows;
        for (int index = 0; index < queries.count; ++index) {
          const float* weights = queries.scores + index * queries.score_stride;
          float* output = queries.output_acc + index * queries.output_stride;
          int64_t column = 0;
          const auto accumulate = [&]<int kVectors, int kCount = kLanes>() ONNXOPT_INLINE_LAMBDA {
            for (; column + kVectors * kCount <= values.columns; column += kVectors * kCount) {
              Value acc[kVectors];
              ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
                acc[i] = V::load(output + column + i * kLanes);
              }
              for (int64_t row = first; row < end; ++row) {
                if (column == 0) prefetcher.advance();
                const Value weight = V::splat(weights[row]);
                const void* value = get_row<kType>(values, row);
                ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
                  acc[i] +=
                      weight * V::template load_partial<kType>(value, column + i * kLanes, kCount);
                }
              }
              ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
                V::store(output + column + i * kLanes, acc[i]);
              }
            }
          };
          accumulate.template operator()<8>();
          accumulate.template operator()<4>();
          accumulate.template operator()<1>();
          if constexpr (kHasHalfVector) accumulate.template operator()<1, kHeadAlignment>();
        }
      }
    });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Shuffle = Shuffles<Isa>;
  static constexpr int kLanes = V::kLanes, kValueTileRows = 8;
  static constexpr bool kHasHalfVector = kLanes > kHeadAlignment;

  template <ElementType kType>
  ONNXOPT_INLINE static const char* get_row(const MatrixView& matrix, int64_t row) {
    return static_cast<const char*>(matrix.data) + row * matrix.stride * kSizeOf<kType>;
  }

  // Spreads the prefetches evenly over a GEMM's steps. Bursts of them, or one stream instead of
  // two, reach only two thirds of the memory bandwidth.
  class PacedPrefetcher {
   public:
    ONNXOPT_INLINE PacedPrefetcher(const KeyValueBytes& bytes, int64_t step_count)
        : keys_(bytes.keys),
          values_(bytes.values),
          step_bytes_((bytes.count + step_count - 1) / step_count) {}

    ONNXOPT_INLINE void advance() {
      int64_t byte = 0;
      do {
        __builtin_prefetch(keys_ + byte);
        __builtin_prefetch(values_ + byte);
      } while ((byte += kCacheLineBytes) < step_bytes_);
      keys_ += step_bytes_, values_ += step_bytes_;
    }

   private:
    const char *keys_, *values_;
    const int64_t step_bytes_;
  };
};

}  // namespace onnxopt::cpu
