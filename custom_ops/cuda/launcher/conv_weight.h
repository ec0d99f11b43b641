// Packs a Conv's weight in the K order of its kernels.
#pragma once

#include "cuda/launcher/packed_weight.h"
#include "cuda/launcher/plan.h"
#include "library/ops/conv.h"

namespace onnxopt::cuda {

ConvAlgorithm get_conv_algorithm(const Plan& plan);

struct ConvWeight {
  WeightShape shape;
  std::vector<std::byte> bytes;
};

ConvWeight pack_conv_weight(const ConvSpec& spec, const Plan& plan);

}  // namespace onnxopt::cuda
