#include "cpu/norm/short_rows.h"

#include <cmath>
#include <numeric>

#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kMaxSoftmaxWidth = 256, kMaxL2Width = 15;
constexpr int64_t kMinPaddedWidth = 12;  // a shorter softmax row would be mostly padding
constexpr int64_t kBlockElements = 4096;

class ShortRowNorm : public Kernel<NormCall> {
 public:
  explicit ShortRowNorm(const NormSpec& spec) : spec_(spec), kernels_(select_base_kernels()) {}

  void run(const RunContext& context, const NormCall& call) const override {
    const int64_t width = spec_.features;
    const bool is_padded = spec_.kind == NormKind::kSoftmax && width >= kMinPaddedWidth;
    const int64_t block_rows = kBlockElements / (is_padded ? round_up_to_panel(width) : width);
    const ElementType input_type = spec_.terms[0].element_type;
    parallel_for_ranges(context, call.rows, 2 * block_rows, [&](int64_t row, int64_t end) {
      alignas(kCacheLineBytes) float values[kBlockElements];
      for (; row < end; row += block_rows) {
        const int64_t row_count = std::min(block_rows, end - row), count = row_count * width;
        const void* input = get_element_ptr(call.terms[0].data, input_type, row * width);
        void* output = get_element_ptr(call.output, spec_.output_type, row * width);
        if (is_padded) {
          compute_padded_softmax(input, row_count, values, output);
          continue;
        }
        kernels_.upcast(input_type, input, count, values);
        spec_.kind == NormKind::kSoftmax ? apply_softmax(values, count) : apply_l2(values, count);
        kernels_.downcast(spec_.output_type, values, count, output);
      }
    });
  }

 private:
  // As attention does it, so that several rows share each horizontal reduction.
  void compute_padded_softmax(const void* input, int row_count, float* values, void* output) const {
    const int64_t width = spec_.features, stride = round_up_to_panel(width);
    const ElementType input_type = spec_.terms[0].element_type;
    float maxima[kBlockElements / kPanelWidth], sums[kBlockElements / kPanelWidth];
    std::fill_n(maxima, row_count, -INFINITY);
    for (int row = 0; row < row_count; ++row) {
      std::fill_n(values + (row + 1) * stride - kPanelWidth, kPanelWidth, -INFINITY);
      kernels_.upcast(input_type, get_element_ptr(input, input_type, row * width), width,
                      values + row * stride);
    }
    kernels_.exponentiate_scores(values, row_count, stride, maxima, sums);
    for (int row = 0; row < row_count; ++row) {
      kernels_.scale_and_downcast(spec_.output_type, values + row * stride, width,
                                  get_element_ptr(output, spec_.output_type, row * width),
                                  1 / sums[row]);
    }
  }

  // The whole block is exponentiated as one row, whose maximum is 0.
  void apply_softmax(float* values, int64_t count) const {
    const int64_t width = spec_.features;
    for (float* row = values; row < values + count; row += width) {
      float maximum = row[0];
      for (int64_t i = 1; i < width; ++i) maximum = std::max(maximum, row[i]);
      bool has_nan = false;
      for (int64_t i = 0; i < width; ++i) has_nan |= std::isnan(row[i] -= maximum);
      // The row then sums to 0 and becomes NaN, without affecting the others.
      if (has_nan) std::fill_n(row, width, -INFINITY);
    }
    std::fill(values + count, values + round_up_to_panel(count), -INFINITY);
    float maximum = 0, sum;
    kernels_.exponentiate_scores(values, 1, round_up_to_panel(count), &maximum, &sum);
    for (float* row = values; row < values + count; row += width) {
      scale_row(row, 1 / std::reduce(row, row + width));
    }
  }

  void apply_l2(float* values, int64_t count) const {
    for (float* row = values; row < values + count; row += spec_.features) {
      const float norm = std::sqrt(std::inner_product(row, row + spec_.features, row, 0.f));
      scale_row(row, 1 / std::max(norm, spec_.epsilon));
    }
  }

  void scale_row(float* row, float factor) const {
    for (int64_t i = 0, width = spec_.features; i < width; ++i) row[i] *= factor;
  }

  NormSpec spec_;
  const BaseKernels& kernels_;
};

}  // namespace

bool has_short_rows(const NormSpec& spec) {
  const bool is_plain = spec.terms.size() == 1 && spec.terms[0].kind == TermKind::kTensor &&
                        !spec.has_scale && !spec.has_bias && !spec.outputs_sum;
  return is_plain && ((spec.kind == NormKind::kSoftmax && spec.features <= kMaxSoftmaxWidth) ||
                      (spec.kind == NormKind::kL2 && spec.features <= kMaxL2Width));
}

KernelPtr<NormSpec> make_short_row_norm(const NormSpec& spec) {
  return std::make_unique<ShortRowNorm>(spec);
}

}  // namespace onnxopt::cpu
