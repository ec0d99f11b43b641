// Packs a block-quantized weight as kernels/gemm/block_layout.h describes.
#pragma once

#include <functional>

#include "cuda/launcher/packed_weight.h"
#include "library/ops/block_weight.h"

namespace onnxopt::cuda {

// `get_stored_column` maps a column of the GEMM to its column in `weight`.
std::vector<std::byte> pack_block_weight(const WeightShape& shape, int vector_size,
                                         const BlockWeight& weight,
                                         const std::function<int64_t(int64_t)>& get_stored_column);

}  // namespace onnxopt::cuda
