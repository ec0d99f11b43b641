// Builds one ISA's BaseKernels table at compile time.
#include "cpu/microkernels/epilogue.h"
#include "cpu/microkernels/gemm.h"
#include "cpu/microkernels/pack.h"
#include "cpu/microkernels/row_kernels.h"
#include "cpu/microkernels/softmax.h"

namespace onnxopt::cpu {

template <class Isa>
int64_t run_fma_benchmark(int64_t iteration_count) {
  using V = Simd<Isa>;
  constexpr int kChainCount = 12;  // exceeds FMA latency times FMA ports, and fits 16 registers
  volatile float opaque = 0.5f;
  const typename V::Value half = V::splat(opaque);
  typename V::Value chains[kChainCount];
  ONNXOPT_UNROLL for (auto& chain : chains) chain = V::splat(opaque);
  for (int64_t iteration = 0; iteration < iteration_count; ++iteration) {
    ONNXOPT_UNROLL for (auto& chain : chains) {
      // An FMA with a lane operand can only overwrite its addend.
      if constexpr (V::kMultipliesByLane) {
        chain = Isa::multiply_add_lane(chain, half, 0, half);
      } else {
        chain = chain * half + half;
      }
    }
  }
  ONNXOPT_UNROLL for (int i = 1; i < kChainCount; ++i) chains[0] += chains[i];
  ONNXOPT_UNROLL for (int lane = 0; lane < V::kLanes; ++lane) opaque = chains[0][lane];
  return iteration_count * kChainCount * V::kLanes * 2;
}

template <class Isa, int kTileM, int kPanels, int kTileN>
consteval void add_tile(GemmMicrokernel (&by_type)[kElementTypeCount]) {
  using enum ElementType;
  constexpr int kUsedVectors = (kTileN + Isa::kLanes - 1) / Isa::kLanes;
  by_type[int(kF32)] = GemmTile<Isa, kF32, kTileM, kPanels, kUsedVectors>::run;
  by_type[int(kF16)] = GemmTile<Isa, kF16, kTileM, kPanels, kUsedVectors>::run;
  by_type[int(kBf16)] = GemmTile<Isa, kBf16, kTileM, kPanels, kUsedVectors>::run;
}

template <class Isa, int kTileM = 1, int kPanels = 1>
consteval void add_tiles(BaseKernels& kernels) {
  static_assert(kTileM <= kMaxMr && kPanels <= kMaxNrPanels,
                "the ISA's register tile must fit kMaxMr rows and kMaxNrPanels panels");
  kernels.nr_panels[kTileM] = kPanels;
  add_tile<Isa, kTileM, kPanels, kPanels * kPanelWidth>(kernels.gemm[kTileM][kPanels]);
  add_tile<Isa, kTileM, 1, kPanelWidth / 2>(kernels.gemm[kTileM][kHalfPanel]);
  if constexpr (kPanels < Isa::get_nr_panels(kTileM)) {
    add_tiles<Isa, kTileM, kPanels + 1>(kernels);
  } else if constexpr (kTileM < Isa::kMr) {
    add_tiles<Isa, kTileM + 1, 1>(kernels);
  }
}

template <class Isa>
consteval BaseKernels make_table() {
  BaseKernels kernels{};
  kernels.isa = kThisIsaId;
  kernels.lanes = Isa::kLanes;
  kernels.mr = Isa::kMr;
  add_tiles<Isa>(kernels);
  kernels.apply_epilogue = EpilogueKernel<Isa>::apply_epilogue;
  kernels.upcast = RowKernels<Isa>::upcast;
  kernels.downcast = RowKernels<Isa>::downcast;
  kernels.upcast_and_scale = RowKernels<Isa>::upcast_and_scale;
  kernels.scale_and_downcast = RowKernels<Isa>::scale_and_downcast;
  kernels.pack_rows = PackKernels<Isa>::pack_rows;
  kernels.pack_transposed = PackKernels<Isa>::pack_transposed;
  kernels.transpose = PackKernels<Isa>::transpose_matrix;
  kernels.accumulate = RowKernels<Isa>::accumulate;
  kernels.gemv = RowKernels<Isa>::gemv;
  kernels.gemv_transposed = RowKernels<Isa>::gemv_transposed;
  kernels.accumulate_max = RowKernels<Isa>::accumulate_max;
  kernels.normalize = RowKernels<Isa>::normalize;
  kernels.exponentiate_scores = SoftmaxKernel<Isa>::exponentiate_scores;
  kernels.run_fma_benchmark = run_fma_benchmark<Isa>;
  return kernels;
}

template <>
const BaseKernels& get_isa_table<BaseKernels, kThisIsaId>() {
  static constexpr BaseKernels kTable = make_table<ThisIsa>();
  return kTable;
}

}  // namespace onnxopt::cpu
