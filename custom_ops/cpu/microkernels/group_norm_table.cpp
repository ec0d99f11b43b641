// Builds one ISA's GroupNormKernels table.
#include "cpu/microkernels/group_norm_table.h"

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

template <class Isa>
class GroupNormKernel {
 public:
  static void compute_moments(const MatrixView& matrix, const ColumnMoments& moments) {
    for_each_strip(matrix, [&]<ElementType kType, int kVectors>(int64_t column, int lane_count) {
      const auto visit_rows = [&](auto visit) ONNXOPT_INLINE_LAMBDA {
        for (int64_t row = 0, index = column; row < matrix.rows; ++row, index += matrix.stride) {
          ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
            visit(i, V::template load_partial<kType>(matrix.data, index + i * kLanes, lane_count));
          }
        }
      };
      Value centers[kVectors] = {}, sums[kVectors] = {}, square_sums[kVectors] = {};
      visit_rows([&](int i, Value x) ONNXOPT_INLINE_LAMBDA { centers[i] += x; });
      ONNXOPT_UNROLL for (Value& center : centers) center *= 1.f / matrix.rows;
      visit_rows([&](int i, Value x) ONNXOPT_INLINE_LAMBDA {
        const Value deviation = x - centers[i];
        sums[i] += deviation;
        square_sums[i] += deviation * deviation;
      });
      ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
        V::store(moments.centers + column + i * kLanes, centers[i]);
        V::store(moments.sums + column + i * kLanes, sums[i]);
        V::store(moments.square_sums + column + i * kLanes, square_sums[i]);
      }
    });
  }

  static void transform_columns(const MatrixView& matrix, const ColumnTransform& transform,
                                float* dst) {
    const int64_t dst_stride = (matrix.columns + kPanelWidth - 1) / kPanelWidth * kPanelWidth;
    for_each_strip(matrix, [&]<ElementType kType, int kVectors>(int64_t column, int lane_count) {
      Value centers[kVectors], scales[kVectors], biases[kVectors];
      ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
        centers[i] = V::load(transform.centers + column + i * kLanes);
        scales[i] = V::load(transform.scales + column + i * kLanes);
        biases[i] = V::load(transform.biases + column + i * kLanes);
      }
      const MatrixView src = matrix;  // a copy, which the stores cannot alias
      for (int64_t row = 0; row < src.rows; ++row) {
        ONNXOPT_UNROLL for (int i = 0; i < kVectors; ++i) {
          const int64_t offset = column + i * kLanes;
          const Value x =
              V::template load_partial<kType>(src.data, row * src.stride + offset, lane_count);
          V::store(dst + row * dst_stride + offset, (x - centers[i]) * scales[i] + biases[i]);
        }
      }
    });
  }

 private:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  static constexpr int kLanes = V::kLanes;
  static constexpr int kStripVectors = 4;  // three values for each fit in 16 registers

  // Calls visit<type, vector count>(first column, lanes per vector) on strips of the columns.
  template <class Visit>
  [[gnu::flatten]] ONNXOPT_INLINE static void for_each_strip(const MatrixView& matrix,
                                                             Visit visit) {
    dispatch_type(matrix.type, [&]<ElementType kType>() {
      int64_t column = 0;
      for (; column + kStripVectors * kLanes <= matrix.columns; column += kStripVectors * kLanes) {
        visit.template operator()<kType, kStripVectors>(column, kLanes);
      }
      for (; column + kLanes <= matrix.columns; column += kLanes) {
        visit.template operator()<kType, 1>(column, kLanes);
      }
      if (column < matrix.columns) {
        visit.template operator()<kType, 1>(column, (matrix.columns - column) % kLanes);
      }
    });
  }
};

template <>
const GroupNormKernels& get_isa_table<GroupNormKernels, kThisIsaId>() {
  static constexpr GroupNormKernels kTable{GroupNormKernel<ThisIsa>::compute_moments,
                                           GroupNormKernel<ThisIsa>::transform_columns};
  return kTable;
}

}  // namespace onnxopt::cpu
