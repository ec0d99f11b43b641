// Loads, stores, atomics and address arithmetic.
#include <cstring>

#include "instructions/float_formats.h"
#include "instructions/instructions.h"
#include "instructions/memory_order.h"

namespace emulator {
namespace {

void ignore_cache_modifiers(Decoder& decoder) {
  if (decoder.has_modifier("L2::256B")) decoder.require_sm_80();
  decoder.ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::evict_normal", "L1::evict_first",
                  "L1::evict_last", "L1::evict_unchanged", "L1::no_allocate", "L2::64B", "L2::128B",
                  "L2::256B"});
}

size_t consume_vector_length(Decoder& decoder) {
  return size_t{1} << (1 + decoder.consume_one_of({"v2", "v4"}));
}

// Each element of a vector is a separate synchronization location.
template <class T>
Handler make_load_handler(StateSpace space, std::vector<Operand> results, Address src,
                          MemoryOrder order) {
  return [=](Warp& warp, LaneMask lanes) {
    if (order.is_strong() && order.should_yield(warp, src.evaluate(warp, get_first_lane(lanes))))
      return false;
    for (int lane : SetBits(lanes)) {
      uint64_t address = src.evaluate(warp, lane);
      const uint8_t* bytes = access_memory<AccessType::kRead>(
          warp, lane, space, address, results.size() * sizeof(T), order.scope());
      for (const Operand& result : results) {
        T value;
        std::memcpy(&value, bytes, sizeof value);
        warp.set(result, lane, value);
        if (order.is_strong()) order.record_read(warp, resolve_address(space, address));
        bytes += sizeof value;
        address += sizeof value;
      }
    }
    return true;
  };
}

template <class T>
Handler make_store_handler(StateSpace space, Address dst, std::vector<Operand> values,
                           MemoryOrder order) {
  return [=](Warp& warp, LaneMask lanes) {
    const GridVectorClock release_clock = order.get_release_clock(warp);
    bool has_changed = false;
    for (int lane : SetBits(lanes)) {
      uint64_t address = dst.evaluate(warp, lane);
      uint8_t* bytes = access_memory<AccessType::kWrite>(warp, lane, space, address,
                                                         values.size() * sizeof(T), order.scope());
      for (const Operand& source : values) {
        const T value = warp.get<T>(source, lane);
        if (order.is_strong()) {
          has_changed |= std::memcmp(bytes, &value, sizeof value) != 0;
          order.record_write(warp, resolve_address(space, address), release_clock, false);
        }
        std::memcpy(bytes, &value, sizeof value);
        bytes += sizeof value;
        address += sizeof value;
      }
    }
    order.finish_writes(warp, has_changed);
  };
}

enum class AtomicOp {
  kAdd,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kExchange,
  kIncrement,
  kDecrement,
  kCompareAndSwap
};

uint64_t add_floats(uint32_t a, uint32_t b, Type type) {
  if (type.kind == Type::kF32) return as_bits(as_float(a) + as_float(b));
  const auto add = [&](uint32_t x, uint32_t y) {
    return type.kind == Type::kF16 ? to_half(from_half(x) + from_half(y))
                                   : to_bfloat16(as_float(x << 16) + as_float(y << 16));
  };
  return add(a, b) | add(a >> 16, b >> 16) << 16;
}

uint64_t apply_atomic(AtomicOp operation, Type type, uint64_t old_value, uint64_t b, uint64_t c) {
  if (type.is_float()) return add_floats(old_value, b, type);
  old_value = extend_integer(old_value, type);
  b = extend_integer(b, type);
  const bool is_less = type.kind == Type::kSigned
                           ? static_cast<int64_t>(old_value) < static_cast<int64_t>(b)
                           : old_value < b;
  switch (operation) {
    using enum AtomicOp;
    case kAdd:
      return old_value + b;
    case kMin:
      return is_less ? old_value : b;
    case kMax:
      return is_less ? b : old_value;
    case kAnd:
      return old_value & b;
    case kOr:
      return old_value | b;
    case kXor:
      return old_value ^ b;
    case kExchange:
      return b;
    case kIncrement:
      return is_less ? old_value + 1 : 0;
    case kDecrement:
      return old_value == 0 || old_value > b ? b : old_value - 1;
    case kCompareAndSwap:
      return old_value == b ? c : old_value;
  }
  __builtin_unreachable();
}

}  // namespace

Handler decode_load(Decoder& decoder) {
  ignore_cache_modifiers(decoder);
  const StateSpace space = decoder.consume_state_space();
  const MemoryOrder order(decoder, space, false);
  const Type type = decoder.consume_type();
  decoder.check_supported(type.kind != Type::kPredicate);
  const std::vector<Operand> results = decoder.consume_destinations();
  const Address src = decoder.consume_address();
  decoder.skip_cache_hint();
  decoder.check_supported(results.size() == consume_vector_length(decoder) &&
                          results.size() * type.bytes() <= 16);
  const bool is_signed = type.kind == Type::kSigned;
  const auto make_handler =
      type.bytes() == 1   ? (is_signed ? make_load_handler<int8_t> : make_load_handler<uint8_t>)
      : type.bytes() == 2 ? (is_signed ? make_load_handler<int16_t> : make_load_handler<uint16_t>)
      : type.bytes() == 4 ? (is_signed ? make_load_handler<int32_t> : make_load_handler<uint32_t>)
                          : make_load_handler<uint64_t>;
  return make_handler(space, results, src, order);
}

Handler decode_store(Decoder& decoder) {
  if (decoder.consume("async")) return decode_async_store(decoder);
  ignore_cache_modifiers(decoder);
  const StateSpace space = decoder.consume_state_space();
  const MemoryOrder order(decoder, space, false);
  const Type type = decoder.consume_type();
  decoder.check_supported(type.kind != Type::kPredicate);
  const Address dst = decoder.consume_address();
  const std::vector<Operand> values = decoder.consume_sources();
  decoder.skip_cache_hint();
  decoder.check_supported(values.size() == consume_vector_length(decoder) &&
                          values.size() * type.bytes() <= 16);
  const auto make_handler = type.bytes() == 1   ? make_store_handler<uint8_t>
                            : type.bytes() == 2 ? make_store_handler<uint16_t>
                            : type.bytes() == 4 ? make_store_handler<uint32_t>
                                                : make_store_handler<uint64_t>;
  return make_handler(space, dst, values, order);
}

Handler decode_atomic(Decoder& decoder) {
  decoder.consume("noftz");
  const StateSpace space = decoder.consume_state_space();
  const MemoryOrder order(decoder, space, true);
  const auto operation = static_cast<AtomicOp>(decoder.expect_one_of(
      {"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"}));
  const Type type = decoder.consume_type();
  decoder.check_supported(type.bits >= 16 && (!type.is_float() || operation == AtomicOp::kAdd));
  const bool returns_old = decoder.opcode() == "atom";
  const Operand result = returns_old ? decoder.consume_destination() : kSink;
  const Address address = decoder.consume_address();
  const Operand b = decoder.consume_source(),
                c = operation == AtomicOp::kCompareAndSwap ? decoder.consume_source() : Operand{};
  decoder.skip_cache_hint();
  return [=](Warp& warp, LaneMask lanes) {
    if (returns_old && order.should_yield(warp, address.evaluate(warp, get_first_lane(lanes))))
      return false;
    const GridVectorClock release_clock = order.get_release_clock(warp);
    bool has_changed = false;
    for (int lane : SetBits(lanes)) {
      const Location location = resolve_address(space, address.evaluate(warp, lane));
      // Atomics do not race with each other, so the shared memory race detector treats them as
      // reads.
      const auto access_function = location.space == StateSpace::kGlobal
                                       ? access_memory<AccessType::kWrite>
                                       : access_memory<AccessType::kRead>;
      uint8_t* bytes = access_function(warp, lane, location.space, location.address, type.bytes(),
                                       order.scope());
      uint64_t old_value = 0;
      std::memcpy(&old_value, bytes, type.bytes());
      const uint64_t new_value = apply_atomic(
          operation, type, old_value, warp.get<uint64_t>(b, lane), warp.get<uint64_t>(c, lane));
      has_changed |= std::memcmp(bytes, &new_value, type.bytes()) != 0;
      std::memcpy(bytes, &new_value, type.bytes());
      warp.set(result, lane, old_value);
      if (returns_old) order.record_read(warp, location);
      order.record_write(warp, location, release_clock, true);
    }
    order.finish_writes(warp, has_changed);
    return true;
  };
}

Handler decode_address_conversion(Decoder& decoder) {
  const bool is_from_generic = decoder.consume("to");
  const uint64_t window_base = get_window_base(decoder.consume_state_space());
  decoder.expect("u64");
  const uint64_t delta = is_from_generic ? -window_base : window_base;
  return make_lanewise_handler<uint64_t>(decoder,
                                         [=](uint64_t address) { return address + delta; });
}

Handler decode_map_address(Decoder& decoder) {
  decoder.require_sm_90();
  const uint64_t window_base =
      decoder.consume("shared::cluster") ? 0 : get_window_base(StateSpace::kShared);
  decoder.expect_one_of({"u32", "u64"});
  return make_lanewise_handler<uint32_t, uint32_t>(decoder, [=](uint32_t address, uint32_t rank) {
    return window_base + make_shared_address(rank, address);
  });
}

Handler decode_prefetch(Decoder& decoder) {
  constexpr uint64_t kSectorPairBytes = 64;
  const StateSpace space = decoder.consume_state_space();
  decoder.expect_one_of({"tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"});
  const Address source = decoder.consume_address();
  if (space != StateSpace::kGlobal) return make_nop_handler();
  // Hardware ignores an invalid address, which would hide a wrong one.
  return [=](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      find_allocation(source.evaluate(warp, lane), 1, warp.cluster->launch.device);
      warp.cluster->grid.prefetched_bytes += kSectorPairBytes;
    }
  };
}

Handler decode_create_policy(Decoder& decoder) {
  decoder.require_sm_80();
  decoder.expect("fractional");
  decoder.expect("b64");
  decoder.ignore({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  decoder.consume_destination();
  if (decoder.count_remaining_arguments()) decoder.consume_source();
  return make_nop_handler();
}

}  // namespace emulator
