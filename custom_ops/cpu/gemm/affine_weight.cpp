#include "cpu/gemm/affine_weight.h"

#include <cmath>
#include <cstring>

#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kInt16Max = 32767;
constexpr int kHalfCount = 2 * kPanelWidth;  // of a panel's block
constexpr int kLimitArrayCount = 3;

// The largest squared norms of a block's halves, quads and pairs.
struct SquaredNorms {
  int32_t half, quad, pair;
};

struct BlockStatistics {
  AffineBlockSums sums;
  // Of only the positive or only the negative weights, which suffice for a nonnegative input.
  SquaredNorms one_sided_norms;
  int32_t half_squared_norm, pair_magnitude;  // the largest of each
};

BlockStatistics compute_statistics(const int8_t* stored, int word_count) {
  int8_t values[kAffineBlockWords][kHalfCount][2] = {};
  std::memcpy(values, stored, word_count * sizeof values[0]);
  // Floats hold these integers exactly, and the baseline ISA has their vector maximum.
  float sums[kHalfCount] = {}, halves[2][kHalfCount] = {}, quads[kHalfCount] = {},
        pairs[kHalfCount] = {}, magnitudes[kHalfCount] = {};
  const auto max = [](float a, float b) { return a > b ? a : b; };
  for (int word = 0; word < kAffineBlockWords / 2; ++word) {
    for (int i = 0; i < kHalfCount; ++i) {
      const float a = values[word][i][0], b = values[word][i][1];
      const float c = values[word + kAffineBlockWords / 2][i][0],
                  d = values[word + kAffineBlockWords / 2][i][1];
      sums[i] += a + b + c + d;
      // A pair of mixed signs cannot saturate, and its sum is at most 128 in magnitude.
      magnitudes[i] = max(magnitudes[i], max(std::abs(a + b), std::abs(c + d)));
      for (int side = 0; side < 2; ++side) {
        const auto square = [=](float x) { return x * (x + (side ? 1 : -1) * std::abs(x)) / 2; };
        const float first = square(a) + square(b), second = square(c) + square(d);
        halves[side][i] += first + second;
        quads[i] = max(quads[i], first + second);
        pairs[i] = max(pairs[i], max(first, second));
      }
    }
  }
  BlockStatistics statistics{};
  const auto update = [](int32_t& maximum, float x) { maximum = std::max(maximum, int32_t(x)); };
  for (int i = 0; i < kHalfCount; ++i) {
    statistics.sums.halves[i / 2][i % 2] = sums[i];
    update(statistics.half_squared_norm, halves[0][i] + halves[1][i]);
    update(statistics.one_sided_norms.half, max(halves[0][i], halves[1][i]));
    update(statistics.one_sided_norms.quad, quads[i]);
    update(statistics.one_sided_norms.pair, pairs[i]);
    update(statistics.pair_magnitude, magnitudes[i]);
  }
  return statistics;
}

// By Cauchy-Schwarz, a dot product fits 16 bits if the product of its operands' norms does.
// Returns the limits for a zero point of 0, those for any other, and the pair limit of the former.
std::array<uint32_t, kLimitArrayCount> compute_limits(const BlockStatistics& statistics) {
  const auto divide = [](int32_t dividend, int32_t divisor) {
    return std::min<uint32_t>(dividend / std::max(divisor, 1), kMaxBound - 1);
  };
  constexpr int32_t kMaxProduct = kInt16Max * kInt16Max / kSquaredNormUnit;
  const auto [half, quad, pair] = statistics.one_sided_norms;
  return {divide(kMaxProduct, half) | divide(kMaxProduct, quad) << 16,
          divide(kMaxProduct, statistics.half_squared_norm) |
              divide(kInt16Max, statistics.pair_magnitude) << 16,
          divide(kMaxProduct, pair) << 16};
}

}  // namespace

AffineWeight::AffineWeight(const Arena& arena, const QuantizedWeight& weight, float input_scale,
                           int input_zero_point)
    : weight_(weight), input_scale_(input_scale), input_zero_point_(input_zero_point) {
  const QuantizedLayout& layout = weight.layout;
  block_count_ =
      kernels_.metadata_words ? layout.taps * kernels_.count_blocks(layout.words_per_tap()) : 0;
  const bool has_block_sums = input_scale == 0 || input_zero_point != 0;
  constexpr int64_t kHeaderWords = sizeof(AffinePanelHeader) / kWordBytes;
  const int64_t sums_word =
      round_up_to_panel(kHeaderWords + kLimitArrayCount * block_count_ + kAffineCheckedBlocks);
  table_words_ = sums_word + has_block_sums * block_count_ * sizeof(AffineBlockSums) / kWordBytes;
  AffinePanelHeader header{};
  header.has_zero_points = weight.zero_points != nullptr;
  header.limit_offsets[0] = kHeaderWords * kWordBytes;
  header.limit_offsets[1] = (kHeaderWords + block_count_) * kWordBytes;
  header.pair_limit_distance = 2 * block_count_ * kWordBytes;
  header.sums_offset = sums_word * kWordBytes;
  tables_ = arena.allocate(layout.panel_count() * table_words_ * kWordBytes);
  for (int64_t panel = 0; panel < layout.panel_count(); ++panel)
    fill_table(panel, header, has_block_sums);
}

void AffineWeight::fill_table(int64_t panel, AffinePanelHeader header, bool has_block_sums) {
  constexpr int kWordStride = kPanelWidth * kWordBytes;
  const QuantizedLayout& layout = weight_.layout;
  const int8_t* values =
      static_cast<const int8_t*>(weight_.values) + panel * layout.words_per_column() * kWordStride;
  char* const table = static_cast<char*>(tables_.get()) + panel * table_words_ * kWordBytes;
  std::memset(table, 0, table_words_ * kWordBytes);
  std::copy_n(weight_.scales + panel * kPanelWidth, kPanelWidth, header.scales);
  for (int i = 0; weight_.zero_points && i < kPanelWidth; ++i) {
    header.zero_points[i] = weight_.zero_points[panel * kPanelWidth + i] - kInt8Offset;
  }
  for (int64_t tap = 0, block = 0; tap < layout.taps; ++tap) {
    for (int64_t words = layout.words_per_tap(); words > 0; words -= kAffineBlockWords, ++block) {
      const int word_count = std::min<int64_t>(words, kAffineBlockWords);
      const BlockStatistics statistics = compute_statistics(values, word_count);
      values += word_count * kWordStride;
      for (int i = 0; i < kPanelWidth; ++i) {
        header.column_sums[i] += statistics.sums.halves[i][0] + statistics.sums.halves[i][1];
      }
      if (!block_count_) continue;
      const std::array limits = compute_limits(statistics);
      for (int i = 0; i < kLimitArrayCount; ++i) {
        std::memcpy(table + header.limit_offsets[0] + (i * block_count_ + block) * kWordBytes,
                    &limits[i], kWordBytes);
      }
      if (!has_block_sums) continue;
      std::memcpy(table + header.sums_offset + block * sizeof statistics.sums, &statistics.sums,
                  sizeof statistics.sums);
    }
  }
  std::memcpy(table, &header, sizeof header);
}

PackedWeight AffineWeight::get_packed_weight(int64_t columns, int interleave_count) const {
  const PanelScales tables{&kernels_, static_cast<const float*>(tables_.get()),
                           table_words_ / kPanelWidth, true};
  return {weight_.values, ElementType::kF32, weight_.layout.words_per_column(),
          columns,        interleave_count,  tables};
}

AffineInput AffineWeight::get_input_parameters(const RunContext& context, const float* input,
                                               int64_t count) const {
  const float needs_row_sums = weight_.zero_points != nullptr;
  if (input_scale_ > 0) return {{input_scale_, float(input_zero_point_), needs_row_sums}};

  ValueRange ranges[kTargetTaskCount], range{};
  const EvenPartition parts =
      partition_evenly(count, std::max(2 * kElementsPerTask, ceil_div(count, kTargetTaskCount)));
  parallel_for(context, parts.part_count(), [&](int64_t part) {
    ranges[part] = kernels_.find_range(input + parts.begin(part), parts.size(part));
  });
  for (const ValueRange& part : std::span(ranges, parts.part_count())) {
    range = {std::min(range.min, part.min), std::max(range.max, part.max)};
  }
  const float scale = range.max == range.min ? 1 : (range.max - range.min) / kUint8Max;
  // An infinite range gives a NaN here, which fmax replaces.
  const float zero_point = std::fmin(std::fmax(-range.min / scale, 0.f), float{kUint8Max});
  return {{scale, std::nearbyint(zero_point), needs_row_sums}};
}

}  // namespace onnxopt::cpu
