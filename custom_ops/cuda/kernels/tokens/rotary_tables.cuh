// The cosines and sines of rotary position embeddings. A thread computes one of each.
#pragma once

#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/tokens/arguments.h"

namespace onnxopt::cuda {

// Returns angle / pi modulo 2, within 2^-24 for any finite angle. sincosf does the same
// Payne-Hanek reduction, but needs local memory and float64.
DEVICE float reduce_to_half_turns(float angle) {
  if (!(fabsf(angle) >= 1 && isfinite(angle))) return angle * 0.318309886f;
  // |angle| = mantissa * 2^exponent, so only 64 bits of 2^192 / (2 pi) matter.
  const uint32_t bits = __float_as_uint(fabsf(angle)), mantissa = (bits & 0x7fffff) | 0x800000;
  const int exponent = int(bits >> 23) - 150, shift = 128 - exponent;
  const auto get_word = [](int index) -> uint64_t {
    return index == 0   ? 0x36d8a5664f10e410
           : index == 1 ? 0x7f09d5f47d4d3770
           : index == 2 ? 0x28be60db9391054a
                        : 0;
  };
  const uint64_t factor = get_word(shift / 64) >> shift % 64 | get_word(shift / 64 + 1)
                                                                   << 1 << (63 - shift % 64);
  const float half_turns = float(int32_t(mantissa * factor >> 32)) * 0x1p-31f;
  return angle < 0 ? -half_turns : half_turns;
}

template <class Position, class Output, bool kIsLookup>
DEVICE void compute_rotary_tables(const RotaryTablesArguments& arguments) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t row = index / arguments.width, column = index - row * arguments.width;
  ptx::pdl_wait_and_trigger();
  if (index >= arguments.element_count) return;
  const int64_t position = static_cast<const Position*>(arguments.positions)[row];
  float cos[1], sin[1];
  if constexpr (kIsLookup) {
    const int64_t table_row = resolve_index(position, arguments.table_rows);
    const auto look_up = [&](const void* table) {
      return table_row < 0 ? get_nan()
                           : load_value<Output>(table, table_row * arguments.width + column);
    };
    cos[0] = look_up(arguments.cos_table);
    sin[0] = look_up(arguments.sin_table);
  } else {
    const float angle = __fmul_rn(float(position), arguments.frequencies[column]);
    sincospif(reduce_to_half_turns(angle), sin, cos);
    cos[0] *= arguments.scale;
    sin[0] *= arguments.scale;
  }
  using Bits = typename Output::Bits;
  Vector<Output, 1, false>::store(static_cast<Bits*>(arguments.cos) + index, cos, 1);
  Vector<Output, 1, false>::store(static_cast<Bits*>(arguments.sin) + index, sin, 1);
}

}  // namespace onnxopt::cuda
