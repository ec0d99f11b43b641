#include "library/ops/block_weight.h"

#include <bit>

#include "library/ops/formats.h"

namespace onnxopt {

float BlockWeight::get_scale(int64_t block, int64_t column) const {
  const int64_t index = get_panel_index(block, block_count(), column);
  if (scale_type == ElementType::kF32) return static_cast<const float*>(scales)[index];
  return decode_half(static_cast<const uint16_t*>(scales)[index], scale_type);
}

float BlockWeight::get_zero_point(int64_t block, int64_t column) const {
  if (!zero_points) return 1 << (bits - 1);
  const int64_t index = get_panel_index(block, block_count(), column);
  if (zero_point_type == ZeroPointType::kU8) return static_cast<const uint8_t*>(zero_points)[index];
  return static_cast<const float*>(zero_points)[index];
}

void read_block_tensors(const NodeInfo& node, size_t values_input, size_t scales_input,
                        BlockWeight& weight) {
  require(weight.block_size >= kMinBlockSize && std::has_single_bit(uint64_t(weight.block_size)),
          "block_size=", weight.block_size, " is not a power of 2 of at least ", kMinBlockSize);
  const Shape values_shape =
      weight.layout == WeightLayout::kNk
          ? Shape{weight.columns, weight.block_count(), weight.block_size * weight.bits / 8}
          : Shape{weight.panel_count(), weight.words_per_column(), kPanelWidth, kWordBytes};
  weight.values = static_cast<const uint8_t*>(
      node.require_constant(values_input, weight.bits == 4 ? Format::kBlock4 : Format::kBlock8,
                            values_shape, "the weight"));
  const Shape shape{weight.panel_count(), weight.block_count(), kPanelWidth};
  node.resolve_input_type(scales_input, weight.scale_type);
  weight.scales = node.require_constant(scales_input, weight.scale_type, shape, "the scale");
  if (weight.zero_point_type != ZeroPointType::kNone) {
    weight.zero_points =
        node.require_constant(scales_input + 1, weight.zero_point_type, shape, "the zero point");
  }
  if (node.is_on_cpu()) return;

  const int64_t scale_bytes = count_bytes(shape, get_element_size(weight.scale_type)),
                zero_point_bytes = count_elements(shape) * weight.zero_point_size();
  const auto copy = std::make_shared<std::vector<std::byte>>(scale_bytes + zero_point_bytes);
  node.download(copy->data(), weight.scales, scale_bytes);
  weight.scales = copy->data();
  if (weight.zero_points) {
    node.download(copy->data() + scale_bytes, weight.zero_points, zero_point_bytes);
    weight.zero_points = copy->data() + scale_bytes;
  }
  weight.owner = copy;
}

std::vector<std::byte> dequantize_weight(const BlockWeight& weight, ElementType type) {
  std::vector<std::byte> panels(weight.panel_count() * weight.features * kPanelWidth *
                                get_element_size(type));
  for (int64_t column = 0; column < weight.columns; ++column) {
    for (int64_t block = 0, k = 0; block < weight.block_count(); ++block) {
      const float scale = weight.get_scale(block, column),
                  zero_point = weight.get_zero_point(block, column);
      for (; k < std::min(weight.features, (block + 1) * weight.block_size); ++k) {
        const float value = (weight.get_value(k, column) - zero_point) * scale;
        const int64_t index = BlockWeight::get_panel_index(k, weight.features, column);
        if (type == ElementType::kF32) {
          reinterpret_cast<float*>(panels.data())[index] = value;
        } else {
          reinterpret_cast<uint16_t*>(panels.data())[index] = encode_half(value, type);
        }
      }
    }
  }
  return panels;
}

}  // namespace onnxopt
