// Adds a Norm's terms and normalizes each row, with a warp per short row or a block per long row.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/norm/statistics.cuh"

namespace onnxopt::cuda {

// `Index` is void unless the term is a lookup.
template <int kIndex, class Element, class Index>
struct Term {
  using Type = Element;
  static constexpr int kTermIndex = kIndex;

  // Maps a row of the term to a row of its data. Returns a negative value for an invalid index.
  DEVICE static int64_t get_source_row(const TermArguments& term, int64_t row) {
    if constexpr (kIsSame<Index, void>) {
      return row;
    } else {
      return resolve_index(static_cast<const Index*>(term.indices)[row], term.table_rows);
    }
  }
};

template <class Problem, class... Terms>
class Norm {
  using Output = typename Problem::Output;
  using Parameter = typename Problem::Parameter;
  static constexpr int kFeatures = Problem::kFeatures, kVectorSize = Problem::kVectorSize;
  static constexpr int kRowThreads = Problem::kRowThreads, kRowWarps = kRowThreads / kWarpSize;
  static constexpr int kStride = kRowThreads * kVectorSize;
  static constexpr int kVectorCount = kCeilDiv<kFeatures, kStride>;  // per thread

  // A row too long for registers is read again for each pass.
  static constexpr bool kIsRowCached = Problem::kIsRowCached;
  static constexpr int kCachedVectors = kIsRowCached ? kVectorCount : 1;

  template <class Type>
  using VectorOf = Vector<Type, kVectorSize, kFeatures % kVectorSize == 0>;
  using Values = float[kVectorSize];

  static_assert(kRowThreads == kWarpSize || kRowThreads == Problem::kThreads,
                "a row must belong to one warp or to the whole block");

 public:
  DEVICE explicit Norm(const NormArguments& arguments)
      : arguments_(arguments),
        row_(int64_t{blockIdx.x} * (Problem::kThreads / kRowThreads) + threadIdx.x / kRowThreads),
        column_(threadIdx.x % kRowThreads * kVectorSize) {}

  DEVICE void run() {
    // This kernel is too short to hide the next one's launch, so trigger it before the wait.
    ptx::griddepcontrol_launch_dependents();
    if constexpr (kIsRowCached) prefetch_parameters();
    ((source_rows_[Terms::kTermIndex] =
          map_index(arguments_.terms[Terms::kTermIndex].row_map, row_)),
     ...);
    const int64_t rows = limit_rows(arguments_.rows, arguments_.row_limit);
    ptx::pdl_wait_and_trigger();
    if (row_ >= rows) return;
    if constexpr (kIsRowCached) {
      UNROLL for (int vector = 0; vector < kVectorCount; ++vector) load_parameters(vector);
    }
    ((source_rows_[Terms::kTermIndex] = Terms::get_source_row(arguments_.terms[Terms::kTermIndex],
                                                              source_rows_[Terms::kTermIndex])),
     ...);
    if constexpr (kIsRowCached) {
      UNROLL for (int vector = 0; vector < kVectorCount; ++vector) load_sum(vector);
    }

    if constexpr (Problem::kIsSoftmax) {
      apply_softmax();
    } else {
      divide_by_norm();
    }
  }

 private:
  DEVICE void divide_by_norm() {
    const auto for_each_value = [&](auto visit) {
      for_each_vector([&](int vector, const Values& values) {
        UNROLL for (int i = 0; i < kVectorSize; ++i) visit(values[i], i < count_valid(vector));
      });
    };
    const RowStatistics statistics = compute_row_statistics<kFeatures, Problem::kSubtractsMean>(
        for_each_value, [](float (&pair)[2], int pass) { reduce_row(pair, pass); });
    const float inverse_norm =
        Problem::kIsL2 ? 1 / ptx::max_nan(sqrtf(statistics.square_sum), arguments_.epsilon)
                       : rsqrtf(statistics.variance + arguments_.epsilon);
    store_row([&](float value) { return statistics.center(value) * inverse_norm; });
  }

  DEVICE void apply_softmax() {
    float maximum[2] = {get_minus_infinity(), 0};
    for_each_vector([&](int vector, const Values& values) {
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        if (i < count_valid(vector)) maximum[0] = ptx::max_nan(maximum[0], values[i]);
      }
    });
    reduce_row<true>(maximum, 0);
    const auto exponentiate = [&](float value) { return __expf(value - maximum[0]); };
    float sum[2] = {};
    for_each_vector([&](int vector, const Values& values) {
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        if (i < count_valid(vector)) sum[0] += exponentiate(values[i]);
      }
    });
    reduce_row(sum, 1);
    const float inverse_sum = 1 / sum[0];
    store_row([&](float value) { return exponentiate(value) * inverse_sum; });
  }

  // Stores transform(sum) * scale + bias.
  template <class Transform>
  DEVICE void store_row(Transform transform) {
    for_each_vector([&](int vector, const Values& values) {
      if constexpr (!kIsRowCached) load_parameters(vector);
      Values results;
      UNROLL for (int i = 0; i < kVectorSize; ++i) {
        results[i] = transform(values[i]);
        if constexpr (Problem::kHasScale) results[i] *= scales_[vector % kCachedVectors][i];
        if constexpr (Problem::kHasBias) results[i] += biases_[vector % kCachedVectors][i];
      }
      store(arguments_.output, vector, results);
      if constexpr (Problem::kOutputsSum) store(arguments_.sum, vector, values);
    });
  }

  template <class Function>
  DEVICE void for_each_vector(Function function) {
    if constexpr (kIsRowCached) {
      UNROLL for (int vector = 0; vector < kVectorCount; ++vector) function(vector, sums_[vector]);
    } else {
      NO_UNROLL for (int vector = 0; vector < kVectorCount; ++vector) {
        load_sum(vector);
        function(vector, sums_[0]);
      }
    }
  }

  // The number of in-bounds features from the vector's start on. The others load as zeros.
  DEVICE int count_valid(int vector) const {
    if ((vector + 1) * kStride <= kFeatures) return kVectorSize;
    const int valid_count = kFeatures - vector * kStride - column_;
    return kFeatures % kVectorSize == 0 && valid_count > 0 ? kVectorSize : valid_count;
  }

  template <class Type>
  DEVICE VectorOf<Type> load(const void* data, int64_t row, int vector, int valid_count) const {
    VectorOf<Type> loaded;
    auto* pointer = static_cast<const typename Type::Bits*>(data) + row * kFeatures + column_;
    loaded.load(pointer + vector * kStride, valid_count);
    return loaded;
  }

  // A kernel cannot raise an error without aborting the stream, so an invalid index gives NaN.
  DEVICE void load_sum(int vector) {
    const bool has_invalid_index = (... || (source_rows_[Terms::kTermIndex] < 0));
    Values& sum = sums_[vector % kCachedVectors];
    UNROLL for (float& value : sum) value = has_invalid_index ? get_nan() : 0;
    (add_term<Terms>(sum, vector, has_invalid_index ? 0 : count_valid(vector)), ...);
  }

  template <class Term>
  DEVICE void add_term(Values& sum, int vector, int valid_count) const {
    const auto loaded =
        load<typename Term::Type>(arguments_.terms[Term::kTermIndex].data,
                                  source_rows_[Term::kTermIndex], vector, valid_count);
    UNROLL for (int i = 0; i < kVectorSize; ++i) sum[i] += loaded[i];
  }

  // The terms are still in L2, but in a large model the parameters would come from DRAM. They need
  // not be constants: a prefetch reads no value, and L2 stays coherent.
  DEVICE void prefetch_parameters() const {
    constexpr int kBytes = kFeatures * kSizeOf<Parameter>;
    if (blockIdx.x > 0) return;
    NO_UNROLL for (int byte_offset = threadIdx.x * ptx::kPrefetchL2Bytes; byte_offset < kBytes;
                   byte_offset += Problem::kThreads * ptx::kPrefetchL2Bytes) {
      if constexpr (Problem::kHasScale) {
        ptx::prefetch_global_l2(static_cast<const char*>(arguments_.scale) + byte_offset);
      }
      if constexpr (Problem::kHasBias) {
        ptx::prefetch_global_l2(static_cast<const char*>(arguments_.bias) + byte_offset);
      }
    }
  }

  DEVICE void load_parameters(int vector) {
    if constexpr (Problem::kHasScale) {
      scales_[vector % kCachedVectors] =
          load<Parameter>(arguments_.scale, 0, vector, count_valid(vector));
    }
    if constexpr (Problem::kHasBias) {
      biases_[vector % kCachedVectors] =
          load<Parameter>(arguments_.bias, 0, vector, count_valid(vector));
    }
  }

  DEVICE void store(void* data, int vector, const Values& values) const {
    auto* pointer = static_cast<typename Output::Bits*>(data) + row_ * kFeatures + column_;
    VectorOf<Output>::store(pointer + vector * kStride, values, count_valid(vector));
  }

  // All threads get bit-identical sums, or maxima. Each pass has its own shared memory, so one
  // barrier suffices.
  template <bool kIsMax = false>
  DEVICE static void reduce_row(float (&pair)[2], int pass) {
    const auto combine = [](float& total, float value) {
      total = kIsMax ? ptx::max_nan(total, value) : total + value;
    };
    UNROLL for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
      UNROLL for (float& value : pair) combine(value, __shfl_xor_sync(~0u, value, lane_mask));
    }
    if constexpr (kRowWarps > 1) {
      const uint32_t smem = ptx::get_dynamic_smem_address() + pass * kRowWarps * sizeof pair;
      if (threadIdx.x % kWarpSize == 0) ptx::st_shared<2>(smem + threadIdx.x / kWarpSize * 8, pair);
      __syncthreads();
      pair[0] = pair[1] = kIsMax ? get_minus_infinity() : 0;
      UNROLL for (int warp = 0; warp < kRowWarps; ++warp) {
        float partial[2];
        ptx::ld_shared<2, false>(partial, smem + warp * 8);
        combine(pair[0], partial[0]);
        combine(pair[1], partial[1]);
      }
    }
  }

  const NormArguments& arguments_;
  const int64_t row_;
  const int column_;
  int64_t source_rows_[sizeof...(Terms)];
  Values sums_[kCachedVectors];
  VectorOf<Parameter> scales_[kCachedVectors], biases_[kCachedVectors];
};

}  // namespace onnxopt::cuda
