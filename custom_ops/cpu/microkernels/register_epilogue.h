// Applies a RegisterEpilogue to accumulators in registers, and stores them.
#pragma once

#include "cpu/microkernels/simd.h"

namespace onnxopt::cpu {

// for_each_acc(visit) must call visit(acc, row, column) for every accumulator vector, with indices
// relative to the addend and destination pointers.
template <class Isa>
struct RegisterOps {
  using V = Simd<Isa>;
  using Value = typename V::Value;

  ONNXOPT_INLINE static void add(const Addend addend, auto for_each_acc) {
    if (!addend.data) return;
    for_each_acc([=](Value& acc, int64_t row, int64_t column) {
      acc += V::load(addend.data + row * addend.stride + column);
    });
  }

  ONNXOPT_INLINE static void apply(const RegisterEpilogue& epilogue, auto for_each_acc) {
    ONNXOPT_UNROLL for (const Addend& addend : epilogue.addends) add(addend, for_each_acc);
    if (!epilogue.clamp_min) return;
    const Value clamp_min = V::splat(*epilogue.clamp_min);
    for_each_acc([=](Value& acc, int64_t, int64_t) { acc = V::max(acc, clamp_min); });
    if (!epilogue.clamp_max) return;
    const Value clamp_max = V::splat(*epilogue.clamp_max);
    for_each_acc([=](Value& acc, int64_t, int64_t) { acc = V::min(acc, clamp_max); });
  }

  ONNXOPT_INLINE static auto make_store_op(float* dst, int64_t stride) {
    return [=](Value& acc, int64_t row, int64_t column) {
      V::store(dst + row * stride + column, acc);
    };
  }
};

}  // namespace onnxopt::cpu
