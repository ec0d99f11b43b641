// The LSTM's microkernels. The table exists once per ISA.
#pragma once

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

inline constexpr int kMaxCellGroups = 64;  // max of rows * groups in one update_cells call

// One time step, for `rows` sequences and `groups` groups of kPanelWidth hidden units.
struct CellUpdateArgs {
  float* gates;  // pre-activations, rows x groups x gates x kPanelWidth; overwritten
  int rows, groups;
  float* state;  // an LSTM's cell state, updated in place, or a GRU's previous hidden state
  float* hidden;
  int64_t state_stride;
  // A GRU's `gates` hold only the hidden state's terms, and these are the input's.
  const float* projected;
  int64_t projected_stride;
};

struct LstmKernels {
  void (*update_cells[2])(const CellUpdateArgs&);  // indexed by CellType
  // Indexed by weight type: a GEMM tile of one row and kLstmGates panels. Adds `partial_sums`, and
  // ignores the epilogue.
  GemmMicrokernel gemv_gates[kElementTypeCount];
};

}  // namespace onnxopt::cpu
