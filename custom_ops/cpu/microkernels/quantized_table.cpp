// Builds one ISA's QuantizedKernels tables at compile time.
#include "cpu/microkernels/quantize.h"
#include "cpu/microkernels/quantized_gemm.h"

namespace onnxopt::cpu {

template <class Isa, class DotProduct, Format kFormat>
constexpr QuantizedKernels kQuantizedKernels = []() consteval {
  using IntOps = IntegerOps<Isa, DotProduct, kFormat>;
  QuantizedKernels kernels{};
  kernels.values_per_word = IntOps::kValuesPerWord;
  kernels.block_words = IntOps::kBlockWords;
  kernels.metadata_words = IntOps::kMetadataWords;
  for_each_tile_shape<Isa>([&]<int kTileM, int kPanels>() {
    kernels.gemm[kTileM][kPanels] = QuantizedGemmTile<Isa, IntOps, kTileM, kPanels>::run;
  });
  kernels.quantize_rows = Quantizer<Isa, IntOps>::quantize_rows;
  if constexpr (!IntOps::kIsInt8) {
    kernels.quantize_panels = Quantizer<Isa, IntOps>::quantize_panels;
    kernels.exponentiate_and_quantize = Quantizer<Isa, IntOps>::exponentiate_and_quantize;
    kernels.equalize_panels = Quantizer<Isa, IntOps>::equalize_panels;
  }
  return kernels;
}();

template <class Isa, class DotProduct = typename DotProducts<Isa>::Default,
          class VnniDotProduct = typename DotProducts<Isa>::Vnni>
constexpr QuantizedKernelVariants kQuantizedKernelVariants{
    {&kQuantizedKernels<Isa, DotProduct, Format::kInt16>,
     &kQuantizedKernels<Isa, VnniDotProduct, Format::kInt16>},
    {&kQuantizedKernels<Isa, DotProduct, Format::kInt8>,
     &kQuantizedKernels<Isa, VnniDotProduct, Format::kInt8>}};

template <>
const QuantizedKernelVariants& get_isa_table<QuantizedKernelVariants, kThisIsaId>() {
  return kQuantizedKernelVariants<ThisIsa>;
}

}  // namespace onnxopt::cpu
