// Builds one ISA's ConvKernels table.
#include "cpu/microkernels/depthwise.h"
#include "cpu/microkernels/unrolled_depthwise.h"
#include "cpu/microkernels/winograd.h"

namespace onnxopt::cpu {

template <class Isa>
void reduce_rows(Reduction reduction, const MatrixView& matrix, float scale, float* dst) {
  if (reduction == Reduction::kMax) {
    return Reducer<Isa, Reduction::kMax>::reduce_rows(matrix, scale, dst);
  }
  Reducer<Isa, Reduction::kSum>::reduce_rows(matrix, scale, dst);
}

template <class Isa>
void lerp(const float* first, const float* second, float fraction, int64_t count, float* dst) {
  using V = Simd<Isa>;
  int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) {
    V::store(dst + i, V::load(first + i) * (1 - fraction) + V::load(second + i) * fraction);
  }
  for (; i < count; ++i) dst[i] = first[i] * (1 - fraction) + second[i] * fraction;
}

template <>
const ConvKernels& get_isa_table<ConvKernels, kThisIsaId>() {
  static constexpr ConvKernels kTable{
      .depthwise_tile_width = kDepthwiseTileWidth<ThisIsa>,
      .depthwise = {DepthwiseKernel<ThisIsa, Reduction::kWeightedSum>::run,
                    DepthwiseKernel<ThisIsa, Reduction::kSum>::run,
                    DepthwiseKernel<ThisIsa, Reduction::kMax>::run},
      .unrolled_depthwise = {UnrolledDepthwiseKernel<ThisIsa, 0>::run,
                             UnrolledDepthwiseKernel<ThisIsa, 1>::run,
                             UnrolledDepthwiseKernel<ThisIsa, 2>::run,
                             UnrolledDepthwiseKernel<ThisIsa, 3>::run},
      .reduce_rows = reduce_rows<ThisIsa>,
      .lerp = lerp<ThisIsa>,
      .winograd = {WinogradTransforms<ThisIsa, 0>::kKernels,
                   WinogradTransforms<ThisIsa, 1>::kKernels},
  };
  return kTable;
}

}  // namespace onnxopt::cpu
