// The float32 NHWC input that the convolution microkernels read, and the state their ops share.
#pragma once

#include <thread>

#include "cpu/microkernels/conv_table.h"
#include "cpu/microkernels/quantized_table.h"
#include "cpu/parallel.h"
#include "library/ops/window.h"

namespace onnxopt::cpu {

// The tables and allocator of a Conv, Pool, Resize or Pointwise kernel.
struct ConvResources {
  explicit ConvResources(const NodeInfo& node) : arena(node.get_arena()) {}

  const BaseKernels& kernels = select_base_kernels();
  const ConvKernels& conv_kernels = get_kernel_table<ConvKernels>(kernels.isa);
  // An estimate, because onnxruntime does not expose the session's thread count.
  int64_t max_threads =
      std::clamp<int64_t>(std::thread::hardware_concurrency(), 2, kTargetTaskCount);
  Arena arena;
};

struct InputTensorView {
  const void* data;
  ElementType type;
  ImageLayout layout;
  int64_t channels;
  int64_t row_stride = 0;  // as in Tensor, or between the planes of one NCHW image
};

// A float32 NHWC view of the input, or a converted copy. Reading a whole panel from any pixel on is
// safe.
class NhwcTensor {
 public:
  // With `should_materialize_padding`, the copy includes the left and right zero padding.
  NhwcTensor(const RunContext& context, const ConvResources& resources,
             const InputTensorView& input, const NhwcSizes& run_sizes,
             bool should_materialize_padding = false);

  // Quantizes each pixel that `window` reads as one row. `channels` then counts that row's words.
  NhwcTensor(const RunContext& context, const ConvResources& resources, const NhwcTensor& src,
             const Window& window, const QuantizedKernels& quantized_kernels,
             const float* smoothing_scales);

  // Gathers channels: channel i is the source's channel channel_indices[i].
  NhwcTensor(const RunContext& context, const ConvResources& resources, const NhwcTensor& src,
             const std::vector<int>& channel_indices);

  int64_t row_length() const { return sizes.width * pixel_stride; }
  const float* get_row(int64_t batch_index, int64_t y) const {
    return data_ + (batch_index * sizes.height + y) * row_length();
  }

  NhwcSizes sizes;
  int64_t channels, pixel_stride;

 private:
  float* allocate(const RunContext& context, const Arena& arena);

  Buffer copy_;
  const float* data_;
};

}  // namespace onnxopt::cpu
