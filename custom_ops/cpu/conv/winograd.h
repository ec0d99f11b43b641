// Winograd convolution for 3x3 filters with stride 1, with up to 4 times fewer multiplications.
#pragma once

#include <mutex>

#include "cpu/conv/winograd_tiles.h"
#include "cpu/microkernels/affine_table.h"
#include "library/ops/conv.h"

namespace onnxopt::cpu {

class Winograd {
 public:
  static bool is_applicable(const ConvSpec& spec);

  Winograd(const ConvResources& resources, const PackedWeight& weight, const ConvSpec& spec);

  // Returns false if the direct convolution must run, because it is faster at this size or because
  // a result was not finite. The transforms spread such a value over its tile, and turn an infinity
  // into NaNs.
  bool run(const RunContext& context, const NhwcTensor& input, const Epilogue& epilogue) const;
  // For Format::kAffine8, where the results are those of the direct convolution.
  bool run_affine(const RunContext& context, const NhwcTensor& input, const AffineInput& parameters,
                  const Epilogue& epilogue) const;

 private:
  struct Config {
    int variant;  // index into kWinogradTileSizes
    Format format;
  };

  // The best config depends on a run's sizes, so the first run that needs a weight transforms it.
  struct CachedWeight {
    std::once_flag once;
    Buffer values;
    WinogradWeight weight;
  };

  std::optional<Config> select_config(const NhwcSizes& sizes) const;
  const WinogradWeight& get_weight(const RunContext& context, Config config) const;
  void transform_affine_weight(const RunContext& context, int variant, CachedWeight& result) const;
  std::vector<float> load_filter_panel(int64_t panel, bool should_undo_smoothing) const;
  void transform_weight(const RunContext& context, Config config, CachedWeight& result) const;

  const ConvResources& resources_;
  PackedWeight weight_;
  const ConvSpec& spec_;
  std::vector<float> zeros_;
  const AffineWinogradKernels* affine_kernels_ = select_affine_winograd_kernels();
  int64_t max_affine_sum_;                                         // in magnitude, for any input
  mutable CachedWeight cached_weights_[kWinogradVariantCount][2];  // float32 and int16
};

}  // namespace onnxopt::cpu
