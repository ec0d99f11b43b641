// Quantizes an int8 GEMM's input. Each row or pixel is multiplied by the smoothing scales, and each
// of its blocks is then scaled to an absmax of 127.
#pragma once

#include "cuda/kernels/common/row_limit.cuh"
#include "cuda/kernels/common/window.cuh"

namespace onnxopt::cuda {

// A thread writes one vector, and a copy of its block's scale: see gemm/scaled_loader.cuh.
template <class Source, int kChannels>
DEVICE void quantize_blocks(const QuantizeArguments& arguments) {
  constexpr int kVectorCount = kCeilDiv<kChannels, kVectorBytes>;
  constexpr int kBlockThreads = kScaledBlockK / kVectorBytes, kLength = kQuantizeVectorSize;
  constexpr float kMaxValue = 127, kMinAbsmax = 0x1p-119f;  // keeps the inverse scale finite
  const auto [row, first_channel] =
      get_thread_coord<kCeilDiv<kChannels, kScaledBlockK> * kScaledBlockK, kVectorBytes>();
  const bool has_row = row < limit_rows(arguments.rows, arguments.row_limit);
  ptx::pdl_wait_and_trigger();

  float values[kVectorBytes], absmax = kMinAbsmax;
  UNROLL for (int first = 0; first < kVectorBytes; first += kLength) {
    const int channel = first_channel + first;
    const bool is_valid = has_row && channel < kChannels;
    const auto input =
        RowAccessor<Source, kChannels, kLength>::load(arguments.input, row, channel, is_valid);
    const auto smoothing_scales = RowAccessor<F32, kChannels, kLength>::load(
        arguments.smoothing_scales, 0, channel, is_valid);
    UNROLL for (int i = 0; i < kLength; ++i) {
      values[first + i] = input[i] * smoothing_scales[i];
      absmax = ptx::max_nan(absmax, fabsf(values[first + i]));
    }
  }
  UNROLL for (int lane_mask = 1; lane_mask < kBlockThreads; lane_mask *= 2) {
    absmax = ptx::max_nan(absmax, __shfl_xor_sync(~0u, absmax, lane_mask));
  }
  if (!has_row || first_channel >= kVectorCount * kVectorBytes) return;

  // WarpMma needs 1.5 times the scale to be exact. A NaN scale propagates to every output.
  const float scale =
      absmax < INFINITY ? __uint_as_float(__float_as_uint(absmax * (1 / kMaxValue)) & ~3u) : NAN;
  const float inverse_scale = ptx::rcp_approx(scale);
  uint32_t bytes[kVectorBytes];
  UNROLL for (int i = 0; i < kVectorBytes; ++i) bytes[i] =
      round_to_integer(values[i] * inverse_scale);
  const int64_t index = int64_t{row} * kVectorCount + first_channel / kVectorBytes;
  static_cast<uint4*>(arguments.output)[index] = {pack_bytes(bytes), pack_bytes(bytes + 4),
                                                  pack_bytes(bytes + 8), pack_bytes(bytes + 12)};
  arguments.scales[index] = scale;
}

}  // namespace onnxopt::cuda
