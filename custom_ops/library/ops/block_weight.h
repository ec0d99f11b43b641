// Reads and dequantizes a block-quantized weight. BlockLayout in schema/formats.py defines it.
#pragma once

#include <cstddef>

#include "library/ort/api.h"

namespace onnxopt {

constexpr bool is_block_format(Format format) {
  return format == Format::kBlock4 || format == Format::kBlock8;
}

// In host memory. For a gated node, `columns` counts those of all panels as they are stored.
struct BlockWeight {
  int bits = 0;
  int64_t columns = 0, features = 0, block_size = 0;
  WeightLayout layout = WeightLayout::kPanels;  // of the values only
  ElementType scale_type = ElementType::kF32;
  ZeroPointType zero_point_type = ZeroPointType::kNone;
  const uint8_t* values = nullptr;
  const void* scales = nullptr;       // panels x blocks x kPanelWidth
  const void* zero_points = nullptr;  // the same, or null
  std::shared_ptr<const std::vector<std::byte>> owner =
      {};  // on CUDA, of the scales and zero points

  int64_t panel_count() const { return (columns + kPanelWidth - 1) / kPanelWidth; }
  int64_t block_count() const { return (features + block_size - 1) / block_size; }
  int elements_per_word() const { return kWordBytes * 8 / bits; }
  int64_t words_per_column() const { return block_count() * block_size / elements_per_word(); }
  int zero_point_size() const {
    return zero_point_type == ZeroPointType::kF32 ? 4 : zero_point_type == ZeroPointType::kU8;
  }

  // Element (k, column) is (get_value - get_zero_point) * get_scale, in block k / block_size.
  int get_value(int64_t k, int64_t column) const {
    const int64_t word = bits == 4 ? k / 8 : k / 4;
    if (layout == WeightLayout::kNk) {
      const uint8_t* row = values + column * words_per_column() * kWordBytes;
      return bits == 4 ? row[k / 2] >> (k % 2 * 4) & 15 : row[k];
    }
    const int byte = values[get_panel_index(word, words_per_column(), column) * kWordBytes + k % 4];
    return bits == 4 ? byte >> (k & 4) & 15 : byte;
  }
  float get_scale(int64_t block, int64_t column) const;
  float get_zero_point(int64_t block, int64_t column) const;

  static int64_t get_panel_index(int64_t row, int64_t row_count, int64_t column) {
    return (column / kPanelWidth * row_count + row) * kPanelWidth + column % kPanelWidth;
  }
};

// Checks the sizes in `weight` and the node's tensors against them, and sets its pointers. The zero
// points, if there are any, follow the scales.
void read_block_tensors(const NodeInfo& node, size_t values_input, size_t scales_input,
                        BlockWeight& weight);

// Returns the panels of an unquantized weight.
std::vector<std::byte> dequantize_weight(const BlockWeight& weight, ElementType type);

}  // namespace onnxopt
