// Microkernels for pooling, depthwise convolution and grouped convolution with tiny groups.
#pragma once

#include "cpu/microkernels/conv_table.h"
#include "cpu/microkernels/register_epilogue.h"

namespace onnxopt::cpu {

template <class Isa, Reduction kReduction>
struct Reducer {
  using V = Simd<Isa>;
  using Value = typename V::Value;

  ONNXOPT_INLINE static Value get_identity() {
    return V::splat(kReduction == Reduction::kMax ? -__builtin_inff() : 0.f);
  }

  ONNXOPT_INLINE static Value combine(Value total, Value x) {
    if constexpr (kReduction != Reduction::kMax) return total + x;
    using Bits = typename V::Bits;
    return Value(Bits(V::max(total, x)) | Bits(x != x));  // all-ones bits are a NaN
  }

  static void reduce_rows(const MatrixView& matrix, float scale, float* dst) {
    constexpr int kChainCount = 4;
    dispatch_type(matrix.type, [=]<ElementType kType>() {
      const auto reduce = [=](int64_t column, int count) ONNXOPT_INLINE_LAMBDA {
        const auto load = [=](int64_t row) ONNXOPT_INLINE_LAMBDA {
          return V::template load_partial<kType>(matrix.data, row * matrix.stride + column, count);
        };
        Value totals[kChainCount] = {get_identity(), get_identity(), get_identity(),
                                     get_identity()};
        int64_t row = 0;
        for (; row + kChainCount <= matrix.rows; row += kChainCount) {
          ONNXOPT_UNROLL for (int i = 0; i < kChainCount; ++i) totals[i] =
              combine(totals[i], load(row + i));
        }
        for (; row < matrix.rows; ++row) totals[0] = combine(totals[0], load(row));
        const Value total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
        V::store_partial(dst, column, count, kReduction == Reduction::kMax ? total : total * scale);
      };
      int64_t column = 0;
      for (; column + V::kLanes <= matrix.columns; column += V::kLanes) reduce(column, V::kLanes);
      if (column < matrix.columns) reduce(column, matrix.columns - column);
    });
  }
};

// Seven pixels fill AVX2's registers, and 7 divides the feature-map widths of most networks.
template <class Isa>
inline constexpr int kDepthwiseTileWidth = Simd<Isa>::kVectorsPerPanel > 2 ? 3 : 7;

// Calls visit(panel, channel) for one tile of pixels, and prefetches the output. The last panel
// overlaps the one before it, so that it stays within the channels.
template <class Isa>
ONNXOPT_INLINE void for_each_channel_panel(const DepthwiseArgs& args, uintptr_t& prefetch_address,
                                           auto visit) {
  const int64_t last_channel = args.channels > kPanelWidth ? args.channels - kPanelWidth : 0;
  for (int64_t panel = 0; panel * kPanelWidth < args.channels; ++panel) {
    ONNXOPT_UNROLL for (int p = 0; p < kDepthwiseTileWidth<Isa>; ++p) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch_address), 1, 2);
      prefetch_address += args.prefetch_increment;
    }
    visit(panel, panel * kPanelWidth < last_channel ? panel * kPanelWidth : last_channel);
  }
}

template <class Isa, Reduction kReduction>
class DepthwiseKernel {
 public:
  static void run(const DepthwiseArgs& args) {
    uintptr_t prefetch_address = args.next_output;
    for (int64_t pixel = 0; pixel < args.pixel_count; pixel += kTileWidth) {
      for_each_channel_panel<Isa>(
          args, prefetch_address, [&](int64_t panel, int64_t channel) ONNXOPT_INLINE_LAMBDA {
            reduce_tile(args, pixel, channel,
                        args.weights + panel * args.pass_count * args.weight_pass_stride);
          });
    }
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Bits = typename V::Bits;
  static constexpr int kTileWidth = kDepthwiseTileWidth<Isa>, kVectorCount = V::kVectorsPerPanel;
  static constexpr bool kIsWeighted = kReduction == Reduction::kWeightedSum;

  ONNXOPT_INLINE static void reduce_tile(const DepthwiseArgs& args, int64_t pixel, int64_t channel,
                                         const float* weights) {
    Value acc[kTileWidth][kVectorCount];
    ONNXOPT_UNROLL for (auto& vectors : acc) {
      ONNXOPT_UNROLL for (Value& vector_acc : vectors) vector_acc =
          Reducer<Isa, kReduction>::get_identity();
    }
    const int64_t remaining_pixels = args.pixel_count - pixel;
    const auto for_each_acc = [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int p = 0; p < kTileWidth; ++p) {
        if (p > 0 && p >= remaining_pixels) break;
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          visit(acc[p][i], pixel + p, channel + i * V::kLanes);
        }
      }
    };

    const float* input = args.input + channel;
    for (int passes_left = args.pass_count;;
         weights += args.weight_pass_stride, input += args.input_pass_stride) {
      accumulate_windows(args, input, args.first_offset + pixel * args.pixel_stride, weights, acc);
      if (!kIsWeighted || --passes_left == 0) break;
      if (args.input_pass_stride) continue;
      Bits lanes;
      ONNXOPT_UNROLL for (int i = 0; i < V::kLanes; ++i) lanes[i] = i;
      const Bits rotation = (lanes & -args.pass_count) | ((lanes + 1) & (args.pass_count - 1));
      ONNXOPT_UNROLL for (auto& vectors : acc) {
        ONNXOPT_UNROLL for (Value& vector_acc : vectors) vector_acc =
            V::permute(vector_acc, rotation);
      }
    }

    if constexpr (kIsWeighted) RegisterOps<Isa>::apply(args.epilogue, for_each_acc);
    if constexpr (kReduction == Reduction::kSum) {
      for_each_acc([&](Value& vector_acc, int64_t index, int64_t) {
        vector_acc *= args.average_scales[index];
      });
    }
    for_each_acc(RegisterOps<Isa>::make_store_op(args.dst, args.dst_stride));
  }

  // The per-tap bounds check is free beside the loads, so borders need no separate code.
  ONNXOPT_INLINE static void accumulate_windows(const DepthwiseArgs& args, const float* row,
                                                int64_t first_offset, const float* weights,
                                                Value (&acc)[kTileWidth][kVectorCount]) {
    const uint64_t row_length = args.row_length, pixel_stride = args.pixel_stride;
    for (int64_t rows_left = args.window_rows; rows_left > 0; --rows_left, row += args.row_stride) {
      uint64_t tap_offset = first_offset;
      for (int64_t columns_left = args.window_columns; columns_left > 0;
           --columns_left, tap_offset += args.tap_stride) {
        Value tap_weights[kVectorCount];
        if constexpr (kIsWeighted) {
          ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) tap_weights[i] =
              V::load(weights + i * V::kLanes);
          weights += kPanelWidth;
        }
        uint64_t offset = tap_offset;
        ONNXOPT_UNROLL for (int p = 0; p < kTileWidth; ++p, offset += pixel_stride) {
          asm("" : "+r"(offset));  // keeps it in one register instead of one per pixel
          if (offset >= row_length) [[unlikely]]
            continue;
          ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
            const float* src = row + offset + i * V::kLanes;
            if constexpr (kIsWeighted) {
              acc[p][i] = V::multiply_add_from_memory(acc[p][i], tap_weights[i], src);
            } else {
              acc[p][i] = Reducer<Isa, kReduction>::combine(acc[p][i], V::load(src));
            }
          }
        }
      }
    }
  }
};

}  // namespace onnxopt::cpu
