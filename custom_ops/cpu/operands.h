// Converts a run's inputs and epilogue operands to the form that microkernels take.
#pragma once

#include "cpu/microkernels/base_table.h"
#include "cpu/parallel.h"
#include "library/band.h"

namespace onnxopt::cpu {

// Maps element `index` of a broadcast tensor to its index in the source tensor.
int64_t get_source_index(const std::optional<StridedLayout>& broadcast, int64_t index);

// A float32 view of `values`: in place, or upcast into workspace memory. data() is null if `values`
// is.
class UpcastBuffer {
 public:
  UpcastBuffer(const RunContext& context, const Arena& arena, const BaseKernels& kernels,
               ElementType type, const void* values, int64_t count);

  const float* data() const { return data_; }

 private:
  FloatWorkspace copy_;
  const float* data_;
};

// Epilogue ops bound to one run's operands and output. Broadcast operands are read in place.
class BoundEpilogue : public Epilogue {
 public:
  // `output_view` has dense rows. `output_row_stride`, if not 0, then replaces its stride.
  BoundEpilogue(const RunContext& context, const Arena& arena,
                const std::vector<EpilogueOp>& epilogue_ops, const EpilogueOperands& inputs,
                const OutputView& output_view, int64_t rows, int64_t output_row_stride = 0);

 private:
  Buffer row_offsets_[kMaxEpilogueOps];
};

inline bool has_broadcast_operand(const EpilogueOperands& operands) {
  return std::ranges::any_of(operands, [](const Operand& x) { return x.broadcast.has_value(); });
}

// Returns a LinearCall or a ConvCall whose output and operands start at the band. The caller moves
// the input.
template <class Spec>
typename Spec::Call move_call_to_band(const Spec& spec, typename Spec::Call call, int64_t columns,
                                      const Band& band) {
  for (size_t i = 0; i < spec.epilogue.size(); ++i) {
    if (spec.epilogue[i].kind != OperandKind::kTensor) continue;
    Operand& operand = call.operands[i];
    operand.data = get_element_ptr(operand.data, spec.epilogue[i].operand_type,
                                   band.first_pixel * resolve_stride(operand.row_stride, columns));
  }
  const int64_t offset = band.first_pixel * resolve_stride(call.strides.output, columns);
  call.output = band.output ? band.output : get_element_ptr(call.output, spec.output_type, offset);
  return call;
}

RegisterEpilogue extract_register_epilogue(const Epilogue& epilogue);

// Returns `epilogue` with its addends moved to the tile at (row, column).
inline RegisterEpilogue offset_addends(RegisterEpilogue epilogue, int64_t row, int64_t column) {
  for (Addend& addend : epilogue.addends) {
    if (addend.data) addend.data += row * addend.stride + column;
  }
  return epilogue;
}

// Wraps a float32 buffer that holds only `region`. The base pointer is shifted, because epilogues
// index by the rows and columns of the full output.
inline OutputView make_region_output(float* buffer, int64_t stride, const Region& region) {
  const uintptr_t origin =
      uintptr_t(buffer) - (region.row * stride + region.column) * sizeof(float);
  return {reinterpret_cast<void*>(origin), stride, ElementType::kF32};
}

// Computes columns [first, end) of one row in chunks: compute(acc, column, count) writes the
// accumulators, and the epilogue stores them.
template <class Compute>
void compute_row_with_epilogue(const BaseKernels& kernels, const Epilogue& epilogue, int64_t row,
                               int64_t first, int64_t end, Compute compute) {
  constexpr int64_t kChunkSize = 256 * kPanelWidth;
  alignas(kCacheLineBytes) float acc[kChunkSize + kEpiloguePadding];
  for (int64_t column = first; column < end; column += kChunkSize) {
    const int count = std::min(kChunkSize, end - column);
    std::fill(acc + count, acc + round_up_to_panel(count), 0.f);
    compute(acc, column, count);
    kernels.apply_epilogue(epilogue, 0, {row, column, 1, count}, acc);
  }
}

}  // namespace onnxopt::cpu
