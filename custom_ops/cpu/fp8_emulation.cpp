// Emulates fp8 on the CPU, with no speedup. The weight is dequantized and the input is rounded as
// on a GPU, so that a model's error can be measured without one.
#include <bit>
#include <cmath>

#include "cpu/factories.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

// Adding a bias whose ULP equals e4m3's rounds the value.
float round_to_fp8(float value) {
  const float binade = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0x7f800000);
  const float magic_bias = std::max(binade, 0x1p-6f) * 0x1.8p20f;
  return value + magic_bias - magic_bias;
}

// The elements that share one scale, with shape outer x features x inner.
struct ScaleGroup {
  int64_t outer, features, inner;

  int64_t size() const { return outer * features * inner; }

  void fake_quantize(const float* smoothing_scales, float* values) const {
    float absmax = 0x1p-100f;
    for_each_element(smoothing_scales, values, [&](float value, float smoothing_scale) {
      absmax = std::max(absmax, std::abs(value * smoothing_scale));
    });
    const float inverse_scale = kFp8Max / absmax, scale = absmax / kFp8Max;
    for_each_element(smoothing_scales, values, [&](float& value, float smoothing_scale) {
      value = round_to_fp8(value * smoothing_scale * inverse_scale) * scale / smoothing_scale;
    });
  }

  void for_each_element(const float* smoothing_scales, float* values, auto visit) const {
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t feature = 0; feature < features; ++feature) {
        for (int64_t j = 0; j < inner; ++j) visit(*values++, smoothing_scales[feature]);
      }
    }
  }
};

// A call's input pointer and its scale groups: one per row of a Linear, or per sample of a Conv.
struct GroupedInput {
  const void*& data;
  int64_t group_count;
  ScaleGroup group;
};

GroupedInput get_grouped_input(const LinearSpec& spec, LinearCall& call) {
  const int64_t last_index =
      get_source_index(call.input.broadcast, call.rows * spec.in_features - 1);
  return {call.input.data, last_index / spec.in_features + 1, {1, spec.in_features, 1}};
}

GroupedInput get_grouped_input(const ConvSpec& spec, ConvCall& call) {
  const int64_t pixels = call.sizes.height * call.sizes.width;
  const bool is_nchw = spec.input_layout == ImageLayout::kChannelsFirst;
  return {
      call.input, call.sizes.batch, {is_nchw ? 1 : pixels, spec.in_channels, is_nchw ? pixels : 1}};
}

template <class Spec, class Call = typename Spec::Call>
class Fp8Emulation : public Kernel<Call> {
 public:
  Fp8Emulation(const Spec& spec, const NodeInfo& node)
      : spec_(spec),
        kernels_(select_base_kernels()),
        arena_(node.get_arena()),
        float_kernel_(make_float_input_spec(spec), node, make_cpu_kernel) {}

  void run(const RunContext& context, const Call& original_call) const override {
    Call call = original_call;
    const GroupedInput input = get_grouped_input(spec_, call);
    const int64_t size = input.group.size();
    const FloatWorkspace rounded(context, arena_, input.group_count * size);
    parallel_for_ranges(
        context, input.group_count, ceil_div(kElementsPerTask, size + 1),
        [&](int64_t i, int64_t end) {
          for (; i < end; ++i) {
            float* values = rounded.data() + i * size;
            kernels_.upcast(spec_.input_type,
                            get_element_ptr(input.data, spec_.input_type, i * size), size, values);
            input.group.fake_quantize(spec_.quantized_weight.smoothing_scales, values);
          }
        });
    input.data = rounded.data();
    float_kernel_.run(context, call);
  }

 private:
  static Spec make_float_input_spec(Spec spec) {
    spec.input_type = ElementType::kF32;
    return spec;
  }

  Spec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
  DequantizedKernel<Spec> float_kernel_;
};

}  // namespace

template <class Spec>
KernelPtr<Spec> make_float_fallback(const Spec& spec, const NodeInfo& node) {
  if (spec.format == Format::kFp8) return std::make_unique<Fp8Emulation<Spec>>(spec, node);
  return make_dequantized_kernel(spec, node, make_cpu_kernel);
}

template KernelPtr<LinearSpec> make_float_fallback(const LinearSpec&, const NodeInfo&);
template KernelPtr<ConvSpec> make_float_fallback(const ConvSpec&, const NodeInfo&);

}  // namespace onnxopt::cpu
