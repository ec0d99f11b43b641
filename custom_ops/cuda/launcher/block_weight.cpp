#include "cuda/launcher/block_weight.h"

#include "cuda/kernels/gemm/block_layout.h"

namespace onnxopt::cuda {
namespace {

// Padding takes the default zero point. It only has to stay finite, since the input there is zero.
void pack_chunk(const PackedBlockLayout& layout, const BlockWeight& weight, int64_t chunk,
                int64_t column, std::byte* destination) {
  for (int i = 0; i < layout.chunk_features(); ++i) {
    const int64_t k = chunk * layout.chunk_features() + i;
    const int value = k < layout.features ? weight.get_value(k, column) : 1 << (layout.bits - 1);
    const int bit = layout.get_bit_offset(i);
    destination[bit / 8] |= std::byte(value << bit % 8);
  }
}

}  // namespace

std::vector<std::byte> pack_block_weight(const WeightShape& shape, int vector_size,
                                         const BlockWeight& weight,
                                         const std::function<int64_t(int64_t)>& get_stored_column) {
  const PackedBlockLayout layout{shape.k,
                                 shape.packed_columns(),
                                 weight.block_size,
                                 weight.bits,
                                 shape.element_bytes,
                                 int(get_element_size(weight.scale_type)),
                                 weight.zero_point_size()};
  std::vector<std::byte> packed(layout.total_bytes());
  for (int64_t position = 0; position < layout.packed_columns; ++position) {
    const int64_t gemm_column = get_column_at(position, vector_size);
    if (gemm_column >= shape.columns) continue;
    const int64_t column = get_stored_column(gemm_column);
    const auto get_element = [&](int64_t offset, int64_t row, int bytes) {
      return &packed[offset + (row * layout.packed_columns + position) * bytes];
    };
    const auto copy_parameters = [&](const void* panels, int64_t offset, int bytes) {
      for (int64_t block = 0; panels && block < weight.block_count(); ++block) {
        const int64_t index = BlockWeight::get_panel_index(block, weight.block_count(), column);
        std::memcpy(get_element(offset, block, bytes),
                    static_cast<const std::byte*>(panels) + index * bytes, bytes);
      }
    };
    for (int64_t chunk = 0; chunk < layout.chunk_count(); ++chunk) {
      pack_chunk(layout, weight, chunk, column, get_element(0, chunk, kVectorBytes));
    }
    copy_parameters(weight.scales, layout.scales_offset(), layout.scale_bytes);
    copy_parameters(weight.zero_points, layout.zero_points_offset(), layout.zero_point_bytes);
  }
  return packed;
}

}  // namespace onnxopt::cuda
