// The weights that tensor cores multiply as bytes: e4m3, int8 and affine8.
#pragma once

#include "cuda/launcher/packed_weight.h"
#include "cuda/launcher/quantizer.h"

namespace onnxopt::cuda {

// Creates the kernel of a Linear or Conv. Its weight is dequantized if the plan does not quantize
// the input, which the GPU or the geometry may prevent.
template <class CudaKernel, class Spec>
KernelPtr<Spec> make_gemm_kernel(const Spec& stored_spec, const NodeInfo& node) {
  Spec spec = stored_spec;
  if (spec.format == Format::kInt8) spec.signature += "-int8";
  const bool may_dequantize =
      is_quantized(spec) && !is_block_format(spec.format) && spec.format != Format::kAffine8;
  if (may_dequantize && !has_quantize_kernel(spec.signature, node)) {
    return make_dequantized_kernel(spec, node, make_gemm_kernel<CudaKernel, Spec>);
  }
  return std::make_unique<CudaKernel>(spec, node);
}

template <class Spec>
int get_operand_bytes(const Spec& spec) {
  return has_byte_operands(spec.format) ? 1 : get_element_size(spec.weight_type);
}

// The index of an element in a stored weight of bytes.
inline int64_t get_byte_index(const QuantizedLayout& layout, int64_t tap, int64_t feature,
                              int64_t column) {
  const int64_t word = column / kPanelWidth * layout.words_per_column() +
                       tap * layout.words_per_tap() + feature / kWordBytes;
  return (word * kPanelWidth + column % kPanelWidth) * kWordBytes + feature % kWordBytes;
}

// As pack_weight. An int8 weight becomes signed, and its scales follow it as [block][column].
template <class GetIndexer, class GetStoredColumn>
std::vector<std::byte> pack_byte_weight(const WeightShape& shape, int vector_size,
                                        const QuantizedWeight& weight, GetIndexer get_indexer,
                                        GetStoredColumn get_stored_column) {
  const QuantizedLayout& layout = weight.layout;
  if (layout.format != Format::kInt8)
    return pack_weight(shape, vector_size, weight.values, get_indexer);

  static_assert(kScaledBlockK == kInt8Block, "the kernels must use the stored blocks");
  const auto* const stored = static_cast<const uint8_t*>(weight.values);
  std::vector<uint8_t> values(
      stored, stored + layout.panel_count() * layout.words_per_column() * kPanelWidth * kWordBytes);
  for (uint8_t& value : values) value -= kInt8Offset;
  std::vector<std::byte> packed = pack_weight(shape, vector_size, values.data(), get_indexer);

  const int64_t block_count = layout.blocks_per_column();
  std::vector<float> scales(block_count * shape.packed_columns());
  for (int64_t position = 0; position < shape.packed_columns(); ++position) {
    const int64_t gemm_column = get_column_at(position, vector_size);
    if (gemm_column >= shape.columns) continue;
    const int64_t column = get_stored_column(gemm_column);
    for (int64_t block = 0; block < block_count; ++block) {
      scales[block * shape.packed_columns() + position] =
          weight.scales[BlockWeight::get_panel_index(block, block_count, column)];
    }
  }
  const auto scale_bytes = std::as_bytes(std::span(scales));
  packed.insert(packed.end(), scale_bytes.begin(), scale_bytes.end());
  return packed;
}

}  // namespace onnxopt::cuda
