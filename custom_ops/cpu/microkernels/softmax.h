// Online softmax: exponentiates attention scores relative to each row's running max.
#pragma once

#include "cpu/microkernels/shuffle.h"
#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

template <class Isa>
class SoftmaxKernel {
 public:
  using V = Simd<Isa>;
  using Value = typename V::Value;

  static void exponentiate_scores(float* scores, int rows, int width, float* row_maxima,
                                  float* row_sums) {
    for (int first = 0; first < rows; first += kLanes, scores += kLanes * width) {
      const int count = rows - first < kLanes ? rows - first : kLanes;
      for_each_exponential(scores, count, width, row_maxima + first, row_sums + first,
                           [=](int row, auto for_each_vector) ONNXOPT_INLINE_LAMBDA {
                             for_each_vector([=](int key, Value weight) ONNXOPT_INLINE_LAMBDA {
                               V::store(scores + row * width + key, weight);
                             });
                           });
    }
  }

  // Handles up to kLanes rows, so that their horizontal reductions share one transpose. Calls
  // process_row(row, for_each_vector) per row; for_each_vector(visit) calls visit(key, weights).
  ONNXOPT_INLINE static void for_each_exponential(const float* scores, int rows, int width,
                                                  float* row_maxima, float* row_sums,
                                                  auto process_row) {
    Value partials[kLanes];
    ONNXOPT_UNROLL for (Value& partial : partials) partial = Value{};
    for (int row = 0; row < rows; ++row) {
      partials[row] = compute_row_max(scores + row * width, width, row_maxima[row]);
    }
    const Value maximum = Shuffle::transpose_reduce(partials, Shuffle::kMax);
    const Value shifts = maximum == -__builtin_inff() ? Value{} : maximum;
    for (int row = 0; row < rows; ++row, scores += width) {
      process_row(row, [&, scores, width](auto visit) ONNXOPT_INLINE_LAMBDA {
        const float shift = shifts[row];
        Value sum = {};
        int key = 0;
        for (; key + kUnroll * kLanes <= width; key += kUnroll * kLanes) {
          sum += exponentiate_vectors<kUnroll>(scores, key, shift, visit);
        }
        for (; key < width; key += kPanelWidth) {
          sum += exponentiate_vectors<V::kVectorsPerPanel>(scores, key, shift, visit);
        }
        partials[row] = sum;
      });
    }
    const Value totals = Shuffle::transpose_reduce(partials, Shuffle::kAdd);
    for (int row = 0; row < rows; ++row) {
      row_maxima[row] = maximum[row], row_sums[row] = totals[row];
    }
  }

 private:
  using Shuffle = Shuffles<Isa>;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kUnroll = 4;

  // Ignores a NaN score, whose weight is NaN in any case.
  ONNXOPT_INLINE static Value compute_row_max(const float* row, int width, float initial_max) {
    Value maximum = V::splat(initial_max);
    const auto process_vectors = [&]<int kCount>() ONNXOPT_INLINE_LAMBDA {
      for (; width >= kCount * kLanes; width -= kCount * kLanes, row += kCount * kLanes) {
        Value local_max = V::splat(initial_max);
        ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) local_max =
            V::max(local_max, V::load(row + i * kLanes));
        maximum = V::max(maximum, local_max);
      }
    };
    process_vectors.template operator()<kUnroll>();
    process_vectors.template operator()<1>();
    return maximum;
  }

  template <int kCount>
  ONNXOPT_INLINE static Value exponentiate_vectors(const float* row, int key, float shift,
                                                   auto visit) {
    using Array = VectorArray<Isa, kCount>;
    const Array weights = Array::exp_nonpositive(Array::load(row + key) - shift);
    Value sum = weights[0];
    ONNXOPT_UNROLL for (int i = 1; i < kCount; ++i) sum += weights[i];
    ONNXOPT_UNROLL for (int i = 0; i < kCount; ++i) visit(key + i * kLanes, weights[i]);
    return sum;
  }
};

}  // namespace onnxopt::cpu
