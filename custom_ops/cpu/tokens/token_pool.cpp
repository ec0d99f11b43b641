// TokenPool on the CPU: each sequence is reduced in one pass over its rows.
#include <cmath>

#include "cpu/factories.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

class CpuTokenPool : public Kernel<TokenPoolCall> {
 public:
  CpuTokenPool(const TokenPoolSpec& spec, const NodeInfo& node)
      : spec_(spec), kernels_(select_base_kernels()), arena_(node.get_arena()) {}

  void run(const RunContext& context, const TokenPoolCall& call) const override {
    const int64_t width = spec_.features;
    const int64_t weight_count =
        spec_.reads_one_token() ? 0 : std::max(call.length, call.counted_columns);
    const bool needs_downcast = spec_.output_type != ElementType::kF32;
    const int64_t grain_size = ceil_div(kElementsPerTask, (weight_count + 1) * width);
    parallel_for_ranges(context, call.batch, grain_size, [&](int64_t sequence, int64_t end) {
      const FloatWorkspace weights(context, arena_, weight_count);
      const FloatWorkspace staging(context, arena_, needs_downcast ? width : 0);
      for (; sequence < end; ++sequence) {
        void* output = get_element_ptr(call.output, spec_.output_type, sequence * width);
        float* result = needs_downcast ? staging.data() : static_cast<float*>(output);
        pool_sequence(call, sequence, weights.data(), result);
        if (needs_downcast) kernels_.downcast(spec_.output_type, result, width, output);
      }
    });
  }

 private:
  void pool_sequence(const TokenPoolCall& call, int64_t sequence, float* weights,
                     float* result) const {
    const ElementType type = spec_.input_type;
    const int64_t width = spec_.features;
    const auto& map = call.row_map;
    const int64_t begin = map ? map->starts[sequence] : 0;
    const int64_t row_count = map ? map->count_kept_rows(sequence) : call.length;
    const int64_t first = map ? map->offsets[sequence] * width : sequence * call.batch_stride;
    // Only a malformed region reads a row that is not kept.
    const auto get_row = [&](int64_t row) {
      const int64_t index = std::max<int64_t>(0, std::min(row - begin, row_count - 1));
      return get_element_ptr(call.input, type, first + index * call.row_stride);
    };
    if (spec_.reads_one_token()) {
      const int64_t row = call.index ? call.index[sequence] : call.position;
      require(row >= -call.length && row < call.length, "index=", row,
              " is out of range for a sequence of ", call.length, " tokens");
      return kernels_.upcast(type, get_row(row < 0 ? row + call.length : row), width, result);
    }
    const float count = load_weights(call, sequence, weights);
    if (spec_.kind == TokenPoolKind::kMaskedMax) {
      const bool has_fill = std::count(weights, weights + call.length, 0.f) > 0;
      std::fill_n(result, width, has_fill ? spec_.fill : -INFINITY);
      for (int64_t row = 0; row < call.length; ++row) {
        if (weights[row] != 0) kernels_.accumulate_max(type, get_row(row), width, result);
      }
      return;
    }
    std::fill_n(result, width, 0.f);
    if (spec_.kind == TokenPoolKind::kSelectedMean) {
      for (int64_t row = 0; row < call.length; ++row) {
        if (weights[row] != 0) kernels_.accumulate(type, get_row(row), width, result);
      }
    } else {
      kernels_.gemv_transposed({get_row(begin), type, call.row_stride, row_count, width},
                               weights + begin, result);
    }
    const float divisor = std::max(count, spec_.has_mask() ? spec_.min_count : 1.f);
    for (int64_t i = 0; i < width; ++i) result[i] /= divisor;
  }

  // Writes each row's weight, which is 1 without a mask, and returns the count.
  float load_weights(const TokenPoolCall& call, int64_t sequence, float* weights) const {
    if (!spec_.has_mask()) {
      std::fill_n(weights, call.length, 1.f);
      return call.length;
    }
    const int64_t columns = std::max(call.length, call.counted_columns);
    double count = 0;
    for (int64_t column = 0; column < columns; ++column) {
      weights[column] =
          load_mask(call, sequence * call.mask_batch_stride + column * call.mask_column_stride);
      if (column < call.counted_columns) count += weights[column];
    }
    return count;
  }

  float load_mask(const TokenPoolCall& call, int64_t index) const {
    switch (call.mask_type) {
      case MaskType::kBool:
        return static_cast<const uint8_t*>(call.mask)[index] != 0;
      case MaskType::kI32:
        return static_cast<const int32_t*>(call.mask)[index];
      case MaskType::kI64:
        return static_cast<const int64_t*>(call.mask)[index];
      case MaskType::kF32:
        return static_cast<const float*>(call.mask)[index];
      default:
        const ElementType type =
            call.mask_type == MaskType::kF16 ? ElementType::kF16 : ElementType::kBf16;
        float value;
        kernels_.upcast(type, get_element_ptr(call.mask, type, index), 1, &value);
        return value;
    }
  }

  TokenPoolSpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::TokenPoolSpec> onnxopt::make_cpu_kernel(const TokenPoolSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cpu::CpuTokenPool>(spec, node);
}
