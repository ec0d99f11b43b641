// Conversions, GEMV and normalization on rows of any length. None accesses memory past a row's end.
#pragma once

#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

template <class Isa>
class RowKernels {
 public:
  static void upcast(ElementType type, const void* src, int64_t count, float* dst) {
    dispatch_type(type, [=]<ElementType kType>() { convert<kType, kF32>(src, count, dst); });
  }

  static void downcast(ElementType type, const float* src, int64_t count, void* dst) {
    dispatch_type(type, [=]<ElementType kType>() { convert<kF32, kType>(src, count, dst); });
  }

  static void upcast_and_scale(ElementType type, const void* src, int64_t count, float* dst,
                               float scale) {
    dispatch_type(type, [=]<ElementType kType>() { convert<kType, kF32>(src, count, dst, scale); });
  }

  static void scale_and_downcast(ElementType type, const float* src, int64_t count, void* dst,
                                 float scale) {
    dispatch_type(type, [=]<ElementType kType>() { convert<kF32, kType>(src, count, dst, scale); });
  }

  static void accumulate(ElementType type, const void* src, int64_t count, float* dst) {
    dispatch_type(type, [=]<ElementType kType>() {
      for_each_vector(count, [=](int64_t i, int n) {
        V::store_partial(dst, i, n,
                         V::load_partial(dst, i, n) + V::template load_partial<kType>(src, i, n));
      });
    });
  }

  // Propagates a NaN in either operand.
  static void accumulate_max(ElementType type, const void* src, int64_t count, float* dst) {
    dispatch_type(type, [=]<ElementType kType>() {
      for_each_vector(count, [=](int64_t i, int n) {
        const Value value = V::template load_partial<kType>(src, i, n);
        V::store_partial(dst, i, n,
                         value == value ? V::max(V::load_partial(dst, i, n), value) : value);
      });
    });
  }

  static void gemv(const MatrixView& matrix, const float* vector, float* dst) {
    dispatch_type(matrix.type, [&]<ElementType kType>() {
      for_each_row_group<kType>(matrix, [=]<int kRowCount>(int64_t first, int64_t row_step,
                                                           const char*(&rows)[kRowCount]) {
        Value acc[kRowCount] = {};
        for_each_vector(matrix.columns, [&](int64_t i, int n) {
          const Value x = V::load_partial(vector, i, n);
          ONNXOPT_UNROLL for (int r = 0; r < kRowCount; ++r) acc[r] +=
              x * V::template load_partial<kType>(rows[r], i, n);
        });
        ONNXOPT_UNROLL for (int r = 0; r < kRowCount; ++r) dst[first + r * row_step] =
            reduce_lanes(acc[r], kAdd);
      });
    });
  }

  static void gemv_transposed(const MatrixView& matrix, const float* weights, float* acc) {
    dispatch_type(matrix.type, [&]<ElementType kType>() {
      for_each_row_group<kType>(matrix, [=]<int kRowCount>(int64_t first, int64_t row_step,
                                                           const char*(&rows)[kRowCount]) {
        Value row_weights[kRowCount];
        ONNXOPT_UNROLL for (int r = 0; r < kRowCount; ++r) row_weights[r] =
            V::splat(weights[first + r * row_step]);
        for_each_vector(matrix.columns, [&](int64_t i, int n) {
          Value sum = row_weights[0] * V::template load_partial<kType>(rows[0], i, n);
          ONNXOPT_UNROLL for (int r = 1; r < kRowCount; ++r) sum +=
              row_weights[r] * V::template load_partial<kType>(rows[r], i, n);
          V::store_partial(acc, i, n, V::load_partial(acc, i, n) + sum);
        });
      });
    });
  }

  static void normalize(const NormParams& params, const float* x, float* dst) {
    const int64_t count = params.count;
    if (params.kind == NormKind::kSoftmax) {
      const float sum = exponentiate(x, count, dst);
      return scale_row(params, dst, dst,
                       [factor = 1 / sum](Value value) { return value * factor; });
    }
    if (params.kind == NormKind::kL2) {
      const float norm =
          __builtin_sqrtf(reduce(x, count, 0.f, kAdd, [](Value value) { return value * value; }));
      const float factor = 1 / (norm < params.epsilon ? params.epsilon : norm);
      return scale_row(params, x, dst, [=](Value value) { return value * factor; });
    }
    const float inverse_count = 1.f / count;
    // The mean's rounding error matters for rows far from zero, so a second pass corrects it.
    float mean = 0, mean_correction = 0;
    if (params.kind == NormKind::kLayer) {
      mean = inverse_count * reduce(x, count, 0.f, kAdd, [](Value value) { return value; });
      mean_correction =
          inverse_count * reduce(x, count, mean, kAdd, [=](Value value) { return value - mean; });
    }
    const float sum_squares =
        reduce(x, count, mean, kAdd, [=](Value value) { return (value - mean) * (value - mean); });
    const float variance = inverse_count * sum_squares - mean_correction * mean_correction;
    const float inverse_stddev =
        1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + params.epsilon);
    scale_row(params, x, dst,
              [=](Value value) { return (value - mean - mean_correction) * inverse_stddev; });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr ElementType kF32 = ElementType::kF32;
  static constexpr int kUnroll = 4;  // independent accumulators, to hide latency

  static constexpr auto kAdd = [](auto a, auto b) { return a + b; };

  // dst = transform(x) * scale + bias
  ONNXOPT_INLINE static void scale_row(const NormParams& params, const float* x, float* dst,
                                       auto transform) {
    const float *scale = params.scale, *bias = params.bias;
    for_each_vector(params.count, [=](int64_t i, int n) {
      Value value = transform(V::load_partial(x, i, n));
      if (scale) value *= V::load_partial(scale, i, n);
      if (bias) value += V::load_partial(bias, i, n);
      V::store_partial(dst, i, n, value);
    });
  }

  // Stores exp(x - max(x)) and returns its sum. The max may ignore a NaN, which reaches the sum.
  static float exponentiate(const float* x, int64_t count, float* dst) {
    constexpr float kMinusInfinity = -__builtin_inff();
    const auto load_padded = [=](int64_t i, int n) ONNXOPT_INLINE_LAMBDA {
      Value lanes;
      ONNXOPT_UNROLL for (int lane = 0; lane < V::kLanes; ++lane) lanes[lane] = lane;
      return lanes < float(n) ? V::load_partial(x, i, n) : V::splat(kMinusInfinity);
    };
    const auto get_max = [](auto a, auto b) { return a > b ? a : b; };
    const int64_t unrolled_count = count - count % (kUnroll * V::kLanes);
    Value maxima = V::splat(unrolled_count ? reduce(x, unrolled_count, kMinusInfinity, get_max,
                                                    [](Value value) { return value; })
                                           : kMinusInfinity);
    for_each_vector(count - unrolled_count, [&](int64_t i, int n) {
      maxima = get_max(maxima, load_padded(unrolled_count + i, n));
    });
    const float maximum = reduce_lanes(maxima, get_max);

    Value sum = {};
    for (int64_t i = 0; i < unrolled_count; i += kUnroll * V::kLanes) {
      using Array = VectorArray<Isa, kUnroll>;
      const Array weights = Array::exp_nonpositive(Array::load(x + i) - maximum);
      weights.store(dst + i);
      sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    for_each_vector(count - unrolled_count, [&](int64_t i, int n) {
      VectorArray<Isa, 1> shifted;
      shifted.vectors[0] = load_padded(unrolled_count + i, n) - maximum;
      const Value weights = VectorArray<Isa, 1>::exp_nonpositive(shifted)[0];
      V::store_partial(dst, unrolled_count + i, n, weights);
      sum += weights;
    });
    return reduce_lanes(sum, kAdd);
  }

  template <ElementType kFrom, ElementType kTo>
  ONNXOPT_INLINE static void convert(const void* src, int64_t count, void* dst, auto... scale) {
    for_each_vector(count, [=](int64_t i, int n) {
      V::template store_partial<kTo>(dst, i, n,
                                     (V::template load_partial<kFrom>(src, i, n) * ... * scale));
    });
  }

  // Calls visit(index, lane_count). Full vectors have their own loop, with a constant lane count.
  [[gnu::flatten]] ONNXOPT_INLINE static void for_each_vector(int64_t count, auto visit) {
    int64_t i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) visit(i, V::kLanes);
    if (i < count) visit(i, int(count - i) % V::kLanes);
  }

  // Calls visit(first, row_step, rows). The rows are far apart, because several streams get more
  // memory bandwidth than one.
  template <ElementType kType>
  ONNXOPT_INLINE static void for_each_row_group(const MatrixView matrix, auto visit) {
    const auto get_row = [&](int64_t row) {
      return static_cast<const char*>(matrix.data) + row * matrix.stride * kSizeOf<kType>;
    };
    const int64_t row_step = matrix.rows / kUnroll;
    for (int64_t first = 0; first < row_step; ++first) {
      const char* rows[kUnroll];
      ONNXOPT_UNROLL for (int r = 0; r < kUnroll; ++r) rows[r] = get_row(first + r * row_step);
      visit(first, row_step, rows);
    }
    for (int64_t first = row_step * kUnroll; first < matrix.rows; ++first) {
      const char* rows[] = {get_row(first)};
      visit(first, 0, rows);
    }
  }

  // Reduces term(value) over a row. term(padding) must be the identity of `combine`.
  ONNXOPT_INLINE static float reduce(const float* row, int64_t count, float padding, auto combine,
                                     auto term) {
    Value tail = V::splat(padding), totals[kUnroll];
    ONNXOPT_UNROLL for (Value& total : totals) total = term(tail);
    for (; count >= kUnroll * V::kLanes; count -= kUnroll * V::kLanes) {
      ONNXOPT_UNROLL for (Value& total : totals) {
        total = combine(total, term(V::load(row)));
        row += V::kLanes;
      }
    }
    Value total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
    for (; count >= V::kLanes; count -= V::kLanes, row += V::kLanes) {
      total = combine(total, term(V::load(row)));
    }
    if (count > 0) {
      __builtin_memcpy(&tail, row, count * sizeof(float));
      total = combine(total, term(tail));
    }
    return reduce_lanes(total, combine);
  }

  // Reduces the lanes of a vector by repeated halving.
  template <class Vector>
  ONNXOPT_INLINE static float reduce_lanes(Vector vector, auto combine) {
    constexpr int kCount = sizeof vector / sizeof(float);
    if constexpr (kCount == 4) {
      const Vector pairs = combine(vector, Vector{vector[2], vector[3], vector[2], vector[3]});
      return combine(pairs[0], pairs[1]);
    } else {
      typename VectorOf<float, kCount / 2>::Type low, high;
      __builtin_memcpy(&low, &vector, sizeof low);
      __builtin_memcpy(&high, reinterpret_cast<const char*>(&vector) + sizeof low, sizeof high);
      return reduce_lanes(combine(low, high), combine);
    }
  }
};

}  // namespace onnxopt::cpu
