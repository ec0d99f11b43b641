// The few-row GEMM's prologue: every block normalizes the input's rows, converts them to the
// operand type, and stages them in shared memory.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/gemm/block_layout.h"
#include "cuda/kernels/norm/statistics.cuh"

namespace onnxopt::cuda {

// kNormParameters is 0 without a norm, 1 for RMSNorm and 2 for LayerNorm.
template <class Problem, class Config, class Source, int kNormParameters, int kVectorsPerChunk>
class GemvInput {
  using Operand = typename Problem::Input;
  static constexpr int kFeatures = Problem::kFeatures, kWarps = Config::kThreads / kWarpSize;
  static constexpr int kVectorSize = kVectorBytes / kSizeOf<Operand>;
  static constexpr uint32_t kStepVectors = kChunksPerStep * kVectorsPerChunk;

  template <class Type>
  using VectorOf = Vector<Type, kVectorSize, kFeatures % kVectorSize == 0>;

 public:
  static constexpr int kStepCount = kCeilDiv<kFeatures, kStepVectors * kVectorSize>;
  // A pair of floats from each warp in each pass, and then the rows.
  static constexpr int kStatisticsBytes = 2 * kWarps * 8, kPitch = Config::kStagedRowBytes;
  static_assert(kPitch >= kStepCount * kStepVectors * kVectorBytes && kPitch % 128 == 64,
                "kStagedRowBytes must hold the padded row, and put adjacent rows in other banks");

  // Reads only constants. The warps are divided evenly among the rows.
  DEVICE GemvInput(const GemmArguments& arguments, uint32_t smem, int first_row, int rows)
      : arguments_(arguments),
        smem_(smem),
        row_threads_(Config::kThreads >> (32 - __clz(rows - 1))),
        row_(threadIdx.x >> (31 - __clz(row_threads_))),
        thread_(threadIdx.x & (row_threads_ - 1)),
        vector_count_(row_ < rows ? kRowVectors : 0),
        source_(static_cast<const typename Source::Bits*>(arguments.input) +
                int64_t{first_row + row_} * kFeatures) {
    load_parameters(thread_);
  }

  // Called by the whole block. A barrier must follow.
  DEVICE void stage_rows() {
    RowStatistics statistics{};
    if constexpr (kNormParameters > 0) {
      const auto for_each_value = [&](auto visit) {
        for_each_batch([&](int first) {
          UNROLL for (int i = 0; i < kBatchSize; ++i) {
            const int valid_count = count_valid(first + i * row_threads_);
            UNROLL for (int j = 0; j < kVectorSize; ++j) visit(values_[i][j], j < valid_count);
          }
        });
      };
      statistics = compute_row_statistics<kFeatures, kNormParameters == 2>(
          for_each_value, [&](float (&pair)[2], int pass) { reduce_row(pair, pass); });
    }
    const float inverse_norm = rsqrtf(statistics.variance + arguments_.epsilon);
    for_each_batch([&](int first) {
      if (first != thread_) load_parameters(first);
      UNROLL for (int i = 0; i < kBatchSize; ++i) {
        const int vector = first + i * row_threads_;
        float results[kVectorSize];
        UNROLL for (int j = 0; j < kVectorSize; ++j) {
          results[j] = values_[i][j];
          if constexpr (kNormParameters > 0) {
            results[j] = statistics.center(results[j]) * inverse_norm * parameters_[0][i][j];
            if constexpr (kNormParameters == 2) results[j] += parameters_[1][i][j];
            if (j >= count_valid(vector)) results[j] = 0;
          }
        }
        if (vector < vector_count_) store_vector(vector, results);
      }
    });
  }

  // The address from which a lane reads the first vector of its chunk of step 0. Chunks' vectors
  // are interleaved within a step, so that the four lanes of a row read 64 contiguous bytes.
  DEVICE static uint32_t get_lane_address(uint32_t smem, int row, int chunk) {
    return smem + kStatisticsBytes + row * kPitch + chunk * kVectorBytes;
  }
  DEVICE static uint32_t get_offset(uint32_t step, uint32_t vector) {
    return (step * kStepVectors + vector * kChunksPerStep) * kVectorBytes;
  }

 private:
  static constexpr int kRowVectors = kStepCount * kStepVectors;
  // The vectors that a thread loads at once. A single row usually takes one batch, which then stays
  // in registers through all passes.
  static constexpr int kVectorRegisters = VectorOf<Source>::kWords + kNormParameters * kVectorSize;
  static constexpr int kMaxBatchSize = kVectorRegisters > 16 ? 1 : 16 / kVectorRegisters,
                       kVectorsPerThread = kCeilDiv<kRowVectors, Config::kThreads>;
  static constexpr int kBatchSize =
      kVectorsPerThread < kMaxBatchSize ? kVectorsPerThread : kMaxBatchSize;

  // Calls `visit` with the index of the first vector of each batch, which is then in `values_`.
  template <class Visit>
  DEVICE void for_each_batch(Visit visit) {
    const int stride = kBatchSize * row_threads_;
    NO_UNROLL for (int first = thread_; first < vector_count_; first += stride) {
      UNROLL for (int i = 0; i < kBatchSize && !is_row_cached_; ++i) {
        const int vector = first + i * row_threads_;
        values_[i].load(source_ + vector * kVectorSize, count_valid(vector));
      }
      visit(first);
    }
    is_row_cached_ = stride >= kRowVectors;
  }

  DEVICE static int count_valid(int vector) {
    const int valid_count = kFeatures - vector * kVectorSize;
    return kFeatures % kVectorSize == 0 && valid_count > 0 ? kVectorSize : valid_count;
  }

  DEVICE void load_parameters(int first) {
    UNROLL for (int index = 0; index < kNormParameters; ++index) {
      const uint32_t* const row =
          static_cast<const uint32_t*>(arguments_.norm_parameters) + index * kFeatures;
      UNROLL for (int i = 0; i < kBatchSize; ++i) {
        const int vector = first + i * row_threads_;
        parameters_[index][i].load(row + vector * kVectorSize, count_valid(vector));
      }
    }
  }

  DEVICE void store_vector(uint32_t vector, const float (&values)[kVectorSize]) const {
    const uint32_t address =
        get_lane_address(smem_, row_, vector / kVectorsPerChunk % kChunksPerStep) +
        get_offset(vector / kStepVectors, vector % kVectorsPerChunk);
    if constexpr (kIsSame<Operand, F32>) {
      ptx::st_shared<4>(address, values);
    } else {
      const auto pack = [&](int i) { return ptx::cvt_to_16x2<Operand>(values[i], values[i + 1]); };
      ptx::st_shared(address, {pack(0), pack(2), pack(4), pack(6)});
    }
  }

  // Each pass has its own shared memory, so one barrier suffices.
  DEVICE void reduce_row(float (&pair)[2], int pass) const {
    UNROLL for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
      UNROLL for (float& value : pair) value += __shfl_xor_sync(~0u, value, lane_mask);
    }
    const uint32_t partials = smem_ + pass * kWarps * sizeof pair;
    if (threadIdx.x % kWarpSize == 0) {
      ptx::st_shared<2>(partials + threadIdx.x / kWarpSize * sizeof pair, pair);
    }
    __syncthreads();
    pair[0] = pair[1] = 0;
    UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      float partial[2];
      ptx::ld_shared<2, false>(partial, partials + warp * sizeof pair);
      if ((warp * kWarpSize ^ threadIdx.x) >= row_threads_) continue;  // of another row
      pair[0] += partial[0];
      pair[1] += partial[1];
    }
  }

  const GemmArguments& arguments_;
  const uint32_t smem_;
  const int row_threads_, row_, thread_;
  const int vector_count_;  // 0 for a thread without a row
  const typename Source::Bits* const source_;
  bool is_row_cached_ = false;
  VectorOf<Source> values_[kBatchSize];
  VectorOf<F32> parameters_[kNormParameters ? kNormParameters : 1][kBatchSize];
};

}  // namespace onnxopt::cuda
