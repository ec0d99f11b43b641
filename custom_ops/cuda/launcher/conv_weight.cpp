#include "cuda/launcher/conv_weight.h"

#include <functional>
#include <limits>

#include "cuda/kernels/common/nhwc_arguments.h"
#include "cuda/launcher/gemm.h"
#include "cuda/launcher/quantized_weight.h"

namespace onnxopt::cuda {
namespace {

int64_t get_panel_index(const ConvSpec& spec, int64_t row, int64_t column) {
  return (column / kPanelWidth * spec.gemm_k() + row) * kPanelWidth + column % kPanelWidth;
}

// The tap and channel at one index of K. Channels count from the first of the column's band.
struct KCoord {
  int64_t tap, channel;
};
constexpr KCoord kPadding{0, std::numeric_limits<int32_t>::max()};

// The K order of kernels/conv/im2col_loader.cuh.
std::vector<KCoord> make_tap_major_order(const ConvSpec& spec, int64_t tap_k) {
  std::vector<KCoord> k_coords;
  for (int64_t tap = 0; tap < spec.window.taps(); ++tap) {
    for (int64_t channel = 0; channel < tap_k; ++channel) k_coords.push_back({tap, channel});
  }
  return k_coords;
}

// The K order of kernels/conv/patch_loader.cuh.
std::vector<KCoord> make_channel_major_order(const ConvSpec& spec, int chunk_elements) {
  const int64_t height = spec.window.axes[0].size, width = spec.window.axes[1].size;
  std::vector<KCoord> k_coords;
  for (int64_t channel = 0; channel < spec.in_channels; ++channel) {
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width || x % chunk_elements; ++x) {
        k_coords.push_back(x < width ? KCoord{y * width + x, channel} : kPadding);
      }
    }
  }
  return k_coords;
}

ConvWeight pack_depthwise_weight(const ConvSpec& spec) {
  const int element_bytes = get_element_size(spec.weight_type);
  ConvWeight weight{{spec.gemm_k(), spec.out_channels, element_bytes}, {}};
  for (int64_t tap = 0; tap < spec.gemm_k(); ++tap) {
    for (int64_t channel = 0; channel < spec.out_channels; ++channel) {
      auto* source = static_cast<const std::byte*>(spec.weight) +
                     get_panel_index(spec, tap, channel) * element_bytes;
      weight.bytes.insert(weight.bytes.end(), source, source + element_bytes);
    }
  }
  return weight;
}

}  // namespace

ConvAlgorithm get_conv_algorithm(const Plan& plan) {
  return ConvAlgorithm(plan.settings.get("method", 0, int(ConvAlgorithm::kDepthwise)));
}

ConvWeight pack_conv_weight(const ConvSpec& spec, const Plan& plan) {
  if (get_conv_algorithm(plan) == ConvAlgorithm::kDepthwise) return pack_depthwise_weight(spec);
  const bool is_tap_major = get_conv_algorithm(plan) == ConvAlgorithm::kImplicitGemm;
  const int element_bytes = get_operand_bytes(spec), chunk_elements = kVectorBytes / element_bytes;
  const int group_inputs = spec.in_channels / spec.groups;
  const int group_outputs = spec.out_channels / spec.groups;
  const int band_n = is_tap_major ? plan.settings.get("band", 1, kMaxFeatures) : spec.out_channels;
  const std::vector<KCoord> k_coords =
      is_tap_major
          ? make_tap_major_order(
                spec, plan.settings.get("tap_features", 1, kMaxFeatures / spec.window.taps()))
          : make_channel_major_order(spec, chunk_elements);

  const WeightShape shape{std::ssize(k_coords), spec.out_channels, element_bytes};
  const auto get_indexer = [&](int column) {
    const int64_t channel_offset =
        get_first_input_channel(column, band_n, group_outputs, group_inputs, chunk_elements) -
        column / group_outputs * group_inputs;
    return [&, channel_offset, column](int64_t k) {
      const int64_t channel = k_coords[k].channel + channel_offset;  // within the column's group
      if (channel < 0 || channel >= group_inputs) return kZeroWeight;
      if (is_quantized(spec)) {
        return get_byte_index(spec.quantized_weight.layout, k_coords[k].tap, channel, column);
      }
      return get_panel_index(spec, k_coords[k].tap * group_inputs + channel, column);
    };
  };
  const int vector_size = get_vector_size(plan);
  return {shape, is_quantized(spec) ? pack_byte_weight(shape, vector_size, spec.quantized_weight,
                                                       get_indexer, std::identity())
                                    : pack_weight(shape, vector_size, spec.weight, get_indexer)};
}

}  // namespace onnxopt::cuda
