// Runs the depthwise microkernels over a whole tensor, for pooling and depthwise convolution.
#pragma once

#include "cpu/conv/nhwc_tensor.h"

namespace onnxopt::cpu {

struct DepthwiseParams {
  Window window;
  Reduction reduction;
  int64_t channels;                // of the output
  const float* weights = nullptr;  // it and the next two are as in DepthwiseArgs
  int pass_count = 1;
  const float* zeros = nullptr;
  bool count_include_pad = false;  // for kSum, which computes an average
};

// `input` has the output's channel count, or that many channels for each pass.
void run_depthwise(const RunContext& context, const ConvResources& resources,
                   const DepthwiseParams& params, const NhwcTensor& input,
                   const Epilogue& epilogue);

}  // namespace onnxopt::cpu
