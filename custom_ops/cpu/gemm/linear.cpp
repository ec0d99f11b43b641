// Linear on the CPU: converts the weight, input and epilogue operands to the form that Gemm takes.
#include <algorithm>

#include "cpu/factories.h"
#include "cpu/gemm/affine_strips.h"
#include "cpu/gemm/affine_weight.h"
#include "cpu/gemm/block_gemm.h"
#include "cpu/gemm/input_norm.h"
#include "cpu/gemm/quantized_operands.h"
#include "cpu/operands.h"
#include "cpu/packed_rows.h"

namespace onnxopt::cpu {
namespace {

// Blocked, so that both layouts are accessed in whole cache lines.
template <class Element>
void pack_panels(const LinearSpec& spec, Element* packed) {
  constexpr int64_t kBlockK = 64;
  const auto* src = static_cast<const Element*>(spec.weight);
  const int64_t k_size = spec.in_features;
  const int64_t k_stride = spec.get_weight_index(1, 0), n_stride = spec.get_weight_index(0, 1);
  const int64_t block_k = k_stride == 1 ? k_size : kBlockK;
  for (int64_t first = 0; first < k_size; first += block_k) {
    for (int64_t n = 0; n < spec.out_features; n += kPanelWidth) {
      const int64_t width = std::min<int64_t>(kPanelWidth, spec.out_features - n);
      for (int64_t k = first; k < std::min(k_size, first + block_k); ++k) {
        const Element* src_row = src + k * k_stride + n * n_stride;
        Element* dst_row = packed + n * k_size + k * kPanelWidth;
        for (int i = 0; i < kPanelWidth; ++i) dst_row[i] = i < width ? src_row[i * n_stride] : 0;
      }
    }
  }
}

class CpuLinear : public Kernel<LinearCall> {
 public:
  CpuLinear(const LinearSpec& spec, const NodeInfo& node)
      : spec_(spec),
        kernels_(select_base_kernels()),
        arena_(node.get_arena()),
        weight_{spec.weight, spec.weight_type, spec.in_features, spec.out_features,
                spec.is_gated ? 2 : 1} {
    if (is_block_format(spec.format)) {
      weight_ = block_gemm_.emplace(spec, node, arena_).get_packed_weight();
      return;
    }
    if (spec.format == Format::kAffine8) {
      weight_ = affine_weight_.emplace(arena_, spec)
                    .get_packed_weight(weight_.columns, weight_.interleave_count);
    } else if (is_quantized(spec)) {
      weight_ = get_packed_weight(spec.quantized_weight, weight_.columns, weight_.interleave_count);
    }
    if (spec.weight_layout != WeightLayout::kPanels) pack_weight();
    paired_weight_ = PairedWeight::create(weight_, 0);
  }

  void run(const RunContext& context, const LinearCall& call) const override {
    const OutputView output{call.output, spec_.out_features, spec_.output_type};
    const BoundEpilogue epilogue(context, arena_, spec_.epilogue, call.operands, output, call.rows,
                                 call.strides.output);
    const int64_t input_rows = get_input_row(call, call.rows - 1) + 1;
    const UpcastBuffer float_input(context, arena_, kernels_, spec_.input_type, call.input.data,
                                   input_rows * spec_.in_features);
    const AffineInput affine_input =
        affine_weight_ ? affine_weight_->get_input_parameters(context, float_input.data(),
                                                              input_rows * spec_.in_features)
                       : AffineInput{};
    if (affine_weight_ && !call.input.broadcast &&
        try_run_in_strips(context, arena_, kernels_,
                          {call.rows, spec_.in_features, affine_input, {}, float_input.data()},
                          weight_, epilogue)) {
      return;
    }
    const QuantizedRows input(
        context, arena_, weight_.scales.kernels, float_input.data(), input_rows, spec_.in_features,
        affine_weight_ ? affine_input.values : spec_.quantized_weight.smoothing_scales);
    if (call.input.broadcast) {
      return run_gemm_then_broadcast(context, call, input.data(), input_rows, epilogue);
    }
    if (block_gemm_ && block_gemm_->try_run(context, arena_, input.data(), call.rows, epilogue))
      return;
    const PackedWeight weight = allow_pairs(context, weight_, paired_weight_.get());
    run_gemm(context, arena_,
             {kernels_, input.data(), call.rows, weight, epilogue, nullptr, call.strides.input});
  }

  std::optional<BandTraits> describe_bands(const LinearCall& call) const override {
    // A quantized GEMM's scales or its kernel may depend on the other rows.
    if (is_quantized(spec_) || call.input.broadcast || has_broadcast_operand(call.operands))
      return {};
    return BandTraits{BandTraits::kPerPixel, spec_.in_features * spec_.out_features,
                      spec_.out_features * get_element_size(spec_.output_type)};
  }

  void run_band(const RunContext& context, const LinearCall& call,
                const Band& band) const override {
    LinearCall part = move_call_to_band(spec_, call, spec_.out_features, band);
    const int64_t offset = band.first_pixel * resolve_stride(call.strides.input, spec_.in_features);
    part.input.data =
        band.input ? band.input : get_element_ptr(call.input.data, spec_.input_type, offset);
    part.rows = band.pixel_count;
    run(context, part);
  }

  StrideSupport get_stride_support() const override {
    const bool reads_input_in_place = spec_.input_type == ElementType::kF32 && !is_quantized(spec_);
    return {.input = reads_input_in_place, .operands = !block_gemm_, .output = !block_gemm_};
  }

  std::span<const std::byte> get_device_weights() const override {
    return {static_cast<const std::byte*>(weight_.data),
            size_t(weight_.panel_count() * weight_.panel_bytes())};
  }

 private:
  void pack_weight() {
    packed_ = arena_.allocate(weight_.panel_count() * weight_.panel_bytes());
    weight_.data = packed_.get();
    if (spec_.weight_type == ElementType::kF32) {
      pack_panels(spec_, static_cast<uint32_t*>(packed_.get()));
    } else {
      pack_panels(spec_, static_cast<uint16_t*>(packed_.get()));
    }
  }

  int64_t get_input_row(const LinearCall& call, int64_t row) const {
    return get_source_index(call.input.broadcast, row * spec_.in_features) / spec_.in_features;
  }

  // An epilogue operand broadcasts the input to more rows. The GEMM runs once per distinct row.
  void run_gemm_then_broadcast(const RunContext& context, const LinearCall& call,
                               const float* input, int64_t input_rows,
                               const Epilogue& epilogue) const {
    const int64_t width = spec_.out_features;
    const FloatWorkspace first_result(context, arena_, input_rows * width);
    const Epilogue store_only{nullptr, 0, {}, {first_result.data(), width, ElementType::kF32}};
    run_gemm(context, arena_, {kernels_, input, input_rows, weight_, store_only});
    const FloatWorkspace second_result(context, arena_, spec_.is_gated ? input_rows * width : 0);
    if (spec_.is_gated) {
      const Epilogue add_bias =
          make_gate_epilogue(epilogue, {second_result.data(), width, ElementType::kF32});
      run_gemm(context, arena_,
               {kernels_, input, input_rows, weight_.get_second_matrix(), add_bias});
    }

    parallel_for_ranges(
        context, call.rows, ceil_div(kElementsPerTask, width), [&](int64_t row, int64_t end) {
          for (Epilogue row_epilogue = epilogue; row < end; ++row) {
            const int64_t offset = get_input_row(call, row) * width;
            if (spec_.is_gated) {
              row_epilogue.operands[find_gate_op(row_epilogue)] = {
                  second_result.data() + offset, ElementType::kF32, 0, nullptr, false};
            }
            compute_row_with_epilogue(
                kernels_, row_epilogue, row, 0, width, [&](float* acc, int64_t column, int count) {
                  std::copy_n(first_result.data() + offset + column, count, acc);
                });
          }
        });
  }

  LinearSpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
  Buffer packed_;  // only for a weight that is not stored in panels
  std::optional<BlockGemm> block_gemm_;
  std::optional<AffineWeight> affine_weight_;
  std::unique_ptr<PairedWeight> paired_weight_;
  PackedWeight weight_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::LinearSpec> onnxopt::make_cpu_kernel(const LinearSpec& spec,
                                                                 const NodeInfo& node) {
  if (spec.input_norm != InputNorm::kNone) return cpu::make_normalized_linear(spec, node);
  const bool needs_fallback = is_quantized(spec) && !is_block_format(spec.format) &&
                              spec.format != Format::kAffine8 &&
                              !cpu::has_integer_gemm(spec.format);
  return cpu::limit_to_packed_rows<&LinearCall::rows, LinearCall>(
      needs_fallback ? cpu::make_float_fallback(spec, node)
                     : std::make_unique<cpu::CpuLinear>(spec, node));
}
