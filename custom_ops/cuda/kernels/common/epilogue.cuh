// Applies the epilogue to a thread's accumulators and stores the results directly from registers.
#pragma once

#include "common/epilogue.h"
#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"

namespace onnxopt::cuda {

template <class Output>
struct Math {
  using Value = float;
  static constexpr bool kHas16BitOutput = kSizeOf<Output> < 4;

  DEVICE static float splat(float value) { return value; }
  DEVICE static float abs(float x) { return fabsf(x); }
  DEVICE static float clamp_min(float x, float bound) { return ptx::max_nan(x, bound); }
  DEVICE static float clamp_max(float x, float bound) { return ptx::min_nan(x, bound); }
  DEVICE static float exp2(float x) { return ptx::ex2_approx(x); }
  DEVICE static float divide(float a, float b) { return a * ptx::rcp_approx(b); }
};

template <class Output>
struct EpilogueOps : epilogue::Ops<Math<Output>> {
  // IEEE-rounded division would cost a branch and a subroutine call per value.
  DEVICE static float div(float x, float operand) { return ptx::div_full(x, operand); }

  // Clipping first keeps the quotient in range. The product must not fuse with a later addition,
  // which would break the exact ties of the next quantization.
  DEVICE static float quantize(float x, float scale, float zero_point) {
    constexpr float kRounder = 0x1.8p23f;
    const float clipped = EpilogueOps::clip(x, -zero_point * scale, (255 - zero_point) * scale);
    return __fmul_rn(__fadd_rn(ptx::div_rounded(clipped, scale), kRounder) - kRounder, scale);
  }
};

// An input that epilogue op kIndex reads: a full tensor, or one value per column.
template <int kIndex, class Element, bool kIsFullTensor>
struct Operand {
  using Type = Element;
  static constexpr int kOpIndex = kIndex;
  static constexpr bool kIsTensor = kIsFullTensor;
};
template <int kOpIndex, class Type>
using Column = Operand<kOpIndex, Type, false>;
template <int kOpIndex, class Type>
using Tensor = Operand<kOpIndex, Type, true>;
template <class... Operands>
struct OperandList {};

// Construct it before the mainloop: it prefetches as many operands as fit in kSpareRegisters, and
// `apply` keeps that prefetch distance.
template <class Problem, class Layout, int kBlockN, int kSpareRegisters,
          class Operands = typename Problem::Operands>
class Epilogue;

template <class Problem, class Layout, int kBlockN, int kSpareRegisters, class... Operands>
class Epilogue<Problem, Layout, kBlockN, kSpareRegisters, OperandList<Operands...>> {
 public:
  DEVICE Epilogue(const GemmArguments& arguments, Coord origin, int end_row)
      : arguments_(arguments),
        origin_(origin),
        columns_(Problem::columns(arguments) / kGemmCount),
        remaining_columns_(columns_ - origin.column / kGemmCount),
        remaining_rows_(end_row - origin.row) {
    const int column = origin.column / kGemmCount;
    output_ = static_cast<typename Output::Bits*>(arguments.output) +
              int64_t{origin.row} * get_output_stride() + column;
    (get_buffer<Operands>().set_pointer(
         arguments, int64_t{origin.row} * get_operand_stride<Operands>() + column),
     ...);
    UNROLL for (int i = 0; i < kPrefetchDistance; ++i)(load_operand<Operands>(i), ...);
    if constexpr (kIsAffine) input_quantization_ = *arguments.input_quantization;
    UNROLL for (int row = 0; row < Layout::kRows; ++row) {
      const int clamped_row = min(origin.row + Layout::row_offset(row), end_row - 1);
      if constexpr (kIsFp8) {
        row_scales_[row] =
            arguments.row_scales[fast_divmod(clamped_row, arguments.rows_per_scale).quotient];
      }
      if constexpr (kHasWeightZeroPoints) row_sums_[row] = arguments.row_sums[clamped_row];
    }
  }

  // Called by whole warps. `read(row, vector, values)` supplies accumulators by Layout's indices.
  template <class Reader>
  DEVICE void apply(Reader read) {
    if constexpr (requires { Problem::template recompute_output<Problem>(arguments_, origin_); }) {
      float checksums[2] = {};
      store_results([&](int row, int vector, float (&accumulators)[Layout::kVectorSize]) {
        read(row, vector, accumulators);
        UNROLL for (int i = 0; i < Layout::kVectorSize; ++i) checksums[i % 2] += accumulators[i];
      });
      if (isnan(checksums[0] + checksums[1])) store_recomputed_results();
    } else {
      store_results(read);
    }
    __syncwarp();
  }

  template <class Reader>
  DEVICE void store_results(Reader read) {
    UNROLL for (int i = 0; i < kTotalVectors; ++i) {
      const int row = i % Layout::kRows, vector = i / Layout::kRows;
      // This branch pays off even in full tiles. Given one long basic block, ptxas schedules all
      // the arithmetic first, spills registers, and defers the stores to the end.
      if (Layout::kVectorCount > 1 && row == 0 && column_offset(vector) >= remaining_columns_) {
        break;
      }
      if (i + kPrefetchDistance < kTotalVectors) {
        (load_operand<Operands>(i + kPrefetchDistance), ...);
      }
      float accumulators[Layout::kVectorSize], values[kVectorSize];
      read(row, vector, accumulators);
      UNROLL for (int j = 0; j < kVectorSize; ++j) {
        float operands[kMaxGemmOperands];
        ((operands[Operands::kOpIndex] = get_buffer<Operands>().at(row, vector)[j]), ...);
        UNROLL for (int gemm = 0; gemm < kGemmCount; ++gemm) {
          dequantize(accumulators[j * kGemmCount + gemm], operands + gemm, row);
        }
        values[j] = Problem::template apply<EpilogueOps<Output>>(accumulators + j * kGemmCount,
                                                                 operands, arguments_.parameters);
      }
      VectorOf<Output>::template store<true>(output_ + offset(row, vector, get_output_stride()),
                                             values, count_valid(row, vector));
    }
  }

 private:
  using Output = typename Problem::Output;
  static constexpr bool kIsFp8 = kIsSame<typename Problem::Input, E4M3>;
  static constexpr bool kIsAffine = kIsSame<typename Problem::Input, U8>;
  static constexpr bool kHasWeightZeroPoints =
      ((Operands::kOpIndex == kColumnZeroPointIndex) || ...);
  // Layout counts GEMM columns. Everything else here counts output columns.
  static constexpr int kGemmCount = Problem::kGemmCount;
  static constexpr int kVectorSize = Layout::kVectorSize / kGemmCount;
  static constexpr int kTotalVectors = Layout::kRows * Layout::kVectorCount;

  template <class Type>
  using VectorOf = Vector<Type, kVectorSize,
                          (kVectorSize > 1) && Problem::kColumnMultiple % Layout::kVectorSize == 0>;

  template <class Operand>
  static constexpr int kOperandRows = Operand::kIsTensor ? Layout::kRows : 1;
  // For one vector in each of a thread's rows.
  static constexpr int kOperandRegisters =
      (0 + ... + (kOperandRows<Operands> * VectorOf<typename Operands::Type>::kWords));
  static constexpr int kPrefetchDistance =
      kOperandRegisters * Layout::kVectorCount <= kSpareRegisters
          ? kTotalVectors
          : kSpareRegisters * Layout::kRows / (kOperandRegisters + 1);

  // All indices are compile-time constants, so only the vectors in flight occupy registers.
  template <class Operand>
  struct OperandBuffer {
    const typename Operand::Type::Bits* data;
    VectorOf<typename Operand::Type> vectors[Layout::kVectorCount][kOperandRows<Operand>];

    DEVICE void set_pointer(const GemmArguments& arguments, int64_t start_offset) {
      data = static_cast<decltype(data)>(arguments.operands[Operand::kOpIndex]) + start_offset;
    }
    DEVICE auto& at(int row, int vector) { return vectors[vector][Operand::kIsTensor ? row : 0]; }
  };
  struct OperandBuffers : OperandBuffer<Operands>... {};

  template <class Operand>
  DEVICE OperandBuffer<Operand>& get_buffer() {
    return buffers_;
  }

  template <class Operand>
  DEVICE void load_operand(int i) {
    const int row = i % Layout::kRows, vector = i / Layout::kRows;
    if (row >= kOperandRows<Operand>) return;
    const int valid_count = Operand::kIsTensor ? count_valid(row, vector) : count_valid(vector);
    get_buffer<Operand>()
        .at(row, vector)
        .load(get_buffer<Operand>().data + offset(row, vector, get_operand_stride<Operand>()),
              valid_count);
  }

  // For affine8, with zero points x and w: sum((q - x) * (v - w)) = sum(q * v) - x * sum(v - w) -
  // w * sum(q). Intermediate values may wrap around.
  DEVICE void dequantize(float& accumulator, const float* operands, int row) const {
    if constexpr (kIsFp8)
      accumulator = accumulator * operands[kColumnScaleIndex] * row_scales_[row];
    if constexpr (kIsAffine) {
      uint32_t sum = __float_as_uint(accumulator) -
                     __float_as_uint(operands[kColumnSumIndex]) * input_quantization_.zero_point;
      if constexpr (kHasWeightZeroPoints)
        sum -= __float_as_uint(operands[kColumnZeroPointIndex]) * row_sums_[row];
      accumulator =
          __fmul_rn(int32_t(sum), input_quantization_.scale * operands[kColumnScaleIndex]);
    }
  }

  // Overwrites all of this thread's results, for problems whose GEMM can produce spurious NaNs.
  DEVICE void store_recomputed_results() const {
    NO_UNROLL for (int i = 0; i < kTotalVectors; ++i) {
      const int row = i % Layout::kRows, vector = i / Layout::kRows,
                valid_count = count_valid(row, vector);
      if (valid_count <= 0) continue;
      const Coord coord{origin_.row + Layout::row_offset(row),
                        origin_.column + column_offset(vector)};
      Epilogue<Problem, ColumnLayout<1, kVectorSize>, kBlockN, 0> single_vector(arguments_, coord,
                                                                                coord.row + 1);
      single_vector.store_results([&](int, int, float (&accumulators)[kVectorSize]) {
        NO_UNROLL for (int j = 0; j < kVectorSize; ++j) {
          const Coord output{coord.row, coord.column + min(j, valid_count - 1)};
          const float sum = Problem::template recompute_output<Problem>(arguments_, output);
          UNROLL for (int index = 0; index < kVectorSize;
                      ++index) {  // registers cannot be indexed dynamically
            if (index == j) accumulators[index] = sum;
          }
        }
      });
    }
  }

  DEVICE static int column_offset(int vector) { return Layout::column_offset(vector) / kGemmCount; }
  DEVICE static int64_t offset(int row, int vector, int stride) {
    return int64_t{Layout::row_offset(row)} * stride + column_offset(vector);
  }
  DEVICE int get_output_stride() const { return columns_ + arguments_.gaps.output; }
  template <class Operand>
  DEVICE int get_operand_stride() const {
    if constexpr (Operand::kIsTensor) return columns_ + arguments_.gaps.operands[Operand::kOpIndex];
    return 0;
  }

  // The number of in-bounds columns from the vector's first column on.
  DEVICE int count_valid(int vector) const {
    return Problem::kColumnMultiple % kBlockN == 0 ? kVectorSize
                                                   : remaining_columns_ - column_offset(vector);
  }
  DEVICE int count_valid(int row, int vector) const {
    return Layout::row_offset(row) < remaining_rows_ ? count_valid(vector) : 0;
  }

  const GemmArguments& arguments_;
  Coord origin_;
  int columns_;
  int remaining_columns_;
  int remaining_rows_;
  typename Output::Bits* output_;
  OperandBuffers buffers_;
  float row_scales_[Layout::kRows];
  int32_t row_sums_[Layout::kRows];
  InputQuantization input_quantization_;
};

}  // namespace onnxopt::cuda
