// Reads, validates and dequantizes weights. schema/formats.py defines their stored form.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "common/weight_strides.h"
#include "library/ops/block_weight.h"
#include "library/ops/kernel.h"

namespace onnxopt {

// `type` is float16 or bfloat16.
uint16_t encode_half(float value, ElementType type);
float decode_half(uint16_t bits, ElementType type);

inline Shape get_weight_shape(WeightLayout layout, int64_t features, int64_t columns) {
  if (layout == WeightLayout::kKn) return {features, columns};
  if (layout == WeightLayout::kNk) return {columns, features};
  return {(columns + kPanelWidth - 1) / kPanelWidth, features, kPanelWidth};
}

inline WeightStrides get_weight_strides(WeightLayout layout, int64_t features, int64_t columns) {
  if (layout == WeightLayout::kKn) return {kPanelWidth, 1, columns, kPanelWidth};
  if (layout == WeightLayout::kNk) return {features * kPanelWidth, features, 1, kPanelWidth};
  return {features * kPanelWidth, 1, kPanelWidth, kPanelWidth};
}

struct QuantizedLayout {
  Format format = Format::kFloat;
  int64_t columns = 0, features = 0, taps = 1, groups = 1;

  int elements_per_word() const { return format == Format::kInt16 ? 2 : 4; }
  int block_size() const { return format == Format::kInt16 ? kInt16Block : kInt8Block; }
  int64_t panel_count() const { return (columns + kPanelWidth - 1) / kPanelWidth; }
  int64_t words_per_tap() const {
    return (features + elements_per_word() - 1) / elements_per_word();
  }
  int64_t blocks_per_tap() const { return (features + block_size() - 1) / block_size(); }
  int64_t words_per_column() const { return taps * words_per_tap(); }
  bool has_one_block() const { return format == Format::kFp8 || format == Format::kAffine8; }
  int64_t blocks_per_column() const { return has_one_block() ? 1 : taps * blocks_per_tap(); }
};

struct QuantizedWeight {
  QuantizedLayout layout;
  const void* values = nullptr;                           // panels x words x kPanelWidth words
  const float* scales = nullptr;                          // panels x blocks x kPanelWidth
  const float* smoothing_scales = nullptr;                // null in kAffine8
  std::shared_ptr<const std::vector<float>> host_scales;  // on CUDA, owns all but the values
  const uint8_t* zero_points = nullptr;  // of kAffine8: panels x kPanelWidth, or null for all 128
};

// In host memory. On the CPU it lives as long as the session; a CUDA kernel must copy it when it is
// created.
struct GemmWeight {
  const void* weight;                // if the format is kFloat
  QuantizedWeight quantized_weight;  // if it is kInt16, kInt8, kFp8 or kAffine8
  BlockWeight block_weight;          // otherwise
};

template <class Spec>
bool is_quantized(const Spec& spec) {
  return spec.format != Format::kFloat;
}

struct ExpectedInput {
  size_t index;
  Shape shape;
};

// Checks types and shapes. The tensors may hold several matrices, so it does not check the values.
QuantizedWeight read_quantized_tensors(const NodeInfo& node, const QuantizedLayout& layout,
                                       const ExpectedInput& values, const ExpectedInput& scales,
                                       const ExpectedInput& smoothing_scales);

// For Linear and Conv, whose inputs have the same indices. Also checks the attributes of kAffine8.
QuantizedWeight read_affine_weight(const NodeInfo& node, const QuantizedLayout& layout,
                                   ZeroPointType zero_point_type, float input_scale,
                                   int64_t input_zero_point);

// Checks the bounds that keep integer accumulators from overflowing.
void require_overflow_bounds(const QuantizedWeight& weight);

// Both return the panels of an unquantized weight.
std::vector<std::byte> dequantize_weight(const QuantizedWeight& weight, ElementType type);
std::vector<std::byte> dequantize_weight(const std::vector<QuantizedWeight>& matrices,
                                         ElementType type);

// For Linear and Conv: the index of the first epilogue operand.
template <class Spec>
size_t get_first_operand_input(const Spec& spec) {
  if (is_block_format(spec.format) || spec.format == Format::kAffine8) {
    return Spec::kScalesInput + (spec.zero_point_type == ZeroPointType::kNone ? 1 : 2);
  }
  return 1 + (is_quantized(spec) ? Spec::kSmoothingScalesInput : Spec::kDataInput);
}

// For Linear and Conv. `float_shape` is the weight's shape unless it is quantized.
template <class Spec>
void read_gemm_weight(const NodeInfo& node, const QuantizedLayout& layout, const Shape& float_shape,
                      Spec& spec) {
  if (!is_quantized(spec)) {
    node.resolve_input_type(Spec::kWeightInput, spec.weight_type);
    spec.weight =
        node.require_constant(Spec::kWeightInput, spec.weight_type, float_shape, "the weight");
    return;
  }
  if (spec.format == Format::kAffine8) {
    spec.quantized_weight = read_affine_weight(node, layout, spec.zero_point_type, spec.input_scale,
                                               spec.input_zero_point);
    spec.signature += "-affine8";
    return;
  }
  const int64_t panel_count = layout.panel_count();
  spec.quantized_weight = read_quantized_tensors(
      node, layout,
      {Spec::kWeightInput,
       {panel_count, layout.words_per_column(), kPanelWidth, layout.elements_per_word()}},
      {Spec::kScalesInput, {panel_count, layout.blocks_per_column(), kPanelWidth}},
      {Spec::kSmoothingScalesInput, {layout.groups * layout.features}});
  require_overflow_bounds(spec.quantized_weight);
  if (spec.format == Format::kFp8) spec.signature += "-fp8";
}

// Runs a quantized node with a float kernel, by dequantizing its weight at creation.
template <class Spec>
class DequantizedKernel : public Kernel<typename Spec::Call> {
 public:
  DequantizedKernel(Spec spec, const NodeInfo& node, KernelFactory<Spec>* make_kernel) {
    if (node.is_on_cpu()) spec.weight_type = ElementType::kF32;
    if constexpr (requires { spec.block_size; }) {
      if (is_block_format(spec.format)) {
        weight_ = dequantize_weight(std::exchange(spec.block_weight, {}), spec.weight_type);
        spec.weight_layout = WeightLayout::kPanels;
      }
    }
    if (weight_.empty()) weight_ = dequantize_weight(spec.quantized_weight, spec.weight_type);
    spec.format = Format::kFloat;
    spec.weight = weight_.data();
    spec.quantized_weight = {};
    kernel_ = make_kernel(spec, node);
    if (!node.is_on_cpu()) weight_ = std::vector<std::byte>();
  }

  void run(const RunContext& context, const typename Spec::Call& call) const override {
    kernel_->run(context, call);
  }

  std::span<const std::byte> get_device_weights() const override {
    return kernel_->get_device_weights();
  }

 private:
  std::vector<std::byte> weight_;
  KernelPtr<Spec> kernel_;
};

template <class Spec>
KernelPtr<Spec> make_dequantized_kernel(const Spec& spec, const NodeInfo& node,
                                        KernelFactory<Spec>* make_kernel) {
  return std::make_unique<DequantizedKernel<Spec>>(spec, node, make_kernel);
}

}  // namespace onnxopt
