// Conv on the CPU: selects the depthwise, Winograd or direct algorithm, and repacks the weight for
// it.
#include <bit>

#include "cpu/conv/depthwise.h"
#include "cpu/conv/indirect_im2col.h"
#include "cpu/conv/winograd.h"
#include "cpu/factories.h"
#include "cpu/gemm/affine_strips.h"
#include "cpu/gemm/affine_weight.h"
#include "cpu/gemm/quantized_operands.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

// With fewer channels, one tap is too short a GEMM segment. A padded copy of the input then makes
// each window row one segment.
constexpr int64_t kMinChannelsPerSegment = 24;
// The limits on a group's output channels, and on its input times output channels, up to which
// replicating the input channels for the depthwise microkernel is faster than a GEMM.
constexpr int64_t kMaxDepthwiseGroupOutputs = 8, kMaxDepthwiseGroupWeights = 36;

class CpuConv : public Kernel<ConvCall> {
 public:
  CpuConv(const ConvSpec& spec, const NodeInfo& node)
      : spec_(spec),
        resources_(node),
        group_in_channels_(spec.in_channels / spec.groups),
        group_out_channels_(spec.out_channels / spec.groups),
        weight_{spec.weight, spec.weight_type, spec.gemm_k(), spec.out_channels} {
    if (spec.format == Format::kAffine8) {
      weight_ = affine_weight_.emplace(resources_.arena, spec).get_packed_weight(spec.out_channels);
      zeros_.resize(spec.in_channels);
      if (Winograd::is_applicable(spec)) winograd_.emplace(resources_, weight_, spec_);
      return;
    }
    if (is_quantized(spec)) weight_ = get_packed_weight(spec.quantized_weight, spec.out_channels);
    if (should_use_depthwise()) {
      repack_for_depthwise();
      zeros_.resize(round_up_to_panel(spec.out_channels));
      return;
    }
    if (Winograd::is_applicable(spec)) winograd_.emplace(resources_, weight_, spec_);
    zeros_.resize(spec.window.axes[1].size * spec.in_channels);
    if (spec.groups > 1 && group_out_channels_ % kPanelWidth) pad_groups_to_panels();
    if (spec.groups == 1) paired_weight_ = PairedWeight::create(weight_, spec.window.taps());
  }

  void run(const RunContext& context, const ConvCall& call) const override {
    const OutputView output{call.output, spec_.out_channels, spec_.output_type};
    const BoundEpilogue epilogue(context, resources_.arena, spec_.epilogue, call.operands, output,
                                 call.sizes.out_pixels(), call.strides.output);
    const std::vector<float> zero_input(
        call.input ? 0
                   : count_elements({call.sizes.batch, call.sizes.height, call.sizes.width,
                                     spec_.in_channels}));
    const InputTensorView input{call.input ? call.input : zero_input.data(), spec_.input_type,
                                spec_.input_layout, spec_.in_channels,
                                call.input ? call.strides.input : 0};
    const bool should_materialize_padding = spec_.groups == 1 &&
                                            group_in_channels_ < kMinChannelsPerSegment &&
                                            spec_.window.axes[1].dilation == 1;
    const NhwcTensor nhwc_input(context, resources_, input, call.sizes, should_materialize_padding);
    if (should_use_depthwise()) {
      const DepthwiseParams params{spec_.window,
                                   Reduction::kWeightedSum,
                                   spec_.out_channels,
                                   static_cast<const float*>(weight_.data),
                                   int(group_in_channels_),
                                   zeros_.data()};
      if (can_rotate_lanes()) {
        return run_depthwise(context, resources_, params, nhwc_input, epilogue);
      }
      return run_depthwise(context, resources_, params,
                           {context, resources_, nhwc_input, channel_indices_}, epilogue);
    }
    if (affine_weight_) return run_affine(context, nhwc_input, epilogue);
    if (winograd_ && winograd_->run(context, nhwc_input, epilogue)) return;
    if (!is_quantized(spec_)) return run_indirect_gemm(context, nhwc_input, epilogue, zeros_);
    const NhwcTensor quantized_input(context, resources_, nhwc_input, spec_.window,
                                     *weight_.scales.kernels,
                                     spec_.quantized_weight.smoothing_scales);
    run_indirect_gemm(context, quantized_input, epilogue, zeros_);
  }

  std::optional<BandTraits> describe_bands(const ConvCall& call) const override {
    const WindowAxis& axis = spec_.window.axes[0];
    const int max_pad = std::max(call.sizes.pad_top, call.sizes.pad_bottom);
    if (winograd_ || is_quantized(spec_) || !call.input || max_pad >= axis.dilated_size() ||
        has_broadcast_operand(call.operands))
      return {};
    // An earlier node's band is not one of a channels-first image.
    const bool is_depthwise =
        should_use_depthwise() && spec_.input_layout == ImageLayout::kChannelsLast;
    return BandTraits{is_depthwise ? BandTraits::kDepthwise : BandTraits::kDense,
                      spec_.gemm_k() * spec_.out_channels,
                      spec_.out_channels * get_element_size(spec_.output_type), call.sizes, axis};
  }

  void run_band(const RunContext& context, const ConvCall& call, const Band& band) const override {
    const BandTraits traits = *describe_bands(call);
    ConvCall part = move_call_to_band(spec_, call, spec_.out_channels, band);
    NhwcSizes& sizes = part.sizes;
    const int64_t row = band.first_pixel / sizes.out_width, image = row / sizes.out_height;
    const int64_t y = row % sizes.out_height, plane_size = sizes.height * sizes.width;
    sizes.batch = 1;
    sizes.out_height = band.pixel_count / sizes.out_width;
    const RowRange input_rows = traits.get_input_rows({y, y + sizes.out_height});
    sizes.height = input_rows.size();
    sizes.pad_top = input_rows.begin - traits.get_top(y);

    const int64_t pixel = input_rows.begin * sizes.width;
    int64_t offset =
        (image * plane_size + pixel) * resolve_stride(call.strides.input, spec_.in_channels);
    if (spec_.input_layout == ImageLayout::kChannelsFirst && spec_.in_channels > 1) {
      offset = image * plane_size * spec_.in_channels + pixel;
      part.strides.input = plane_size;
    }
    part.input = band.input ? band.input : get_element_ptr(call.input, spec_.input_type, offset);
    run(context, part);
  }

  StrideSupport get_stride_support() const override {
    return {.input = spec_.input_layout == ImageLayout::kChannelsLast && !is_quantized(spec_),
            .operands = true,
            .output = true};
  }

 private:
  // Small groups would leave GEMM tiles mostly empty. In the depthwise microkernel, accumulators
  // visit a group's input channels by rotating within a vector; failing that, a copy of the input
  // replicates each channel for each of its outputs.
  bool should_use_depthwise() const {
    return spec_.groups > 1 &&
           (can_rotate_lanes() ||
            (group_out_channels_ <= kMaxDepthwiseGroupOutputs &&
             group_in_channels_ * group_out_channels_ <= kMaxDepthwiseGroupWeights));
  }
  bool can_rotate_lanes() const {
    return group_in_channels_ == group_out_channels_ &&
           group_in_channels_ <= resources_.kernels.lanes && group_in_channels_ < kPanelWidth &&
           std::has_single_bit(uint64_t(group_in_channels_));
  }

  // Replaces the weight by float32 panels of `k_size` rows, with element (k, n) given by
  // get_element(get_stored, k, n).
  template <class GetElement>
  void repack_weight(int64_t k_size, int64_t panel_count, GetElement get_element) {
    std::vector<float> float_weight(weight_.panel_count() * weight_.k_size * kPanelWidth);
    resources_.kernels.upcast(weight_.type, weight_.data, float_weight.size(), float_weight.data());
    const auto get_stored = [&](int64_t k, int64_t n) {
      return float_weight[(n / kPanelWidth * weight_.k_size + k) * kPanelWidth + n % kPanelWidth];
    };
    repacked_ = resources_.arena.allocate(panel_count * k_size * kPanelWidth * sizeof(float));
    float* dst = static_cast<float*>(repacked_.get());
    for (int64_t first = 0; first < panel_count * kPanelWidth; first += kPanelWidth) {
      for (int64_t k = 0; k < k_size; ++k) {
        for (int i = 0; i < kPanelWidth; ++i) *dst++ = get_element(get_stored, k, first + i);
      }
    }
    weight_ = {repacked_.get(), ElementType::kF32, k_size, panel_count * kPanelWidth};
  }

  // See DepthwiseArgs::weights for the layout.
  void repack_for_depthwise() {
    const int64_t taps = spec_.window.taps(), channels = spec_.out_channels;
    const int64_t last_panel = std::max<int64_t>(0, channels - kPanelWidth);
    repack_weight(
        weight_.k_size, weight_.panel_count(), [&](auto get_stored, int64_t k, int64_t n) {
          const int64_t channel = std::min(n - n % kPanelWidth, last_panel) + n % kPanelWidth;
          if (channel >= channels) return 0.f;
          const int64_t group_channel = channel % group_in_channels_, pass = k / taps;
          if (!can_rotate_lanes()) return get_stored(k % taps * group_in_channels_ + pass, channel);
          // The accumulator in this lane has group_in_channels_ - 1 - pass rotations left.
          return get_stored(
              k % taps * group_in_channels_ + group_channel,
              channel - group_channel + (group_channel + pass + 1) % group_in_channels_);
        });
    for (int64_t i = 0; !can_rotate_lanes() && i < group_in_channels_ * channels; ++i) {
      channel_indices_.push_back(i % channels / group_out_channels_ * group_in_channels_ +
                                 i / channels);
    }
  }

  void pad_groups_to_panels() {
    const int64_t width = round_up_to_panel(group_out_channels_);
    repack_weight(weight_.k_size, spec_.groups * width / kPanelWidth,
                  [&](auto get_stored, int64_t k, int64_t n) {
                    return n % width < group_out_channels_
                               ? get_stored(k, n / width * group_out_channels_ + n % width)
                               : 0.f;
                  });
  }

  void run_affine(const RunContext& context, const NhwcTensor& input,
                  const Epilogue& epilogue) const {
    const QuantizedKernels& kernels = *weight_.scales.kernels;
    const AffineInput parameters = affine_weight_->get_input_parameters(
        context, input.get_row(0, 0), input.sizes.batch * input.sizes.height * input.row_length());
    if (winograd_ && winograd_->run_affine(context, input, parameters, epilogue)) return;
    if (try_run_pixels_in_strips(context, input, parameters, epilogue)) return;
    const NhwcTensor quantized_input(context, resources_, input, spec_.window, kernels,
                                     parameters.values);
    std::vector<float> padding(quantized_input.channels);
    kernels.quantize_rows(
        {zeros_.data(), 0, 1, spec_.in_channels, parameters.values, padding.data(), 0});
    run_indirect_gemm(context, quantized_input, epilogue, padding);
  }

  // A 1x1 window without padding reads one pixel, as a Linear reads a row.
  bool try_run_pixels_in_strips(const RunContext& context, const NhwcTensor& input,
                                const AffineInput& parameters, const Epilogue& epilogue) const {
    const NhwcSizes& sizes = input.sizes;
    if (spec_.window.taps() > 1 || sizes.pad_top || sizes.pad_bottom || sizes.pad_left ||
        sizes.pad_right)
      return false;
    const auto get_pixel = [&](int64_t index) {
      const int64_t row = index / sizes.out_width, x = index % sizes.out_width;
      return input.get_row(row / sizes.out_height,
                           row % sizes.out_height * spec_.window.axes[0].stride) +
             x * spec_.window.axes[1].stride * input.pixel_stride;
    };
    return try_run_in_strips(context, resources_.arena, resources_.kernels,
                             {sizes.out_pixels(), spec_.in_channels, parameters, get_pixel},
                             weight_, epilogue);
  }

  void run_indirect_gemm(const RunContext& context, const NhwcTensor& nhwc_input,
                         const Epilogue& epilogue, const std::vector<float>& padding) const {
    const IndirectIm2col im2col(nhwc_input, spec_.window, spec_.groups, is_quantized(spec_),
                                padding.data());
    const PackedWeight weight =
        allow_pairs(context, weight_.slice_panels(0, group_out_channels_), paired_weight_.get());
    run_gemm(
        context, resources_.arena,
        {resources_.kernels, nullptr, nhwc_input.sizes.out_pixels(), weight, epilogue, &im2col});
  }

  ConvSpec spec_;
  ConvResources resources_;
  int64_t group_in_channels_, group_out_channels_;
  Buffer repacked_;
  PackedWeight weight_;
  std::vector<float> zeros_;
  std::vector<int> channel_indices_;
  std::optional<Winograd> winograd_;
  std::unique_ptr<PairedWeight> paired_weight_;
  std::optional<AffineWeight> affine_weight_;
};

}  // namespace
}  // namespace onnxopt::cpu

// Each tap has its own scales, whose overhead is too high with few channels.
onnxopt::KernelPtr<onnxopt::ConvSpec> onnxopt::make_cpu_kernel(const ConvSpec& spec,
                                                               const NodeInfo& node) {
  const bool can_use_integer_gemm = cpu::has_integer_gemm(spec.format) && spec.groups == 1 &&
                                    spec.in_channels >= cpu::kMinChannelsPerSegment;
  if (is_quantized(spec) && spec.format != Format::kAffine8 && !can_use_integer_gemm)
    return cpu::make_float_fallback(spec, node);
  return std::make_unique<cpu::CpuConv>(spec, node);
}
