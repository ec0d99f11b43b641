// Builds one ISA's PairedKernels table.
#include "cpu/microkernels/paired_gemm.h"
#include "cpu/microkernels/paired_operands.h"

namespace onnxopt::cpu {

template <class Isa, int kTileM>
consteval void add_paired_tiles(PairedKernels& kernels) {
  kernels.gemm[kTileM] = PairedGemmTile<Isa, kTileM>::run;
  if constexpr (kTileM > 1) add_paired_tiles<Isa, kTileM - 1>(kernels);
}

template <class Isa>
consteval PairedKernels make_paired_table() {
  PairedKernels kernels{};
  if constexpr (requires { Isa::kPairedMr; }) {
    kernels.mr = Isa::kPairedMr;
    add_paired_tiles<Isa, Isa::kPairedMr>(kernels);
    kernels.scale_tile = PairedOperands<Isa>::scale_tile;
    kernels.analyze_panel = PairedOperands<Isa>::analyze_panel;
  }
  return kernels;
}

template <>
const PairedKernels& get_isa_table<PairedKernels, kThisIsaId>() {
  static constexpr PairedKernels kTable = make_paired_table<ThisIsa>();
  return kTable;
}

}  // namespace onnxopt::cpu
