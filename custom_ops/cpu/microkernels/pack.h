// Packs a run-time B operand into float32 panels, and transposes matrices.
#pragma once

#include <utility>

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

template <class Isa>
class PackKernels {
 public:
  static void pack_rows(const MatrixView& src, float* panels) {
    dispatch_type(src.type, [=]<ElementType kType>() {
      const int64_t full_columns = src.columns / kPanelWidth * kPanelWidth;
      for (int64_t row = 0; row < src.rows; ++row) {
        const void* src_row = get_row<kType>(src, row);
        float* dst_panel = panels + row * kPanelWidth;
        for (int64_t column = 0; column < full_columns;
             column += kPanelWidth, dst_panel += src.rows * kPanelWidth) {
          ONNXOPT_UNROLL for (int i = 0; i < kPanelWidth; i += kLanes) {
            V::store(dst_panel + i, V::template load_partial<kType>(src_row, column + i, kLanes));
          }
        }
        for (int i = 0; full_columns < src.columns && i < kPanelWidth; i += kLanes) {
          V::store(dst_panel + i,
                   V::template load_partial<kType>(src_row, full_columns + i,
                                                   clamp_to_lanes(src.columns - full_columns - i)));
        }
      }
    });
  }

  static void pack_transposed(const MatrixView& src, float* panels) {
    dispatch_type(src.type, [=]<ElementType kType>() {
      const int64_t padded_rows = (src.rows + kPanelWidth - 1) / kPanelWidth * kPanelWidth;
      for (int64_t first = 0; first < padded_rows; first += kLanes) {
        float* dst_panel =
            panels + first / kPanelWidth * kPanelWidth * src.columns + first % kPanelWidth;
        const int rows = clamp_to_lanes(src.rows - first);
        const void* src_rows[kLanes];  // rows past the end repeat the last row
        for (int i = 0; i < kLanes; ++i) {
          src_rows[i] = get_row<kType>(src, i < rows ? first + i : src.rows - 1);
        }
        int64_t k = 0;
        for (; k + kLanes <= src.columns; k += kLanes) {
          transpose_block<kType>(src_rows, k, kLanes, dst_panel);
        }
        if (k < src.columns) transpose_block<kType>(src_rows, k, src.columns - k, dst_panel);
      }
    });
  }

  static void transpose_matrix(const MatrixView& src, float* dst, int64_t stride) {
    dispatch_type(src.type, [=]<ElementType kType>() {
      const int64_t rows = src.rows / kLanes * kLanes, columns = src.columns / kLanes * kLanes;
      // A block covers whole cache lines of both matrices. The one with the longer stride is
      // traversed sequentially.
      const bool is_row_outer = src.stride >= stride;
      for (int64_t outer = 0; outer < (is_row_outer ? rows : columns); outer += kPanelWidth) {
        for (int64_t inner = 0; inner < (is_row_outer ? columns : rows); inner += kPanelWidth) {
          const int64_t top = is_row_outer ? outer : inner, left = is_row_outer ? inner : outer;
          for (int64_t row = top; row < top + kPanelWidth && row < rows; row += kLanes) {
            const void* src_rows[kLanes];
            ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) src_rows[i] =
                get_row<kType>(src, row + i);
            for (int64_t k = left; k < left + kPanelWidth && k < columns; k += kLanes) {
              transpose_block<kType>(src_rows, k, kLanes, dst + row, stride);
            }
          }
        }
      }
      // The remainder rows and columns. A tensor with three channels has nothing else.
      for (int64_t row = rows; row < src.rows; ++row) {
        copy_strided<kType>(get_row<kType>(src, row), 0, 1, src.columns, dst + row, stride);
      }
      for (int64_t k = columns; k < src.columns; ++k) {
        copy_strided<kType>(src.data, k, src.stride, rows, dst + k * stride, 1);
      }
    });
  }

  ONNXOPT_INLINE static void transpose_vectors(typename Simd<Isa>::Value (&block)[Isa::kLanes]) {
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; i += kQuad) transpose<kQuad, 1>(block + i);
    if constexpr (kLanes > kQuad) {
      ONNXOPT_UNROLL for (int i = 0; i < kQuad; ++i) transpose<kLanes / kQuad, kQuad>(block + i);
    }
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kLanes = V::kLanes;
  // Shuffles are cheapest within 128-bit lanes, or of whole such lanes.
  static constexpr int kQuad = 4;

  static int clamp_to_lanes(int64_t count) {
    return count < 0 ? 0 : count < kLanes ? count : kLanes;
  }

  template <ElementType kType>
  static const void* get_row(const MatrixView& matrix, int64_t row) {
    return static_cast<const char*>(matrix.data) + row * matrix.stride * kSizeOf<kType>;
  }

  template <ElementType kType>
  static void copy_strided(const void* src, int64_t first, int64_t src_stride, int64_t count,
                           float* dst, int64_t dst_stride) {
    _Pragma("GCC unroll 4") for (; count > 0; --count, first += src_stride, dst += dst_stride) {
      if constexpr (kType == ElementType::kF32) {
        *dst = static_cast<const float*>(src)[first];
      } else {
        const typename V::Halves halves{static_cast<const uint16_t*>(src)[first]};
        *dst = V::template load<kType>(&halves)[0];
      }
    }
  }

  template <ElementType kType>
  ONNXOPT_INLINE static void transpose_block(const void* (&rows)[kLanes], int64_t k, int count,
                                             float* dst, int64_t stride = kPanelWidth) {
    Value block[kLanes];
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) block[i] =
        V::template load_partial<kType>(rows[i], k, count);
    transpose_vectors(block);
    ONNXOPT_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i < count) V::store(dst + (k + i) * stride, block[i]);
    }
  }

  // Transposes kSize x kSize matrices whose elements are kGroupLanes lanes wide, and whose rows are
  // kGroupLanes vectors apart.
  template <int kSize, int kGroupLanes>
  ONNXOPT_INLINE static void transpose(Value* rows) {
    constexpr auto kLaneIndices = std::make_integer_sequence<int, kLanes>();
    ONNXOPT_UNROLL for (int span = 1; span < kSize; span *= 2) {
      Value next[kSize];
      ONNXOPT_UNROLL for (int i = 0; i < kSize / 2; ++i) {
        const Value a = rows[i * kGroupLanes], b = rows[(i + kSize / 2) * kGroupLanes];
        next[2 * i] = interleave<kSize, kGroupLanes, 0>(a, b, kLaneIndices);
        next[2 * i + 1] = interleave<kSize, kGroupLanes, kSize / 2>(a, b, kLaneIndices);
      }
      ONNXOPT_UNROLL for (int i = 0; i < kSize; ++i) rows[i * kGroupLanes] = next[i];
    }
  }

  // Within each span of kSize lane groups, interleaves those of `a` and `b` from kFirst on.
  // Compiles to one shuffle.
  template <int kSize, int kGroupLanes, int kFirst, int... kLane>
  ONNXOPT_INLINE static Value interleave(Value a, Value b, std::integer_sequence<int, kLane...>) {
    constexpr int kSpan = kSize * kGroupLanes;
    return Value{
        (kLane / kGroupLanes % 2
             ? b
             : a)[kLane / kSpan * kSpan + (kFirst + kLane % kSpan / kGroupLanes / 2) * kGroupLanes +
                  kLane % kGroupLanes]...};
  }
};

}  // namespace onnxopt::cpu
