// What the paired GEMM needs to know about a float32 weight, which it reads in place.
#pragma once

#include <memory>
#include <vector>

#include "cpu/microkernels/paired_table.h"

namespace onnxopt::cpu {

struct PackedWeight;

class PairedWeight {
 public:
  // Returns null if the paired GEMM would not be faster, or rejects most of the weight.
  // `segment_count` is that of an indirect input, or 0.
  static std::unique_ptr<PairedWeight> create(const PackedWeight& weight, int64_t segment_count);

  const PairedKernels& kernels() const { return *kernels_; }
  int64_t block_k() const { return block_k_; }
  float rms() const { return rms_; }
  // Returns the products of the K block of one panel that starts at `block`, or null if rejected.
  const float* find_products(const char* block) const;

 private:
  bool is_accepted(const PairedPanelTerms& terms) const;

  const PairedKernels* kernels_;
  const float* data_;
  int64_t k_size_, block_k_;
  float rms_;
  std::vector<PairedPanelTerms> terms_;  // by stored panel and K block
};

}  // namespace onnxopt::cpu
