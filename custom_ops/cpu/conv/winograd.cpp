#include "cpu/conv/winograd.h"

#include <numeric>
#include <utility>

#include "cpu/factories.h"

namespace onnxopt::cpu {
namespace {

constexpr int kTapCount = 9;

// A GEMM's cost per weight element, in units of float32 MACs.
struct GemmCost {
  double per_row;
  double min_cost;      // the time to load the weight from memory
  double quantization;  // per input element, shared by all output channels
};

GemmCost get_gemm_cost(Format format) {
  if (format == Format::kInt16) return {0.7, 10, 8};
  if (format == Format::kAffine8) return {0.42, 2.5, 10};
  if (format == Format::kInt8) return {0.45, 5, 10};
  return {1, 20, 0};
}

using FilterTransform = std::vector<std::array<float, 3>>;

// Returns the matrix G, times `multiplier`. Row i evaluates a filter at point i, divided by that
// point's distances to the other points.
FilterTransform make_filter_transform(int variant, const auto& positive_points,
                                      double multiplier = 1) {
  std::vector<double> points{0};
  for (int i = 0; i < kWinogradTileSizes[variant] / 2; ++i) {
    for (int sign : {1, -1}) points.push_back(sign * positive_points[i]);
  }
  FilterTransform rows;
  for (double point : points) {
    double scale = multiplier;
    for (double other : points) scale /= other == point ? 1 : point - other;
    rows.push_back({float(scale), float(scale * point), float(scale * point * point)});
  }
  rows.push_back({0, 0, float(multiplier)});
  return rows;
}

// Returns a bound on the magnitude of every sum. An input minus its zero point has a range of 255
// that includes 0, so the bound is 255 times a column's positive or negative weights.
int64_t compute_max_affine_sum(const QuantizedWeight& weight) {
  constexpr int kStride = kPanelWidth * kWordBytes;
  const int8_t* values = static_cast<const int8_t*>(weight.values);
  int64_t max_sum = 0;
  for (int64_t panel = 0; panel < weight.layout.panel_count(); ++panel) {
    int32_t sums[2][kStride] = {};
    for (int64_t word = 0; word < weight.layout.words_per_column(); ++word, values += kStride) {
      for (int i = 0; i < kStride; ++i) {
        sums[0][i] += std::max<int8_t>(values[i], 0);
        sums[1][i] -= std::min<int8_t>(values[i], 0);
      }
    }
    for (const int32_t* by_byte : sums) {
      for (const int32_t* x = by_byte; x < by_byte + kStride; x += kWordBytes) {
        max_sum = std::max(max_sum, std::accumulate(x, x + kWordBytes, int64_t{0}));
      }
    }
  }
  return kUint8Max * max_sum;
}

// Transforms one panel, from 9 taps of `count` elements each to `count` elements per point.
void transform_filters(const FilterTransform& rows, const float* taps, int64_t count, float* dst) {
  const auto combine_rows = [](const std::array<float, 3>& row, const float* src, int64_t n,
                               float* combined) {
    for (int64_t i = 0; i < n; ++i) {
      combined[i] = row[0] * src[i] + row[1] * src[n + i] + row[2] * src[2 * n + i];
    }
  };
  std::vector<float> intermediate(3 * count);
  for (const auto& g_row_y : rows) {
    combine_rows(g_row_y, taps, 3 * count, intermediate.data());
    for (const auto& g_row_x : rows) {
      combine_rows(g_row_x, intermediate.data(), count, std::exchange(dst, dst + count));
    }
  }
}

}  // namespace

bool Winograd::is_applicable(const ConvSpec& spec) {
  const auto is_supported = [](const WindowAxis& axis) {
    return axis.size == 3 && axis.stride == 1;
  };
  // A word holds two channels, and weights with a zero point could overflow int16.
  if (spec.format == Format::kAffine8 &&
      (spec.in_channels < 2 * kPanelWidth || spec.zero_point_type != ZeroPointType::kNone ||
       !select_affine_winograd_kernels())) {
    return false;
  }
  return is_supported(spec.window.axes[0]) && is_supported(spec.window.axes[1]) &&
         spec.in_channels / spec.groups >= kPanelWidth &&
         (spec.groups == 1 || spec.out_channels / spec.groups % kPanelWidth == 0);
}

Winograd::Winograd(const ConvResources& resources, const PackedWeight& weight, const ConvSpec& spec)
    : resources_(resources),
      weight_(weight),
      spec_(spec),
      zeros_(spec.in_channels),
      max_affine_sum_(
          spec.format == Format::kAffine8 ? compute_max_affine_sum(spec.quantized_weight) : 0) {}

bool Winograd::run(const RunContext& context, const NhwcTensor& input,
                   const Epilogue& epilogue) const {
  const std::optional<Config> config = select_config(input.sizes);
  return config && run_winograd_tiles(context, resources_, spec_.window,
                                      get_weight(context, *config), input, zeros_.data(), epilogue);
}

bool Winograd::run_affine(const RunContext& context, const NhwcTensor& input,
                          const AffineInput& parameters, const Epilogue& epilogue) const {
  const std::optional<Config> config = select_config(input.sizes);
  if (!config) return false;
  const float* const weight_scales = spec_.quantized_weight.scales;
  std::vector scales(weight_scales, weight_scales + round_up_to_panel(spec_.out_channels));
  for (float& scale : scales) scale *= parameters.values[AffineInput::kScale];
  WinogradWeight weight = get_weight(context, *config);
  weight.output_scales = scales.data();
  const NhwcTensor steps(context, resources_, input, spec_.window, *affine_kernels_,
                         parameters.values);
  return run_winograd_tiles(context, resources_, spec_.window, weight, steps, zeros_.data(),
                            epilogue);
}

const WinogradWeight& Winograd::get_weight(const RunContext& context, Config config) const {
  CachedWeight& cached = cached_weights_[config.variant][config.format != Format::kFloat];
  std::call_once(cached.once, [&] {
    if (spec_.format == Format::kAffine8)
      return transform_affine_weight(context, config.variant, cached);
    transform_weight(context, config, cached);
  });
  return cached.weight;
}

std::optional<Winograd::Config> Winograd::select_config(const NhwcSizes& sizes) const {
  constexpr double kTransformCost = 14;  // per point and channel
  constexpr double kTileStoreCost = 10;  // per accumulator, beyond its MACs
  const double group_in_channels = spec_.in_channels / spec_.groups,
               group_out_channels = round_up_to_panel(spec_.out_channels / spec_.groups);
  const auto estimate_cost = [=](Format format, int gemm_count, int64_t rows,
                                 double extra_per_row) {
    const GemmCost gemm_cost = get_gemm_cost(format);
    return gemm_count * std::max(rows * (gemm_cost.per_row + extra_per_row), gemm_cost.min_cost);
  };
  const Format node_format = spec_.format;
  const bool is_affine = node_format == Format::kAffine8;
  double min_cost =
      estimate_cost(node_format, kTapCount, sizes.out_pixels(),
                    get_gemm_cost(node_format).quantization / kTapCount / group_out_channels);
  std::optional<Config> best;
  for (int variant = 0; variant < kWinogradVariantCount; ++variant) {
    // The transforms amplify rounding errors 1.7 times with 2x2 tiles and 4.8 times with 4x4 tiles.
    const bool can_quantize =
        has_integer_gemm(Format::kInt16) &&
        (node_format == Format::kInt8 || (node_format == Format::kInt16 && variant == 0));
    const bool is_exact = max_affine_sum_ <= INT32_MAX >> kIntegerWinogradScalings[variant].shift;
    for (Format format : {Format::kFloat, Format::kInt16}) {
      const bool is_int16 = format == Format::kInt16;
      if (is_affine ? !is_int16 || !is_exact : is_int16 && !can_quantize) continue;
      const double transform_cost =
          (kTransformCost + kTileStoreCost) / group_in_channels +
          (is_affine ? kTransformCost / 2 : kTransformCost + get_gemm_cost(format).quantization) /
              group_out_channels;
      const double total_cost =
          estimate_cost(format, get_point_count(variant),
                        WinogradTiling(spec_.window, sizes, variant).count, transform_cost);
      if (total_cost < min_cost) min_cost = total_cost, best = {variant, format};
    }
  }
  return best;
}

// Returns one panel as float32. A quantized GEMM keeps the smoothing, and applies it to its input.
// In Format::kAffine8, the values are the integers.
std::vector<float> Winograd::load_filter_panel(int64_t panel, bool should_undo_smoothing) const {
  std::vector<float> taps(spec_.gemm_k() * kPanelWidth);
  const PackedWeight stored = weight_.slice_panels(panel, kPanelWidth);
  if (!is_quantized(spec_)) {
    resources_.kernels.upcast(stored.type, stored.data, taps.size(), taps.data());
    return taps;
  }
  const std::vector<float> ones(spec_.in_channels, 1.f);
  QuantizedWeight panel_weight = spec_.quantized_weight;
  panel_weight.layout.columns = kPanelWidth;
  panel_weight.values = stored.data;
  panel_weight.scales = stored.scales.data;
  if (spec_.format == Format::kAffine8) {
    panel_weight.scales = ones.data();
  } else if (!should_undo_smoothing) {
    panel_weight.smoothing_scales = ones.data();
  }
  resources_.kernels.upcast(ElementType::kF32,
                            dequantize_weight(panel_weight, ElementType::kF32).data(), taps.size(),
                            taps.data());
  return taps;
}

void Winograd::transform_affine_weight(const RunContext& context, int variant,
                                       CachedWeight& result) const {
  const IntegerWinogradScaling& scaling = kIntegerWinogradScalings[variant];
  auto transform =
      make_filter_transform(variant, kIntegerWinogradPoints[variant], scaling.multiplier);
  transform.back()[2] /= scaling.infinity_factor;
  const int64_t channels = spec_.in_channels, point_count = get_point_count(variant),
                k_size = point_count * affine_kernels_->count_words(channels);
  result.values =
      resources_.arena.allocate(weight_.panel_count() * k_size * kPanelWidth * kWordBytes);
  parallel_for(context, weight_.panel_count(), [&](int64_t panel) {
    std::vector<float> filters(point_count * channels * kPanelWidth);  // exact integers
    transform_filters(transform, load_filter_panel(panel, false).data(), channels * kPanelWidth,
                      filters.data());
    int16_t* dst = static_cast<int16_t*>(result.values.get()) + panel * k_size * 2 * kPanelWidth;
    for (int64_t point = 0; point < point_count; ++point) {
      for (int64_t channel = 0; channel < channels; channel += 2) {
        const float* src = filters.data() + (point * channels + channel) * kPanelWidth;
        for (int i = 0; i < kPanelWidth; ++i) {
          *dst++ = src[i];
          *dst++ = channel + 1 < channels ? src[kPanelWidth + i] : 0;
        }
      }
    }
  });
  const PackedWeight panels{result.values.get(), ElementType::kF32, k_size, weight_.columns};
  result.weight = {variant, panels, 1, nullptr, affine_kernels_};
}

void Winograd::transform_weight(const RunContext& context, Config config,
                                CachedWeight& result) const {
  const int64_t group_in_channels = spec_.in_channels / spec_.groups,
                point_count = get_point_count(config.variant);
  const QuantizedKernels* quantized_kernels =
      config.format == Format::kFloat ? nullptr : &select_quantized_kernels(config.format);
  const int64_t word_count =
      quantized_kernels ? quantized_kernels->count_words(group_in_channels) : group_in_channels;
  const int64_t k_size = point_count * word_count,
                block_count = quantized_kernels
                                  ? point_count * quantized_kernels->count_blocks(word_count)
                                  : 0;
  result.values = resources_.arena.allocate(weight_.panel_count() * (k_size + block_count) *
                                            kPanelWidth * sizeof(float));
  float* const values = static_cast<float*>(result.values.get());
  float* const scales = values + weight_.panel_count() * k_size * kPanelWidth;
  const auto transform = make_filter_transform(config.variant, kWinogradPoints[config.variant]);
  parallel_for(context, weight_.panel_count(), [&](int64_t panel) {
    float* const dst = values + panel * k_size * kPanelWidth;
    std::vector<float> float_filters(
        quantized_kernels ? point_count * group_in_channels * kPanelWidth : 0);
    transform_filters(transform, load_filter_panel(panel, !quantized_kernels).data(),
                      group_in_channels * kPanelWidth,
                      quantized_kernels ? float_filters.data() : dst);
    if (quantized_kernels) {
      quantized_kernels->quantize_panels(float_filters.data(), point_count, group_in_channels, dst,
                                         scales + panel * block_count * kPanelWidth);
    }
  });
  const PackedWeight panels{values, ElementType::kF32,
                            k_size, weight_.columns,
                            1,      {quantized_kernels, scales, block_count}};
  result.weight = {config.variant, panels, spec_.groups, spec_.quantized_weight.smoothing_scales};
}

}  // namespace onnxopt::cpu
