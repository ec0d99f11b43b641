// Builds one ISA's BlockKernels tables at compile time.
#include "cpu/microkernels/block_gemm.h"
#include "cpu/microkernels/block_input.h"

namespace onnxopt::cpu {

template <class Isa, class Ops, int kTileM>
consteval void add_block_tiles(BlockKernels& kernels) {
  kernels.gemm[kTileM] = BlockGemmTile<Isa, Ops, kTileM>::run;
  if constexpr (kTileM > 1) add_block_tiles<Isa, Ops, kTileM - 1>(kernels);
}

template <class Isa, class Ops>
constexpr BlockKernels kBlockKernels = []() consteval {
  BlockKernels kernels{};
  kernels.value_bytes = Ops::kValueBytes;
  kernels.has_residuals = Ops::kHasResiduals;
  constexpr int kMr = kBlockTileVectors<Isa> / Simd<Isa>::kVectorsPerPanel;
  kernels.mr = kMr;
  add_block_tiles<Isa, Ops, kMr>(kernels);
  kernels.convert_row = BlockInput<Isa, Ops>::convert_row;
  kernels.dequantize = dequantize_panel<Isa, Ops::kBits>;
  return kernels;
}();

// Products of two full bytes would saturate on x86, so 8-bit weights multiply int16 inputs.
template <class Isa, class DotProduct, int kBits>
using IntegerOpsFor =
    IntegerBlockOps<Isa, IntegerOps<Isa, DotProduct, kBits == 4 ? Format::kInt8 : Format::kInt16>,
                    kBits>;

template <class Isa, class Dot = typename DotProducts<Isa>::Default,
          class Vnni = typename DotProducts<Isa>::Vnni>
constexpr BlockKernelVariants kBlockKernelVariants{
    {&kBlockKernels<Isa, FloatBlockOps<Isa, 4>>, &kBlockKernels<Isa, FloatBlockOps<Isa, 8>>},
    {&kBlockKernels<Isa, IntegerOpsFor<Isa, Dot, 4>>,
     &kBlockKernels<Isa, IntegerOpsFor<Isa, Dot, 8>>},
    {&kBlockKernels<Isa, IntegerOpsFor<Isa, Vnni, 4>>,
     &kBlockKernels<Isa, IntegerOpsFor<Isa, Vnni, 8>>}};

template <>
const BlockKernelVariants& get_isa_table<BlockKernelVariants, kThisIsaId>() {
  return kBlockKernelVariants<ThisIsa>;
}

}  // namespace onnxopt::cpu
