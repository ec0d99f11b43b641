// Applies an epilogue, one op per pass, to accumulators that are still in the L1 cache.
#pragma once

#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

template <class Isa>
class EpilogueKernel {
 public:
  static void apply_epilogue(const Epilogue& epilogue, int first_op, const Region& region,
                             float* acc) {
    const EpilogueKernel tile(region, acc);
    for (int i = first_op; i < epilogue.op_count; ++i) {
      tile.apply_op(epilogue.ops[i], epilogue.operands[i]);
    }
    dispatch_type(epilogue.output.type, [&]<ElementType kType>() { tile.store<kType>(epilogue); });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using ArrayOps = epilogue::Ops<ActivationVectors<Isa>>;
  using VectorOps = epilogue::Ops<V>;  // for binary ops only, which need no Math functions

  EpilogueKernel(const Region& region, float* acc)
      : region_(region),
        acc_(acc),
        acc_stride_((region.columns + kPanelWidth - 1) / kPanelWidth * kPanelWidth) {}

  ONNXOPT_INLINE void apply_op(const EpilogueOp& op, const OperandView& operand) const {
    const float a = op.parameters[0], b = op.parameters[1];
    switch (op.operation) {
      case Operation::kAdd:
        return apply_binary_op<ArrayOps::add, VectorOps::add>(op, operand);
      case Operation::kSub:
        return apply_binary_op<ArrayOps::sub, VectorOps::sub>(op, operand);
      case Operation::kMul:
        return apply_binary_op<ArrayOps::mul, VectorOps::mul>(op, operand);
      case Operation::kDiv:
        return apply_binary_op<ArrayOps::div, VectorOps::div>(op, operand);
      case Operation::kRelu:
        return apply_unary_op<ArrayOps::relu>();
      case Operation::kClip:
        return apply_unary_op<ArrayOps::clip>(a, b);
      case Operation::kLeakyRelu:
        return apply_unary_op<ArrayOps::leaky_relu>(a);
      case Operation::kSigmoid:
        return apply_unary_op<ArrayOps::sigmoid>();
      case Operation::kTanh:
        return apply_unary_op<ArrayOps::tanh>();
      case Operation::kGelu:
        return apply_unary_op<ArrayOps::gelu>();
      case Operation::kGeluTanh:
        return apply_unary_op<ArrayOps::gelu_tanh>();
      case Operation::kQuickGelu:
        return apply_unary_op<ArrayOps::quick_gelu>(a);
      case Operation::kSilu:
        return apply_unary_op<ArrayOps::silu>();
      case Operation::kHardSigmoid:
        return apply_unary_op<ArrayOps::hard_sigmoid>(a, b);
      case Operation::kHardSwish:
        return apply_unary_op<ArrayOps::hard_swish>();
      case Operation::kQuantize:
        return apply_unary_op<ArrayOps::quantize>(a, b);
    }
  }

  template <auto kFunction, class... Parameters>
  void apply_unary_op(Parameters... parameters) const {
    ActivationVectors<Isa>::template map_in_place<kFunction>(acc_, region_.rows * acc_stride_,
                                                             parameters...);
  }

  template <auto kScalarFunction, auto kFunction>
  ONNXOPT_INLINE void apply_binary_op(const EpilogueOp& op, const OperandView& operand) const {
    if (op.kind == OperandKind::kScalar) return apply_unary_op<kScalarFunction>(op.parameters[0]);
    dispatch_type(operand.type,
                  [&]<ElementType kType>() { apply_binary_op<kFunction, kType>(operand); });
  }

  template <auto kFunction, ElementType kType>
  [[gnu::noinline]] void apply_binary_op(const OperandView operand) const {
    constexpr int kElementBytes = kSizeOf<kType>;
    for_each_panel([&](float* acc, int64_t row, int64_t column, int count) {
      const int64_t offset =
          operand.row_offsets ? operand.row_offsets[row] : row * operand.row_stride;
      const char* src = static_cast<const char*>(operand.data) + offset * kElementBytes;
      char staging[kPanelWidth * kElementBytes];
      if (operand.is_per_row) [[unlikely]] {
        for (int i = 0; i < kPanelWidth; ++i) {
          __builtin_memcpy(staging + i * kElementBytes, src, kElementBytes);
        }
        src = staging;
      } else {
        src += column * kElementBytes;
      }
      for_each_vector(count, [&](int i, int n) {
        V::store(acc + i, kFunction(V::load(acc + i), V::template load_partial<kType>(src, i, n)));
      });
    });
  }

  template <ElementType kType>
  void store(const Epilogue& epilogue) const {
    constexpr int kElementBytes = kSizeOf<kType>;
    char* const output = static_cast<char*>(epilogue.output.data);
    const int64_t stride = epilogue.output.stride;
    for_each_panel([&](float* acc, int64_t row, int64_t column, int count) {
      char* const dst = output + (row * stride + column) * kElementBytes;
      for_each_vector(count, [&](int i, int n) {
        V::template store_partial<kType>(dst, i, n, V::load(acc + i));
      });
    });
  }

  // Calls visit(offset, lane_count) for each vector of a panel's first `count` elements.
  ONNXOPT_INLINE static void for_each_vector(int count, auto visit) {
    ONNXOPT_UNROLL for (int i = 0; i < kPanelWidth; i += V::kLanes) {
      if (i < count) visit(i, count - i < V::kLanes ? count - i : V::kLanes);
    }
  }

  // Calls visit(acc, row, column, count) for each row of each panel. Full panels have their own
  // loop, in which `count` is a constant.
  template <class Visit>
  [[gnu::flatten]] ONNXOPT_INLINE void for_each_panel(Visit visit) const {
    const Region region = region_;
    float* const acc = acc_;
    const int64_t acc_stride = acc_stride_;
    int column_offset = 0;
    for (; column_offset + kPanelWidth <= region.columns; column_offset += kPanelWidth) {
      for (int row = 0; row < region.rows; ++row) {
        visit(acc + row * acc_stride + column_offset, region.row + row,
              region.column + column_offset, kPanelWidth);
      }
    }
    for (int row = 0; column_offset < region.columns && row < region.rows; ++row) {
      visit(acc + row * acc_stride + column_offset, region.row + row, region.column + column_offset,
            region.columns - column_offset);
    }
  }

  Region region_;
  float* acc_;
  int acc_stride_;
};

}  // namespace onnxopt::cpu
