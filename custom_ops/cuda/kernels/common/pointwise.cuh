// Applies an epilogue to a tensor, with optional type conversion, layout transpose and channel
// padding. With an empty epilogue, it converts a GEMM's input.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

template <int kChannelCount, int kOutputPitch, bool kReadsNchw, bool kWritesNchw>
struct PointwiseExtents {
  static constexpr int kChannels = kChannelCount, kPitch = kOutputPitch;
  static constexpr bool kIsInputNchw = kReadsNchw, kIsOutputNchw = kWritesNchw;
};

// A vector that a loader has computed.
template <int kSize>
struct FloatVector {
  float values[kSize];

  DEVICE float operator[](int i) const { return values[i]; }
};

template <class Problem, int kThreads, class Operands = typename Problem::Operands>
class Pointwise;

template <class Problem, int kThreads, class... Operands>
class Pointwise<Problem, kThreads, OperandList<Operands...>> {
  using Input = typename Problem::Input;
  using Output = typename Problem::Output;
  static constexpr int kChannels = Problem::kChannels, kVectorSize = Problem::kVectorSize;

 public:
  DEVICE explicit Pointwise(const PointwiseArguments& arguments)
      : arguments_(arguments), coord_(compute_coord()) {}

  DEVICE void run() const {
    run([&](Coord) { return load_input(); });
  }

  // `loader(coord)` returns the vector to which the epilogue applies.
  template <class Loader>
  DEVICE void run(Loader loader) const {
    const int rows = limit_rows(arguments_.rows, arguments_.row_limit);
    ptx::pdl_wait_and_trigger();
    if (coord_.row >= rows || coord_.column >= Problem::kPitch) return;
    apply_and_store(loader(coord_), load_operand<Operands>()...);
  }

 private:
  // In a layout transpose, a warp takes two vectors of 16 pixels. That fills whole 32-byte sectors
  // in both layouts, with no transpose in shared memory.
  DEVICE static Coord compute_coord() {
    if constexpr (Problem::kIsInputNchw || Problem::kIsOutputNchw) {
      constexpr int kBlockVectors = kThreads / kTransposePixels;
      constexpr int kChannelSplits = kCeilDiv<Problem::kPitch, kBlockVectors * kVectorSize>;
      const uint32_t vector = threadIdx.x / (2 * kTransposePixels) * 2 + threadIdx.x % 2;
      return {
          int(blockIdx.x / kChannelSplits * kTransposePixels + threadIdx.x / 2 % kTransposePixels),
          int(blockIdx.x % kChannelSplits * kBlockVectors + vector) * kVectorSize};
    } else {
      return get_thread_coord<Problem::kPitch, kVectorSize>();
    }
  }

  DEVICE int64_t get_nchw_offset() const {
    const auto [batch, pixel] = fast_divmod(coord_.row, arguments_.pixels);
    return (int64_t{batch} * kChannels + coord_.column) * arguments_.pixels.value + pixel;
  }

  DEVICE auto load_input() const {
    if constexpr (Problem::kIsInputNchw) {
      Vector<Input, kVectorSize, false> values;
      values.load(static_cast<const typename Input::Bits*>(arguments_.input) + get_nchw_offset(),
                  kChannels - coord_.column, arguments_.pixels.value);
      return values;
    } else {
      return RowAccessor<Input, kChannels, kVectorSize>::load(
          arguments_.input, coord_.row, coord_.column, coord_.column < kChannels,
          arguments_.gaps.input);
    }
  }

  template <class Operand>
  DEVICE auto load_operand() const {
    const BroadcastRows& operand = arguments_.operands[Operand::kOpIndex];
    const int row =
        Operand::kIsTensor
            ? fast_divmod(fast_divmod(coord_.row, operand.repeats).quotient, operand.rows).remainder
            : 0;
    return RowAccessor<typename Operand::Type, kChannels, kVectorSize>::load(
        operand.data, row, coord_.column, true, arguments_.gaps.operands[Operand::kOpIndex]);
  }

  template <class Loaded, class... LoadedOperands>
  DEVICE void apply_and_store(const Loaded& input, const LoadedOperands&... loaded) const {
    float values[kVectorSize];
    UNROLL for (int i = 0; i < kVectorSize; ++i) {
      float operands[kMaxEpilogueOps];
      ((operands[Operands::kOpIndex] = loaded[i]), ...);
      const float x = input[i];
      values[i] = Problem::template apply<EpilogueOps<Output>>(&x, operands, arguments_.parameters);
    }
    if constexpr (Problem::kIsOutputNchw) {
      Vector<Output, kVectorSize, false>::store(
          static_cast<typename Output::Bits*>(arguments_.output) + get_nchw_offset(), values,
          kChannels - coord_.column, arguments_.pixels.value);
    } else {
      RowAccessor<Output, Problem::kPitch, kVectorSize>::store(
          arguments_.output, coord_.row, coord_.column, values, arguments_.gaps.output);
    }
  }

  const PointwiseArguments& arguments_;
  const Coord coord_;
};

}  // namespace onnxopt::cuda
