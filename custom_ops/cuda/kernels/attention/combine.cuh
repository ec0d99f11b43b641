// Combines the partial results of warps or thread blocks that split the keys of the same rows.
#pragma once

#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/common/vector.cuh"

namespace onnxopt::cuda {

// Each thread combines one vector of one row, so that all threads share the work.
template <class Problem, class Config>
class SplitCombiner {
  using Element = typename Problem::Element;
  using Softmax = OnlineSoftmax<Problem, Config>;
  using Partial = typename Softmax::Partial;
  static constexpr int kVectorSize = Softmax::kVectorSize, kLoadsInFlight = 4;

 public:
  static constexpr int kVectorsPerRow = Problem::kHeadDim / kVectorSize;

  DEVICE explicit SplitCombiner(uint32_t vector_index)
      : row_(vector_index / kVectorsPerRow), column_(vector_index % kVectorsPerRow * kVectorSize) {}

  DEVICE void accumulate(const Partial* partials, int count) {
    NO_UNROLL for (int first = 0; first < count; first += kLoadsInFlight) {
      PartialVector loaded[kLoadsInFlight];
      float new_max = result_.row_max;
      UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i < count) loaded[i] = load(partials[first + i].rows[row_]);
        new_max = fmaxf(new_max, loaded[i].row_max);
      }
      PartialVector combined = {new_max};
      if (first > 0) combined.accumulate(result_);
      UNROLL for (const PartialVector& partial : loaded) combined.accumulate(partial);
      result_ = combined;
    }
  }

  DEVICE void store_partial(Partial& partial) const {
    auto& row = partial.rows[row_];
    if (column_ == 0) row.max_and_sum = {result_.row_max, result_.row_sum};
    UNROLL for (int i = 0; i < kVectorSize; i += 4) {
      const float* const source = result_.values + i;
      reinterpret_cast<float4&>(row.accumulators[column_ + i]) = {source[0], source[1], source[2],
                                                                  source[3]};
    }
  }

  template <class Loader>
  DEVICE void store(const AttentionArguments& arguments, const int64_t* offsets,
                    const Loader& loader) const {
    constexpr int kStoreSize = kVectorBytes / kSizeOf<Element>;
    if (Softmax::should_zero_weights(arguments, result_.row_sum)) {
      return Softmax::store_with_zero_weights(arguments, loader, offsets[row_], column_);
    }
    const float inverse_sum = Softmax::invert_sum(arguments, result_.row_sum);
    auto* row = reinterpret_cast<typename Element::Bits*>(arguments.output.data + offsets[row_]);
    UNROLL for (int first = 0; first < kVectorSize; first += kStoreSize) {
      float values[kStoreSize];
      UNROLL for (int i = 0; i < kStoreSize; ++i) values[i] =
          result_.values[first + i] * inverse_sum;
      Vector<Element, kStoreSize, true>::store(row + column_ + first, values, kStoreSize);
    }
  }

 private:
  struct PartialVector {
    float row_max = -INFINITY, row_sum = 0, values[kVectorSize] = {};

    // Requires other.row_max <= row_max.
    DEVICE void accumulate(const PartialVector& other) {
      const float rescale = Softmax::exp(other.row_max - Softmax::get_safe_max(row_max));
      row_sum += rescale * other.row_sum;
      UNROLL for (int i = 0; i < kVectorSize; ++i) values[i] += rescale * other.values[i];
    }
  };

  DEVICE PartialVector load(const typename Partial::Row& row) const {
    const float2 max_and_sum = row.max_and_sum;
    const float4* const accumulators = reinterpret_cast<const float4*>(row.accumulators + column_);
    const float4 low = accumulators[0], high = accumulators[1];
    return {
        max_and_sum.x, max_and_sum.y, {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  const int row_, column_;
  PartialVector result_;
};

}  // namespace onnxopt::cuda
