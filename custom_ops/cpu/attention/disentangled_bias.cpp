#include "cpu/attention/disentangled_bias.h"

#include <algorithm>

#include "cpu/gemm/small_gemm.h"
#include "cpu/index_types.h"
#include "cpu/microkernels/attention_table.h"
#include "cpu/partition.h"

namespace onnxopt::cpu {
namespace {

// A band is widened to the rows of a register tile and to whole panels, and moves left by a panel
// at a time. This pitch keeps the bands of consecutive rows apart.
int64_t get_band_pitch(int64_t column_count) {
  return round_up_to_panel(column_count) + 3 * kPanelWidth;
}

int64_t get_product_size(int64_t row_count, int64_t column_count) {
  return (row_count + 1) * get_band_pitch(column_count) + round_up_to_panel(row_count);
}

int64_t get_packed_size(int64_t query_count, int64_t key_count, int64_t head_size) {
  return round_up_to_panel(query_count + key_count) * head_size;
}

}  // namespace

int64_t DisentangledBias::get_workspace_size(int64_t query_count, int64_t key_count,
                                             int64_t head_size) {
  return kPanelWidth * head_size + get_packed_size(query_count, key_count, head_size) +
         get_product_size(query_count, key_count) + get_product_size(key_count, query_count) +
         kMaxQueryTileWidth * round_up_to_panel(key_count);
}

void DisentangledBias::compute(int64_t head, const MatrixView& queries, const MatrixView& keys,
                               int64_t distance) {
  staged_rows_ = workspace_;
  packed_table_ = staged_rows_ + kPanelWidth * spec_.head_size;
  float* query_product = packed_table_ + get_packed_size(queries.rows, keys.rows, spec_.head_size);
  float* key_product = query_product + get_product_size(queries.rows, keys.rows);
  transposed_term_ = key_product + get_product_size(keys.rows, queries.rows);

  const int64_t distance_count = queries.rows + keys.rows - 1;
  pack_table(0, head, distance + queries.rows - 1, -1, distance_count);
  by_query_ = multiply_band(queries, keys.rows, query_product);
  pack_table(1, head, distance - keys.rows + 1, 1, distance_count);
  by_key_ = multiply_band(keys, queries.rows, key_product);
}

void DisentangledBias::pack_table(int term, int64_t head, int64_t first_distance, int step,
                                  int64_t count) {
  const PositionTables& tables = call_.position_tables;
  const int64_t head_size = spec_.head_size, max_distance = tables.max_distance;
  const int32_t* indices = tables.indices + term * (2 * max_distance + 1) + max_distance;
  const void* table =
      get_element_ptr(tables.rows.data, spec_.output_type,
                      term * tables.rows.batch_stride + head * tables.rows.head_stride);
  for (int64_t first = 0; first < count; first += kPanelWidth) {
    for (int i = 0; i < kPanelWidth; ++i) {
      const int64_t distance =
          std::clamp(first_distance + (first + i) * step, -max_distance, max_distance);
      const int64_t row = read_table_index(IndexType::kI32, indices, distance, tables.row_count);
      kernels_.upcast(spec_.output_type, get_element_ptr(table, spec_.output_type, row * head_size),
                      head_size, staged_rows_ + i * head_size);
    }
    kernels_.pack_transposed({staged_rows_, ElementType::kF32, head_size, kPanelWidth, head_size},
                             packed_table_ + first * head_size);
  }
}

// Element (row, column) of the term is the product with packed row `last_row - row + column`.
DisentangledBias::Term DisentangledBias::multiply_band(const MatrixView& rows, int64_t column_count,
                                                       float* product) {
  const int64_t head_size = spec_.head_size, pitch = get_band_pitch(column_count);
  const int64_t last_row = rows.rows - 1;
  Prefetcher idle_prefetcher;
  idle_prefetcher.clear();
  for (int64_t first = 0; first <= last_row; first += kernels_.mr) {
    const int64_t count = std::min<int64_t>(kernels_.mr, rows.rows - first);
    for (int64_t i = 0; i < count; ++i) {
      kernels_.upcast_and_scale(rows.type,
                                get_element_ptr(rows.data, rows.type, (first + i) * rows.stride),
                                head_size, staged_rows_ + i * head_size, spec_.scale);
    }
    const int64_t begin = (rows.rows - first - count) / kPanelWidth * kPanelWidth;
    run_small_gemm(kernels_,
                   {.a = staged_rows_,
                    .lda = head_size,
                    .packed_b = packed_table_ + begin * head_size,
                    .packed_k = head_size,
                    .c = product + first * pitch + begin,
                    .ldc = pitch,
                    .m = count,
                    .k = head_size,
                    .n = last_row - first + column_count - begin,
                    .should_accumulate = false},
                   idle_prefetcher);
  }
  return {product + last_row, pitch - 1};
}

void DisentangledBias::add_to_scores(float* scores, int64_t stride, bool is_transposed,
                                     int first_query, int query_count, int key_count) const {
  Term aligned{by_query_.data + first_query * by_query_.stride, by_query_.stride};
  Term crossed{by_key_.data + first_query, by_key_.stride};
  int row_count = query_count, column_count = key_count;
  if (is_transposed) std::swap(aligned, crossed), std::swap(row_count, column_count);
  kernels_.transpose({crossed.data, ElementType::kF32, crossed.stride, column_count, row_count},
                     transposed_term_, stride);
  for (int row = 0; row < row_count; ++row) {
    float* __restrict row_scores = scores + row * stride;
    const float *first = aligned.data + row * aligned.stride,
                *second = transposed_term_ + row * stride;
    for (int i = 0; i < column_count; ++i) row_scores[i] += first[i] + second[i];
  }
}

}  // namespace onnxopt::cpu
