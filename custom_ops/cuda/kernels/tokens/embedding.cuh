// Looks up columns of a weight in its stored layout. A thread writes one element.
#pragma once

#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/tokens/embedding_arguments.h"

namespace onnxopt::cuda {

template <class Type>
struct FloatTable {
  DEVICE static float load(const EmbeddingArguments& arguments, int feature, int column) {
    return load_value<Type>(arguments.weight, arguments.strides.get_index(feature, column));
  }
};

// `ZeroPoint` is void if none are stored.
template <int kBits, class Scale, class ZeroPoint>
struct BlockTable {
  DEVICE static float load(const EmbeddingArguments& arguments, int feature, int column) {
    constexpr int kValuesPerWord = 32 / kBits;
    const uint32_t word = static_cast<const uint32_t*>(
        arguments.weight)[arguments.strides.get_index(feature / kValuesPerWord, column)];
    const int shift = kBits == 4 && arguments.is_in_panels ? feature % 4 * 8 + (feature & 4)
                                                           : feature % kValuesPerWord * kBits;
    const int64_t block =
        arguments.scale_strides.get_index(feature >> arguments.log2_block_size, column);
    float zero_point = 1 << (kBits - 1);
    if constexpr (!kIsSame<ZeroPoint, void>) {
      zero_point = static_cast<const ZeroPoint*>(arguments.zero_points)[block];
    }
    return ((word >> shift & ((1 << kBits) - 1)) - zero_point) *
           load_value<Scale>(arguments.scales, block);
  }
};

// An index that is out of range gives zeros, as in onnxruntime's Gather.
template <class Table, class Index, class Output>
DEVICE void look_up_embedding(const EmbeddingArguments& arguments) {
  const int64_t row = blockIdx.x / arguments.blocks_per_row;
  const int feature = blockIdx.x % arguments.blocks_per_row * blockDim.x + threadIdx.x;
  ptx::pdl_wait_and_trigger();
  if (feature >= arguments.features) return;
  int64_t column = static_cast<const Index*>(arguments.indices)[row];
  if (column < 0) column += arguments.vocabulary_size;
  float value[1] = {};
  if (column >= 0 && column < arguments.vocabulary_size) {
    value[0] = Table::load(arguments, feature, column) * arguments.scale;
  }
  auto* output = static_cast<typename Output::Bits*>(arguments.output);
  Vector<Output, 1, false>::store(output + row * arguments.features + feature, value, 1);
}

}  // namespace onnxopt::cuda
