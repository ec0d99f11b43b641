#include "cpu/gemm/paired_weight.h"

#include <cmath>

#include "cpu/gemm/gemm.h"

namespace onnxopt::cpu {
namespace {

// In a smaller weight, scaling the rows and correcting the tiles costs what the pairs save.
constexpr int64_t kMinK = 96, kMinColumns = 128;
// A column's error grows with the ratio of its RMS and the rows', in either direction.
constexpr float kMaxRmsRatio = 8;

}  // namespace

std::unique_ptr<PairedWeight> PairedWeight::create(const PackedWeight& weight,
                                                   int64_t segment_count) {
  const PairedKernels* kernels = select_paired_kernels();
  const bool is_float32 =
      weight.type == ElementType::kF32 && !weight.scales.kernels && !weight.blocks.panels;
  if (!kernels || !is_float32 || weight.k_size < kMinK || weight.columns < kMinColumns) return {};
  const int64_t block_k = select_block_k(weight, segment_count);
  const int64_t segment_length = weight.k_size / std::max<int64_t>(segment_count, 1);
  if (segment_length % kPairPeriod || (segment_count && block_k < segment_length)) return {};

  auto paired = std::make_unique<PairedWeight>();
  paired->kernels_ = kernels;
  paired->data_ = static_cast<const float*>(weight.data);
  paired->k_size_ = weight.k_size;
  paired->block_k_ = block_k;
  std::vector<float> midpoints;
  for (int64_t panel = 0; panel < weight.interleave_count * weight.panel_count(); ++panel) {
    for (int64_t k = 0; k < weight.k_size; k += block_k) {
      const PairedPanelTerms& terms = paired->terms_.emplace_back(
          kernels->analyze_panel(paired->data_ + (panel * weight.k_size + k) * kPanelWidth,
                                 std::min(block_k, weight.k_size - k)));
      if (terms.min_rms > 0) midpoints.push_back(std::sqrt(terms.min_rms * terms.max_rms));
    }
  }
  if (midpoints.empty()) return {};
  const auto median = midpoints.begin() + midpoints.size() / 2;
  std::ranges::nth_element(midpoints, median);
  paired->rms_ = *median;
  const size_t accepted_count = std::ranges::count_if(
      paired->terms_, [&](const PairedPanelTerms& terms) { return paired->is_accepted(terms); });
  return 2 * accepted_count > paired->terms_.size() ? std::move(paired) : nullptr;
}

const float* PairedWeight::find_products(const char* block) const {
  const int64_t row = (reinterpret_cast<const float*>(block) - data_) / kPanelWidth;
  const PairedPanelTerms& terms =
      terms_[row / k_size_ * ceil_div(k_size_, block_k_) + row % k_size_ / block_k_];
  return is_accepted(terms) ? terms.products : nullptr;
}

bool PairedWeight::is_accepted(const PairedPanelTerms& terms) const {
  return terms.min_rms * kMaxRmsRatio >= rms_ && terms.max_rms <= kMaxRmsRatio * rms_;
}

}  // namespace onnxopt::cpu
