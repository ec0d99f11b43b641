// Integer arithmetic, logic and bit fields. The emulator is built with -fwrapv.
#include <bit>

#include "instructions/instructions.h"

namespace emulator {
namespace {

template <class T>
constexpr uint32_t kBitWidth = sizeof(T) * 8;

template <class T>
auto multiply_wide(T a, T b) {
  constexpr bool kIsSigned = std::is_signed_v<T>;
  if constexpr (sizeof(T) == 8) {
    return std::conditional_t<kIsSigned, __int128, unsigned __int128>{a} * b;
  } else if constexpr (sizeof(T) == 4) {
    return std::conditional_t<kIsSigned, int64_t, uint64_t>{a} * b;
  } else {
    return std::conditional_t<kIsSigned, int32_t, uint32_t>{a} * b;
  }
}

template <class T>
Handler decode_multiply(Decoder& decoder) {
  const bool is_mad = decoder.opcode() == "mad";
  const auto make_handler = [&]<class F>(F multiply) {
    using Result = decltype(multiply(T{}, T{}));
    if (!is_mad) return make_lanewise_handler<T, T>(decoder, multiply);
    return make_lanewise_handler<T, T, Result>(
        decoder, [=](T a, T b, Result c) -> Result { return multiply(a, b) + c; });
  };
  if (decoder.consume("lo")) return make_handler([](T a, T b) -> T { return a * b; });
  if (decoder.consume("hi"))
    return make_handler([](T a, T b) -> T { return multiply_wide(a, b) >> kBitWidth<T>; });
  if constexpr (sizeof(T) < 8) {
    if (decoder.consume("wide")) return make_handler([](T a, T b) { return multiply_wide(a, b); });
  }
  decoder.reject();
}

// Division by zero does not trap on a GPU. Its result is unspecified.
template <class T>
T divide(T a, T b) {
  if (b == 0) return T(-1);
  return std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T>
Handler decode_typed_arithmetic(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "add")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) -> T { return a + b; });
  if (opcode == "sub")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) -> T { return a - b; });
  if (opcode == "min")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return a < b ? a : b; });
  if (opcode == "max")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return a > b ? a : b; });
  if (opcode == "div")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return divide(a, b); });
  if (opcode == "rem")
    return make_lanewise_handler<T, T>(decoder, [](T a, T b) -> T { return a - divide(a, b) * b; });
  if constexpr (std::is_signed_v<T>) {
    if (opcode == "neg") return make_lanewise_handler<T>(decoder, [](T a) -> T { return -a; });
    if (opcode == "abs")
      return make_lanewise_handler<T>(decoder, [](T a) -> T { return a < 0 ? -a : a; });
  }
  decoder.check_supported(opcode == "mul" || opcode == "mad");
  return decode_multiply<T>(decoder);
}

// A predicate is bit 0 of its register, and 16-bit values ignore the upper bits.
template <class T>
Handler decode_bitwise(Decoder& decoder) {
  const std::string_view opcode = decoder.opcode();
  if (opcode == "and") return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return a & b; });
  if (opcode == "or") return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return a | b; });
  if (opcode == "xor") return make_lanewise_handler<T, T>(decoder, [](T a, T b) { return a ^ b; });
  if (opcode == "not") return make_lanewise_handler<T>(decoder, [](T a) { return ~a; });
  return make_lanewise_handler<T, uint32_t>(
      decoder, [](T a, uint32_t shift) { return shift < kBitWidth<T> ? a << shift : 0; });
}

template <class T>
T shift_right(T value, uint32_t shift) {
  if (shift < kBitWidth<T>) return value >> shift;
  return std::is_signed_v<T> ? value >> (kBitWidth<T> - 1) : 0;
}

uint64_t make_low_mask(uint32_t count) {
  return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0};
}

template <class T>
T extract_field(T value, uint8_t start, uint8_t length) {
  const T field = shift_right(value, start) & make_low_mask(length);
  const bool is_negative =
      std::is_signed_v<T> && length && shift_right(value, start + length - 1) & 1;
  return is_negative ? field | ~make_low_mask(length) : field;
}

template <class T>
T insert_field(T field, T base, uint8_t start, uint8_t length) {
  if (start >= kBitWidth<T>) return base;
  const T mask = make_low_mask(length) << start;
  return (base & ~mask) | (field << start & mask);
}

uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const int8_t byte = bytes >> (selectors & 7) * 8;
    result |= uint32_t{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << i * 8;
  }
  return result;
}

uint32_t apply_lop3_table(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int entry = 0; entry < 8; ++entry) {
    result |=
        -(table >> entry & 1) & (entry & 4 ? a : ~a) & (entry & 2 ? b : ~b) & (entry & 1 ? c : ~c);
  }
  return result;
}

template <class T>
Handler decode_typed_bit_field(Decoder& decoder) {
  using U = std::make_unsigned_t<T>;
  const std::string_view opcode = decoder.opcode();
  if (opcode == "bfe") return make_lanewise_handler<T, uint8_t, uint8_t>(decoder, extract_field<T>);
  if constexpr (std::is_unsigned_v<T>) {
    if (opcode == "bfi")
      return make_lanewise_handler<T, T, uint8_t, uint8_t>(decoder, insert_field<T>);
    if (opcode == "clz") return make_lanewise_handler<T>(decoder, std::countl_zero<U>);
    if (opcode == "popc") return make_lanewise_handler<T>(decoder, std::popcount<U>);
    if (opcode == "brev") {
      return make_lanewise_handler<T>(
          decoder, +[](T value) {
            T reversed = 0;
            for (uint32_t i = 0; i < kBitWidth<T>; ++i, value >>= 1)
              reversed = reversed << 1 | (value & 1);
            return reversed;
          });
    }
    if (opcode == "bfind") {
      return make_lanewise_handler<T>(
          decoder, [has_shiftamt = decoder.consume("shiftamt")](T value) -> int {
            if (!value) return -1;
            return has_shiftamt ? std::countl_zero(value) : std::bit_width(value) - 1;
          });
    }
  }
  decoder.reject();
}

Handler decode_funnel_shift(Decoder& decoder) {
  const bool is_left = decoder.expect_one_of({"r", "l"});
  const bool has_clamp = decoder.expect_one_of({"wrap", "clamp"});
  using U = uint32_t;
  return make_lanewise_handler<U, U, U>(decoder, [=](U low, U high, U shift) -> U {
    shift = has_clamp ? std::min(shift, 32u) : shift % 32;
    return (uint64_t{high} << 32 | low) >> (is_left ? 32 - shift : shift);
  });
}

}  // namespace

Handler decode_integer_arithmetic(Decoder& decoder) {
  return dispatch_integer_type(decoder, decoder.consume_type(),
                               [&]<class T>(T) { return decode_typed_arithmetic<T>(decoder); });
}

Handler decode_logic(Decoder& decoder) {
  const Type type = decoder.consume_type();
  if (decoder.opcode() == "shr") {
    return dispatch_integer_type(decoder, type, [&]<class T>(T) {
      return make_lanewise_handler<T, uint32_t>(
          decoder, [](T value, uint32_t shift) { return shift_right(value, shift); });
    });
  }
  return type.bits == 64 ? decode_bitwise<uint64_t>(decoder) : decode_bitwise<uint32_t>(decoder);
}

Handler decode_bit_field(Decoder& decoder) {
  using U = uint32_t;
  const Type type = decoder.consume_type();
  const bool is_signed = type.kind == Type::kSigned;
  if (type.bits == 64) {
    return is_signed ? decode_typed_bit_field<int64_t>(decoder)
                     : decode_typed_bit_field<uint64_t>(decoder);
  }
  decoder.check_supported(type.bits == 32);
  if (decoder.opcode() == "prmt") return make_lanewise_handler<U, U, U>(decoder, permute_bytes);
  if (decoder.opcode() == "lop3")
    return make_lanewise_handler<U, U, U, U>(decoder, apply_lop3_table);
  if (decoder.opcode() == "shf") return decode_funnel_shift(decoder);
  return is_signed ? decode_typed_bit_field<int32_t>(decoder) : decode_typed_bit_field<U>(decoder);
}

}  // namespace emulator
