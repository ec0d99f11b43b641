// The decode functions of the instruction families. Each returns its instruction's handler.
#pragma once

#include "ptx/decoder.h"

namespace emulator {

Handler decode_handler(Decoder& decoder);

// integer.cpp
Handler decode_integer_arithmetic(Decoder& decoder);
Handler decode_logic(Decoder& decoder);
Handler decode_bit_field(Decoder& decoder);
// floating_point.cpp
Handler decode_float_arithmetic(Decoder& decoder);
// compare.cpp
Handler decode_comparison(Decoder& decoder);
Handler decode_select(Decoder& decoder);
// convert.cpp
Handler decode_move(Decoder& decoder);
Handler decode_conversion(Decoder& decoder);
// memory.cpp
Handler decode_load(Decoder& decoder);
Handler decode_store(Decoder& decoder);
Handler decode_atomic(Decoder& decoder);
Handler decode_address_conversion(Decoder& decoder);
Handler decode_map_address(Decoder& decoder);
Handler decode_prefetch(Decoder& decoder);
Handler decode_create_policy(Decoder& decoder);
// warp.cpp
Handler decode_shuffle(Decoder& decoder);
Handler decode_vote(Decoder& decoder);
Handler decode_reduction(Decoder& decoder);
Handler decode_elect(Decoder& decoder);
Handler decode_active_mask(Decoder& decoder);
Handler decode_setmaxnreg(Decoder& decoder);
// barriers.cpp
Handler decode_barrier(Decoder& decoder);
Handler decode_mbarrier(Decoder& decoder);
Handler decode_fence(Decoder& decoder);
Handler decode_grid_dependency(Decoder& decoder);
// async_copy.cpp
Handler decode_async_copy(Decoder& decoder);
Handler decode_async_store(Decoder& decoder);
// tensor_core.cpp
Handler decode_ldmatrix_stmatrix(Decoder& decoder);
Handler decode_mma(Decoder& decoder);
Handler decode_wgmma(Decoder& decoder);

inline Handler make_nop_handler() {
  return [](Warp&, LaneMask) {};
}

// Whether all the threads in a .sync instruction's member mask have arrived.
inline bool have_all_members_arrived(const Warp& warp, LaneMask lanes, Operand member_mask) {
  LaneMask member_lanes = 0;
  for (int lane : SetBits(lanes)) {
    ENFORCE(warp.get(member_mask, lane) >> lane & 1, CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "lane %d is not in its own member mask %#x", lane, warp.get(member_mask, lane));
    member_lanes |= warp.get(member_mask, lane);
  }
  return (member_lanes & warp.live_lanes) == lanes;
}

// Sets `result` to `compute(lane)`. All lanes are computed, so that the loop is vectorized.
template <class F>
inline void set_lanes(Warp& warp, LaneMask lanes, Operand result, F compute) {
  constexpr bool kIs64Bit = sizeof(compute(0)) == 8;
  WarpRegister low, high;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto value = compute(lane);
    low.lane[lane] = value;
    if constexpr (kIs64Bit) high.lane[lane] = value >> 32;
  }
  warp.set_register(result.low, lanes, low);
  if constexpr (kIs64Bit) warp.set_register(result.high, lanes, high);
}

// An instruction `d, a, ...` that computes `d = operation(a, ...)`, with sources of these types.
template <class... Sources, class F>
Handler make_lanewise_handler(Decoder& decoder, F operation) {
  const Operand result = decoder.consume_destination();
  std::array<Operand, sizeof...(Sources)> sources;
  for (Operand& source : sources) source = decoder.consume_source();
  return [=]<size_t... i>(std::index_sequence<i...>) {
    return [=](Warp& warp, LaneMask lanes) {
      set_lanes(warp, lanes, result,
                [&](int lane) { return operation(warp.get<Sources>(sources[i], lane)...); });
    };
  }(std::index_sequence_for<Sources...>{});
}

// Calls `decode` with a value of the C++ type that matches an integer type.
template <class F>
Handler dispatch_integer_type(Decoder& decoder, Type type, F decode) {
  const bool is_signed = type.kind == Type::kSigned;
  decoder.check_supported(!type.is_float());
  if (type.bits == 16) return is_signed ? decode(int16_t{}) : decode(uint16_t{});
  if (type.bits == 32) return is_signed ? decode(int32_t{}) : decode(uint32_t{});
  decoder.check_supported(type.bits == 64);
  return is_signed ? decode(int64_t{}) : decode(uint64_t{});
}

// Sign-extends or zero-extends the low bits of a register, according to `type`.
inline uint64_t extend_integer(uint64_t value, Type type) {
  const uint64_t sign = uint64_t{1} << (type.bits - 1);
  value &= sign | (sign - 1);
  return type.kind == Type::kSigned ? (value ^ sign) - sign : value;
}

}  // namespace emulator
