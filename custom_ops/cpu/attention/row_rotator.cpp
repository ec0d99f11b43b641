// The rotation is bound by memory, so the compiler's baseline vectorization suffices.
#include "cpu/attention/row_rotator.h"

#include <cmath>
#include <numeric>

namespace onnxopt::cpu {
namespace {

// Staging rows of head_size floats.
enum StagingRow { kCos, kSin, kInput, kNormalized, kOutput, kStagingRowCount };

// Pair i starts at `x[i * kStep]`. Its two columns have the table indices `i * kTableStep` and
// `i * kTableStep + table_distance`.
template <int kStep, int kTableStep>
void rotate_pairs(const float* __restrict x, const float* __restrict cos,
                  const float* __restrict sin, float* __restrict y, int64_t pair_count,
                  int64_t table_distance) {
  const int64_t distance = kStep == 2 ? 1 : pair_count;
  if constexpr (kTableStep == 2) table_distance = 1;
  for (int64_t i = 0; i < pair_count; ++i) {
    const float a = x[i * kStep], b = x[i * kStep + distance];
    const int64_t first = i * kTableStep, second = first + table_distance;
    y[i * kStep] = a * cos[first] - b * sin[first];
    y[i * kStep + distance] = b * cos[second] + a * sin[second];
  }
}

void normalize_head(const float* __restrict x, const float* __restrict scale, float* __restrict y,
                    int64_t size, float epsilon) {
  float sums[kHeadAlignment] = {};  // independent, so that the loop vectorizes
  for (int64_t i = 0; i < size; i += kHeadAlignment) {
    for (int lane = 0; lane < kHeadAlignment; ++lane) sums[lane] += x[i + lane] * x[i + lane];
  }
  const float sum = std::accumulate(sums, sums + kHeadAlignment, 0.f);
  const float inverse_rms = 1 / std::sqrt(sum / size + epsilon);
  for (int64_t i = 0; i < size; ++i) y[i] = x[i] * inverse_rms * scale[i];
}

bool needs_staging(const RotarySpec& spec) {
  return spec.has_norm || spec.input_type != ElementType::kF32 ||
         spec.table_type != ElementType::kF32 || spec.output_type != ElementType::kF32;
}

}  // namespace

RowRotator::RowRotator(const RotarySpec& spec, const BaseKernels& kernels, const float* scale,
                       const RunContext& context, const Arena& arena)
    : spec_(spec),
      kernels_(kernels),
      scale_(scale),
      workspace_(context, arena, needs_staging(spec) ? kStagingRowCount * spec.head_size : 0) {}

void RowRotator::rotate(const void* input, const void* cos, const void* sin, void* output,
                        int64_t head_stride) const {
  const int64_t head_size = spec_.head_size, pair_count = spec_.rotary_size / 2;
  const auto get_staging = [&](StagingRow row) { return workspace_.data() + row * head_size; };
  const auto load = [&](ElementType type, const void* values, int64_t count, StagingRow row) {
    if (type == ElementType::kF32) return static_cast<const float*>(values);
    kernels_.upcast(type, values, count, get_staging(row));
    return static_cast<const float*>(get_staging(row));
  };
  const float* cos_values = load(spec_.table_type, cos, spec_.table_width(), kCos);
  const float* sin_values = load(spec_.table_type, sin, spec_.table_width(), kSin);
  const auto rotate_head = !spec_.is_interleaved   ? rotate_pairs<1, 1>
                           : spec_.has_half_tables ? rotate_pairs<2, 1>
                                                   : rotate_pairs<2, 2>;
  const bool is_output_staged = spec_.output_type != ElementType::kF32;
  for (int64_t head = 0; head < spec_.heads; ++head) {
    const float* x =
        load(spec_.input_type, get_element_ptr(input, spec_.input_type, head * head_size),
             head_size, kInput);
    if (spec_.has_norm) {
      normalize_head(x, scale_ + head * head_size, get_staging(kNormalized), head_size,
                     spec_.epsilon);
      x = get_staging(kNormalized);
    }
    void* head_output = get_element_ptr(output, spec_.output_type, head * head_stride);
    float* y = is_output_staged ? get_staging(kOutput) : static_cast<float*>(head_output);
    rotate_head(x, cos_values, sin_values, y, pair_count, spec_.has_half_tables ? 0 : pair_count);
    std::copy(x + spec_.rotary_size, x + head_size, y + spec_.rotary_size);
    if (is_output_staged) kernels_.downcast(spec_.output_type, y, head_size, head_output);
  }
}

}  // namespace onnxopt::cpu
