// Depthwise convolution with a common window, in which each loaded pixel serves all its outputs.
#pragma once

#include "cpu/microkernels/depthwise.h"

namespace onnxopt::cpu {

// Requires one pass, and the window kUnrolledWindows[kWindow] with no dilation along the width.
template <class Isa, int kWindow>
class UnrolledDepthwiseKernel {
 public:
  static void run(const DepthwiseArgs& args) {
    uintptr_t prefetch_address = args.next_output;
    for (int64_t pixel = 0; pixel < args.pixel_count; pixel += kTileWidth) {
      const float* pixels[kSize][kInputWidth];
      uint64_t offset = args.first_offset + pixel * args.pixel_stride;
      for (int x = 0; x < kInputWidth; ++x, offset += args.tap_stride) {
        ONNXOPT_UNROLL for (int y = 0; y < kSize; ++y) {
          const bool is_inside = offset < uint64_t(args.row_length) && y < args.window_rows;
          pixels[y][x] = is_inside ? args.input + y * args.row_stride + offset : args.zeros;
        }
      }
      for_each_channel_panel<Isa>(
          args, prefetch_address, [&](int64_t panel, int64_t channel) ONNXOPT_INLINE_LAMBDA {
            const float* weights = args.weights + panel * args.weight_pass_stride;
            _Pragma("GCC unroll 1") for (int lane = 0; lane < kPanelWidth; lane += V::kLanes) {
              compute_tile(args, pixels, pixel, channel + lane, weights + lane);
            }
          });
    }
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kSize = kUnrolledWindows[kWindow].size,
                       kStride = kUnrolledWindows[kWindow].stride;
  static constexpr int kTileWidth = kDepthwiseTileWidth<Isa>,
                       kInputWidth = (kTileWidth - 1) * kStride + kSize;

  ONNXOPT_INLINE static void compute_tile(const DepthwiseArgs& args,
                                          const float* const (*pixels)[kInputWidth], int64_t pixel,
                                          int64_t channel, const float* weights) {
    Value acc[kTileWidth] = {};
    for (const auto end = pixels + args.window_rows; pixels < end; ++pixels) {
      Value taps[kSize];
      ONNXOPT_UNROLL for (Value& tap : taps) {
        tap = V::load(weights);
        weights += kPanelWidth;
      }
      ONNXOPT_UNROLL for (int x = 0; x < kInputWidth; ++x) {
        const Value value = V::load((*pixels)[x] + channel);
        ONNXOPT_UNROLL for (int tap = 0; tap < kSize; ++tap) {
          if (x < tap || (x - tap) % kStride || (x - tap) / kStride >= kTileWidth) continue;
          acc[(x - tap) / kStride] = V::multiply_add(acc[(x - tap) / kStride], value, taps[tap]);
        }
      }
    }
    const auto finish = [&](int64_t pixel_count) ONNXOPT_INLINE_LAMBDA {
      const auto for_each_acc = [&](auto visit) ONNXOPT_INLINE_LAMBDA {
        ONNXOPT_UNROLL for (int p = 0; p < kTileWidth; ++p) {
          if (p > 0 && p >= pixel_count) break;
          visit(acc[p], pixel + p, channel);
        }
      };
      RegisterOps<Isa>::apply(args.epilogue, for_each_acc);
      for_each_acc(RegisterOps<Isa>::make_store_op(args.dst, args.dst_stride));
    };
    args.pixel_count - pixel >= kTileWidth ? finish(kTileWidth) : finish(args.pixel_count - pixel);
  }
};

}  // namespace onnxopt::cpu
