// Winograd's input and output transforms, one panel of channels at a time.
#pragma once

#include "cpu/microkernels/conv_table.h"
#include "cpu/microkernels/register_epilogue.h"

namespace onnxopt::cpu {

// The vector types of the two transforms, and the interpolation points.
template <class Isa, int kVariant>
struct FloatWinogradArithmetic {
  using Input = typename Simd<Isa>::Value;
  using Sum = Input;
  static constexpr float kA = kWinogradPoints[kVariant][0], kB = kWinogradPoints[kVariant][1],
                         kInfinityFactor = 1;
  static constexpr bool kIsAlwaysFinite = false;

  ONNXOPT_INLINE static Sum to_result(Sum sum, const WinogradOutputArgs&, int64_t) { return sum; }
};

template <class Isa, int kVariant, template <class, int> class Arithmetic = FloatWinogradArithmetic>
class WinogradTransforms {
 public:
  static void transform_input(const WinogradInputArgs& args) {
    const int64_t last_panel_channel = args.channels - kPanelWidth,
                  point_stride = args.point_stride;
    for (int64_t first = 0; first < args.channels; first += kPanelWidth) {
      const int64_t channel = first < last_panel_channel ? first : last_panel_channel;
      Input intermediate[kInputTileSize][kVectorCount][kInputTileSize];
      for (int x = 0; x < kInputTileSize; ++x) {
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          Input column[kInputTileSize];
          ONNXOPT_UNROLL for (int y = 0; y < kInputTileSize; ++y) {
            column[y] =
                Input(V::load(args.pixels[y * kInputTileSize + x] + channel + i * V::kLanes));
          }
          transform_input_1d(column, [&](int y, Input value) { intermediate[y][i][x] = value; });
        }
      }
      float* dst = args.transformed + channel;
      for (int y = 0; y < kInputTileSize; ++y, dst += kInputTileSize * point_stride) {
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          transform_input_1d(intermediate[y][i], [=](int x, Input value) {
            V::store(dst + x * point_stride + i * V::kLanes, Value(value));
          });
        }
      }
    }
  }

  static bool transform_output(const WinogradOutputArgs& args) {
    Value nan_detector{};  // stays zero unless a result is not finite
    const int64_t point_stride = args.point_stride;
    for (int64_t channel = 0; channel < args.channels; channel += kPanelWidth) {
      Sum intermediate[kTileSize][kVectorCount][kInputTileSize];
      for (int x = 0; x < kInputTileSize; ++x) {
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          Sum column[kInputTileSize];
          ONNXOPT_UNROLL for (int y = 0; y < kInputTileSize; ++y) {
            column[y] = Sum(V::load(args.transformed + (y * kInputTileSize + x) * point_stride +
                                    channel + i * V::kLanes));
          }
          transform_output_1d(column, [&](int y, Sum value) { intermediate[y][i][x] = value; });
        }
      }
      for (int y = 0; y < args.valid_height; ++y) {
        Value acc[kTileSize][kVectorCount], total{};
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          transform_output_1d(intermediate[y][i], [&](int x, Sum sum) {
            total += acc[x][i] = Math::to_result(sum, args, channel + i * V::kLanes);
          });
        }
        if (!Math::kIsAlwaysFinite) nan_detector += total * 0.f;
        store_row(args, y, channel, acc);
      }
    }
    bool is_finite = true;
    ONNXOPT_UNROLL for (int i = 0; i < V::kLanes; ++i) is_finite &= nan_detector[i] == 0;
    return is_finite;
  }

  static constexpr WinogradTransformKernels kKernels{transform_input, transform_output};

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Math = Arithmetic<Isa, kVariant>;
  using Input = typename Math::Input;
  using Sum = typename Math::Sum;
  using Point = decltype(Math::kA);
  static constexpr int kTileSize = kWinogradTileSizes[kVariant], kInputTileSize = kTileSize + 2,
                       kVectorCount = V::kVectorsPerPanel;
  static constexpr Point kA = Math::kA, kB = Math::kB;

  // Multiplies by B^T. Each point's row of B^T holds the coefficients of the polynomial whose roots
  // are the other finite points.
  ONNXOPT_INLINE static void transform_input_1d(const Input (&d)[kInputTileSize], auto emit) {
    const auto emit_pair = [=](int index, Point point, Input even, Input odd)
                               ONNXOPT_INLINE_LAMBDA {
                                 emit(index, even + point * odd);
                                 emit(index + 1, even - point * odd);
                               };
    if constexpr (kTileSize == 2) {
      emit(0, d[2] - kA * kA * d[0]);
      emit_pair(1, kA, d[2], d[1]);
      emit(3, d[3] - kA * kA * d[1]);
    } else {
      constexpr Point kA2 = kA * kA, kB2 = kB * kB;
      emit(0, d[4] - (kA2 + kB2) * d[2] + kA2 * kB2 * d[0]);
      emit_pair(1, kA, d[4] - kB2 * d[2], d[3] - kB2 * d[1]);
      emit_pair(3, kB, d[4] - kA2 * d[2], d[3] - kA2 * d[1]);
      emit(5, d[5] - (kA2 + kB2) * d[3] + kA2 * kB2 * d[1]);
    }
  }

  // Multiplies by A^T: output i weights each point's product by the point to the power of i.
  ONNXOPT_INLINE static void transform_output_1d(const Sum (&m)[kInputTileSize], auto emit) {
    const Sum even_a = m[1] + m[2], odd_a = m[1] - m[2];
    if constexpr (kTileSize == 2) {
      emit(0, m[0] + even_a);
      emit(1, Math::kInfinityFactor * m[3] + kA * odd_a);
    } else {
      const Sum even_b = m[3] + m[4], odd_b = m[3] - m[4];
      emit(0, m[0] + even_a + even_b);
      emit(1, kA * odd_a + kB * odd_b);
      emit(2, kA * kA * even_a + kB * kB * even_b);
      emit(3, Math::kInfinityFactor * m[5] + kA * kA * kA * odd_a + kB * kB * kB * odd_b);
    }
  }

  ONNXOPT_INLINE static void store_row(const WinogradOutputArgs& args, int y, int64_t channel,
                                       Value (&acc)[kTileSize][kVectorCount]) {
    const auto for_each_acc = [&](int64_t first, int64_t stride, auto visit) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int x = 0; x < kTileSize; ++x) {
        if (x > 0 && x >= args.valid_width) break;
        ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
          visit(acc[x][i], first + x * stride, channel + i * V::kLanes);
        }
      }
    };
    RegisterOps<Isa>::apply(args.epilogue, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      for_each_acc(y * args.m_stride_y, args.m_stride_x, visit);
    });
    for_each_acc(y * args.dst_stride_y, args.dst_stride_x,
                 RegisterOps<Isa>::make_store_op(args.dst, 1));
  }
};

}  // namespace onnxopt::cpu
