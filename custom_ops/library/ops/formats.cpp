#include "library/ops/formats.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "schema_attributes.h"

namespace onnxopt {
namespace {

float decode_fp8(uint8_t bits) {
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  const float magnitude = (bits & 0x7f) == 0x7f ? NAN
                          : exponent            ? (8 + mantissa) * 0x1p-10f * (1 << exponent)
                                                : mantissa * 0x1p-9f;
  return bits & 0x80 ? -magnitude : magnitude;
}

// Rounds to nearest, ties to even.
uint32_t shift_right_rounded(uint32_t bits, int count) {
  return (bits + ((1u << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

// One feature of one panel, without its scales and smoothing scales.
void decode_panel_row(const QuantizedWeight& weight, int64_t word, int index_in_word,
                      float* values) {
  const auto* int16_values = static_cast<const int16_t*>(weight.values);
  const auto* bytes = static_cast<const uint8_t*>(weight.values);
  const int64_t first = word * kPanelWidth;
  for (int i = 0; i < kPanelWidth; ++i) {
    switch (weight.layout.format) {
      case Format::kInt16:
        values[i] = int16_values[(first + i) * 2 + index_in_word];
        break;
      case Format::kInt8:
        values[i] = bytes[(first + i) * 4 + index_in_word] - kInt8Offset;
        break;
      case Format::kAffine8:
        values[i] = int8_t(bytes[(first + i) * 4 + index_in_word]);
        if (weight.zero_points) {
          const int64_t panel = word / weight.layout.words_per_column();
          values[i] += kInt8Offset - weight.zero_points[panel * kPanelWidth + i];
        }
        break;
      default:
        values[i] = decode_fp8(bytes[(first + i) * 4 + index_in_word]);
    }
  }
}

// Whether, over each block, the L2 norm of each pair of adjacent values in a word is within
// `max_norm`.
template <class Stored, int kOffset>
bool has_bounded_norms(const QuantizedWeight& weight, int64_t max_norm) {
  constexpr int kElementsPerWord = kWordBytes / sizeof(Stored),
                kElementsPerRow = kPanelWidth * kElementsPerWord;
  const QuantizedLayout& layout = weight.layout;
  const auto* row = static_cast<const Stored*>(weight.values);
  for (int64_t tap = 0; tap < layout.panel_count() * layout.taps; ++tap) {
    for (int64_t remaining_words = layout.words_per_tap(); remaining_words > 0;
         remaining_words -= layout.block_size() / kElementsPerWord) {
      std::conditional_t<kElementsPerWord == 2, uint64_t, uint32_t> squares[kElementsPerRow] = {};
      for (int count = std::min<int64_t>(remaining_words, layout.block_size() / kElementsPerWord);
           count > 0; --count) {
        for (int i = 0; i < kElementsPerRow; ++i) {
          const int16_t value = row[i] - kOffset;
          squares[i] += uint32_t(value * value);
        }
        row += kElementsPerRow;
      }
      for (int i = 0; i < kElementsPerRow; i += 2) {
        if (int64_t(squares[i] + squares[i + 1]) > max_norm * max_norm) return false;
      }
    }
  }
  return true;
}

}  // namespace

uint16_t encode_half(float value, ElementType type) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return 0x7fff;
  if (type == ElementType::kBf16) return shift_right_rounded(bits, 16);
  const float magnitude = std::min(std::abs(value), 0x1p16f);  // 2^16 becomes infinity
  const uint32_t encoded =
      magnitude < 0x1p-14f
          ? std::bit_cast<uint32_t>(magnitude + 0.5f) & 0x7ff
          : shift_right_rounded(std::bit_cast<uint32_t>(magnitude) - (112 << 23), 13);
  return encoded | (bits >> 16 & 0x8000);
}

float decode_half(uint16_t bits, ElementType type) {
  if (type == ElementType::kBf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float magnitude = exponent == 31 ? (mantissa ? NAN : INFINITY)
                          : exponent     ? (1024 + mantissa) * 0x1p-25f * (1 << exponent)
                                         : mantissa * 0x1p-24f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

QuantizedWeight read_quantized_tensors(const NodeInfo& node, const QuantizedLayout& layout,
                                       const ExpectedInput& values, const ExpectedInput& scales,
                                       const ExpectedInput& smoothing_scales) {
  const auto require_floats = [&](const ExpectedInput& input, const char* name) {
    return static_cast<const float*>(
        node.require_constant(input.index, ElementType::kF32, input.shape, name));
  };
  const QuantizedWeight weight{
      layout, node.require_constant(values.index, layout.format, values.shape, "the weight"),
      require_floats(scales, "the scale"), require_floats(smoothing_scales, "the smoothing scale"),
      nullptr};
  if (node.is_on_cpu()) return weight;
  const int64_t scale_count = count_elements(scales.shape), features = smoothing_scales.shape[0];
  const auto copy = std::make_shared<std::vector<float>>(scale_count + features);
  node.download(copy->data(), weight.scales, scale_count * sizeof(float));
  node.download(copy->data() + scale_count, weight.smoothing_scales, features * sizeof(float));
  return {layout, weight.values, copy->data(), copy->data() + scale_count, copy};
}

QuantizedWeight read_affine_weight(const NodeInfo& node, const QuantizedLayout& layout,
                                   ZeroPointType zero_point_type, float input_scale,
                                   int64_t input_zero_point) {
  require(0 <= input_scale && std::isfinite(input_scale), "input_scale=", input_scale,
          " is negative or not finite");
  require(input_zero_point <= kUint8Max, "input_zero_point=", input_zero_point, " is over ",
          kUint8Max);
  require(zero_point_type != ZeroPointType::kF32,
          "zero_point_type=f32 is not supported by format=affine8");
  require(layout.groups == 1, "groups=", layout.groups, " is not supported by format=affine8");
  require(layout.taps <= kMaxAffineTaps, layout.taps, " taps are over ", kMaxAffineTaps);
  require(layout.taps * layout.features <= kMaxAffineK, "K=", layout.taps * layout.features,
          " is over ", kMaxAffineK, ", and could overflow");

  constexpr size_t kScalesInput = LinearAttributes::kScalesInput;
  const int64_t panel_count = layout.panel_count(), count = panel_count * kPanelWidth;
  const Shape values_shape{panel_count, layout.words_per_column(), kPanelWidth, kWordBytes},
      scales_shape{panel_count, 1, kPanelWidth};
  QuantizedWeight weight;
  weight.layout = layout;
  weight.values = node.require_constant(LinearAttributes::kWeightInput, layout.format, values_shape,
                                        "the weight");
  weight.scales = static_cast<const float*>(
      node.require_constant(kScalesInput, ElementType::kF32, scales_shape, "the scale"));
  if (zero_point_type != ZeroPointType::kNone) {
    weight.zero_points = static_cast<const uint8_t*>(
        node.require_constant(kScalesInput + 1, zero_point_type, scales_shape, "the zero point"));
  }
  if (node.is_on_cpu()) return weight;
  const auto copy = std::make_shared<std::vector<float>>(count + count / sizeof(float));
  node.download(copy->data(), weight.scales, count * sizeof(float));
  weight.scales = copy->data();
  if (weight.zero_points) {
    node.download(copy->data() + count, weight.zero_points, count);
    weight.zero_points = reinterpret_cast<const uint8_t*>(copy->data() + count);
  }
  weight.host_scales = copy;
  return weight;
}

void require_overflow_bounds(const QuantizedWeight& weight) {
  constexpr char kHint[] = "; optimize the original model again";
  const QuantizedLayout& layout = weight.layout;
  for (int64_t i = 0; i < layout.groups * layout.features; ++i) {
    const float scale = weight.smoothing_scales[i];
    require(0 < scale && scale <= 1, "smoothing_scales[", i, "]=", scale, " is not in (0, 1]",
            kHint);
  }
  if (layout.format == Format::kFp8) return;
  const bool is_int16 = layout.format == Format::kInt16;
  const int max_norm = is_int16 ? kInt16Norm : kInt8Norm;
  require(is_int16 ? has_bounded_norms<int16_t, 0>(weight, max_norm)
                   : has_bounded_norms<uint8_t, kInt8Offset>(weight, max_norm),
          "a block of the ", layout.format, " weight has an L2 norm over ", max_norm,
          " and could overflow an accumulator", kHint);
}

std::vector<std::byte> dequantize_weight(const QuantizedWeight& weight, ElementType type) {
  const QuantizedLayout& layout = weight.layout;
  const int row_bytes = kPanelWidth * get_element_size(type);
  std::vector<std::byte> panels(layout.panel_count() * layout.taps * layout.features * row_bytes);
  std::byte* destination = panels.data();
  for (int64_t panel = 0; panel < layout.panel_count(); ++panel) {
    const float* smoothing_scales[kPanelWidth] = {};
    for (int i = 0; weight.smoothing_scales && i < kPanelWidth; ++i) {
      const int64_t column = std::min(panel * kPanelWidth + i, layout.columns - 1);
      smoothing_scales[i] =
          weight.smoothing_scales + column / (layout.columns / layout.groups) * layout.features;
    }
    for (int64_t tap = panel * layout.taps; tap < (panel + 1) * layout.taps; ++tap) {
      for (int k = 0; k < layout.features; ++k, destination += row_bytes) {
        const int64_t block = layout.has_one_block()
                                  ? panel
                                  : tap * layout.blocks_per_tap() + k / layout.block_size();
        float values[kPanelWidth];
        uint16_t half_values[kPanelWidth];
        decode_panel_row(weight, tap * layout.words_per_tap() + k / layout.elements_per_word(),
                         k % layout.elements_per_word(), values);
        for (int i = 0; i < kPanelWidth; ++i) {
          values[i] *= weight.scales[block * kPanelWidth + i];
          if (smoothing_scales[i]) values[i] *= smoothing_scales[i][k];
          if (type != ElementType::kF32) half_values[i] = encode_half(values[i], type);
        }
        std::memcpy(destination,
                    type == ElementType::kF32 ? static_cast<void*>(values) : half_values,
                    row_bytes);
      }
    }
  }
  return panels;
}

std::vector<std::byte> dequantize_weight(const std::vector<QuantizedWeight>& matrices,
                                         ElementType type) {
  std::vector<std::byte> weight;
  for (const QuantizedWeight& matrix : matrices) {
    const std::vector<std::byte> panels = dequantize_weight(matrix, type);
    weight.insert(weight.end(), panels.begin(), panels.end());
  }
  return weight;
}

}  // namespace onnxopt
