// Builds one ISA's LstmKernels table: the cell update, and the recurrent GEMV for batch size 1.
#include "cpu/microkernels/lstm_table.h"
#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

// The gates are still in the L1 cache. Separate passes let each activation interleave many vectors.
template <class Isa>
class CellUpdate {
 public:
  static void update_lstm(const CellUpdateArgs& args) {
    constexpr int kInput = 0, kOutput = kPanelWidth, kForget = 2 * kPanelWidth,
                  kCandidate = 3 * kPanelWidth;
    TanhBuffer buffer;
    for_each_group<kLstmGates>(args, buffer, [](const Group& group) {
      using Gates = Vectors<3>;
      epilogue::Ops<Gates>::sigmoid(Gates::load(group.gates)).store(group.gates);
      Panel::load(group.gates + kCandidate).store(group.tanh_slot);
    });
    apply_tanh(args, buffer);
    for_each_group<kLstmGates>(args, buffer, [](const Group& group) {
      const Panel cell = Panel::load(group.gates + kForget) * Panel::load(group.state) +
                         Panel::load(group.gates + kInput) * Panel::load(group.tanh_slot);
      cell.store(group.state);
      cell.store(group.tanh_slot);
    });
    apply_tanh(args, buffer);
    for_each_group<kLstmGates>(args, buffer, [](const Group& group) {
      (Panel::load(group.gates + kOutput) * Panel::load(group.tanh_slot)).store(group.hidden);
    });
  }

  static void update_gru(const CellUpdateArgs& args) {
    constexpr int kUpdate = 0, kReset = kPanelWidth, kCandidate = 2 * kPanelWidth;
    TanhBuffer buffer;
    for_each_group<kGruGates>(args, buffer, [](const Group& group) {
      using Gates = Vectors<2>;
      epilogue::Ops<Gates>::sigmoid(Gates::load(group.gates) + Gates::load(group.projected))
          .store(group.gates);
      (Panel::load(group.gates + kReset) * Panel::load(group.gates + kCandidate) +
       Panel::load(group.projected + kCandidate))
          .store(group.tanh_slot);
    });
    apply_tanh(args, buffer);
    for_each_group<kGruGates>(args, buffer, [](const Group& group) {
      const Panel update = Panel::load(group.gates + kUpdate),
                  candidate = Panel::load(group.tanh_slot);
      (update * (Panel::load(group.state) - candidate) + candidate).store(group.hidden);
    });
  }

 private:
  template <int kPanels>
  using Vectors = VectorArray<Isa, kPanels * Simd<Isa>::kVectorsPerPanel>;
  using Panel = Vectors<1>;

  struct TanhBuffer {
    alignas(kCacheLineBytes) float values[kMaxCellGroups * kPanelWidth + kEpiloguePadding];
  };

  // The data of kPanelWidth hidden units of one sequence.
  struct Group {
    float *gates, *tanh_slot, *state, *hidden;
    const float* projected;
  };

  static void apply_tanh(const CellUpdateArgs& args, TanhBuffer& buffer) {
    using TanhVectors = VectorArray<Isa, 4>;
    TanhVectors::template map_in_place<epilogue::Ops<TanhVectors>::tanh>(
        buffer.values, args.rows * args.groups * kPanelWidth);
  }

  template <int kGates>
  ONNXOPT_INLINE static void for_each_group(const CellUpdateArgs args, TanhBuffer& buffer,
                                            auto visit) {
    float *gates = args.gates, *tanh_slot = buffer.values;
    for (int row = 0; row < args.rows; ++row) {
      for (int group = 0; group < args.groups; ++group) {
        const int64_t unit = row * args.state_stride + group * kPanelWidth;
        visit(Group{gates, tanh_slot, args.state + unit, args.hidden + unit,
                    args.projected + row * args.projected_stride + group * kGates * kPanelWidth});
        gates += kGates * kPanelWidth;
        tanh_slot += kPanelWidth;
      }
    }
  }
};

// L2 bandwidth limits this kernel, so it omits GemmTile's extra loads.
template <class Isa, ElementType kWeightType>
void gemv_gates(const GemmArgs& args) {
  using V = Simd<Isa>;
  constexpr int kVectorCount = kLstmGates * V::kVectorsPerPanel,
                kVectorBytes = V::kLanes * kSizeOf<kWeightType>;
  constexpr int kPrefetchDistance = 4 * kCacheLineBytes;
  typename V::Value acc[kVectorCount] = {};
  const char* b_row = args.b;
  const int64_t panel_bytes = args.panel_bytes;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < args.k_size; ++k) {
    const typename V::Value a_value = V::splat(args.a[k]);
    ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
      const char* weights =
          b_row + i / V::kVectorsPerPanel * panel_bytes + i % V::kVectorsPerPanel * kVectorBytes;
      if (i % V::kVectorsPerPanel == 0 && kWeightType == ElementType::kF32) {
        __builtin_prefetch(weights + kPrefetchDistance);
      }
      acc[i] += a_value * V::template load<kWeightType>(weights);
    }
    b_row += V::kVectorsPerPanel * kVectorBytes;
  }
  ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
    V::store(args.c + i * V::kLanes, acc[i] + V::load(args.partial_sums.data + i * V::kLanes));
  }
}

template <>
const LstmKernels& get_isa_table<LstmKernels, kThisIsaId>() {
  using enum ElementType;
  static constexpr LstmKernels kTable{
      {CellUpdate<ThisIsa>::update_lstm, CellUpdate<ThisIsa>::update_gru},
      {gemv_gates<ThisIsa, kF32>, gemv_gates<ThisIsa, kF16>, gemv_gates<ThisIsa, kBf16>}};
  return kTable;
}

}  // namespace onnxopt::cpu
