// Builds one ISA's AffineKernels tables at compile time.
#include "cpu/microkernels/affine_gemm.h"
#include "cpu/microkernels/affine_input.h"
#include "cpu/microkernels/affine_strip.h"

namespace onnxopt::cpu {

template <class Isa, class DotProduct>
constexpr AffineKernels kAffineKernels = []() consteval {
  constexpr bool kHasBounds = AffineOps<Isa, DotProduct>::kAccumulatesHalves;
  AffineKernels kernels{};
  kernels.values_per_word = kWordBytes;
  kernels.block_words = kAffineBlockWords;
  kernels.metadata_words = kHasBounds;
  kernels.header_words = sizeof(AffineRowHeader) / kWordBytes;
  for_each_tile_shape<Isa>([&]<int kTileM, int kPanels>() {
    kernels.gemm[kTileM][kPanels] = AffineGemmTile<Isa, DotProduct, kTileM, kPanels>::run;
  });
  kernels.run_strip = AffineStrip<Isa, DotProduct>::run;
  kernels.quantize_rows = AffineQuantizer<Isa, kHasBounds>::quantize_rows;
  kernels.find_range = AffineQuantizer<Isa, kHasBounds>::find_range;
  return kernels;
}();

template <>
const AffineKernelVariants& get_isa_table<AffineKernelVariants, kThisIsaId>() {
  static constexpr AffineKernelVariants kVariants{
      {&kAffineKernels<ThisIsa, DotProducts<ThisIsa>::Default>,
       &kAffineKernels<ThisIsa, DotProducts<ThisIsa>::Vnni>}};
  return kVariants;
}

}  // namespace onnxopt::cpu
