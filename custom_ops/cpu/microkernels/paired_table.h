// The microkernels of the paired float32 GEMM, which moves a quarter of the multiplications to the
// CPU's adders with Winograd's inner-product identity (1968):
//
//   a0 * b0 + a1 * b1 = (a0 + b1) * (b0 + a1) - a0 * a1 - b0 * b1
//
// The sums of a0 * a1 depend only on the row, and those of b0 * b1 only on the column. Adding
// elements of A to elements of B is accurate only if they have similar magnitudes, so rows are
// scaled to the weight's RMS, and rows or panels for which that does not suffice are rejected.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

// K, and each segment of it, is a multiple of this. Of a period's four pairs, each half of a panel
// takes two through the identity, and two through plain FMAs.
inline constexpr int kPairPeriod = 8;

// A scaled tile has its values as [period][row][kPairPeriod], and then these terms.
struct PairedTileTerms {
  bool is_accepted;  // otherwise the rest of the tile is unspecified
  struct Row {
    float inverse_scale;
    float products[2];  // the sum of a0 * a1, for each half of a panel
  } rows[kMaxMr];
};

struct PairedPanelTerms {
  float products[kPanelWidth];  // the sum of b0 * b1, for each column
  float min_rms, max_rms;       // over the columns; min_rms is 0 for a rejected panel
};

struct PairedKernels {
  int mr;  // 0 if the ISA has no paired GEMM
  // By row count, for one whole panel. Takes a scaled tile as GemmArgs::a, and `products` as
  // b_scales.
  GemmMicrokernel gemm[kMaxMr + 1];
  // Reads the rows that the GemmArgs' `a` or `indirection` describe.
  void (*scale_tile)(const GemmArgs&, int rows, float weight_rms, float* dst);
  PairedPanelTerms (*analyze_panel)(const float* panel, int64_t k_size);
};

// Returns null if this CPU gains nothing from the paired GEMM, or ONNXOPT_CPU_PAIRED_GEMM is 0.
const PairedKernels* select_paired_kernels();

}  // namespace onnxopt::cpu
