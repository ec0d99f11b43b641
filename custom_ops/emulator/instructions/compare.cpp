// setp, set and selp.
#include "instructions/float_formats.h"
#include "instructions/instructions.h"

namespace emulator {
namespace {

// A comparison operator is the bit mask of the outcomes for which it is true.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t consume_comparison(Decoder& decoder) {
  // Each list is ordered by the value of that mask.
  if (const int i = decoder.consume_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num"}); i >= 0)
    return i + 1;
  if (const int i = decoder.consume_one_of({"nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
      i >= 0) {
    return kUnordered | i;
  }
  constexpr uint32_t kUnsigned[] = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  return kUnsigned[decoder.expect_one_of({"lo", "ls", "hi", "hs"})];
}

template <class T>
LaneMask compare_lanes(uint32_t outcome_mask, T get_a, T get_b) {
  LaneMask lanes = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto a = get_a(lane), b = get_b(lane);
    const uint32_t outcome = (a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater;
    lanes |= LaneMask{((outcome ? outcome : kUnordered) & outcome_mask) != 0} << lane;
  }
  return lanes;
}

class Comparison {
 public:
  Comparison(Decoder& decoder, Type type)
      : type_(type),
        outcome_mask_(consume_comparison(decoder)),
        modifiers_(decoder, type.kind == Type::kF16),
        bool_op_(static_cast<BoolOp>(decoder.consume_one_of({"and", "or", "xor"}))),
        a_(decoder.consume_source()),
        b_(decoder.consume_source()) {
    decoder.check_supported(type.bits >= 16 && !modifiers_.has_sat && !modifiers_.has_relu);
    if (bool_op_ != kNone) predicate_c_ = decoder.consume_predicate();
  }

  LaneMask compare(const Warp& warp, int half_index) const {
    const bool is_signed = type_.kind == Type::kSigned;
    if (type_.is_float()) return compare_floats(warp, half_index);
    if (type_.bits == 16) return is_signed ? compare_as<int16_t>(warp) : compare_as<uint16_t>(warp);
    if (type_.bits == 32) return is_signed ? compare_as<int32_t>(warp) : compare_as<uint32_t>(warp);
    return is_signed ? compare_as<int64_t>(warp) : compare_as<uint64_t>(warp);
  }

  LaneMask apply_bool_op(const Warp& warp, LaneMask true_lanes) const {
    if (bool_op_ == kNone) return true_lanes;
    const LaneMask c_lanes = predicate_c_.get_true_lanes(warp);
    return bool_op_ == kAnd  ? true_lanes & c_lanes
           : bool_op_ == kOr ? true_lanes | c_lanes
                             : true_lanes ^ c_lanes;
  }

 private:
  enum BoolOp { kNone = -1, kAnd, kOr, kXor };

  template <class T>
  LaneMask compare_as(const Warp& warp) const {
    const auto make_reader = [&](Operand operand) {
      return [&warp, operand](int lane) { return warp.get<T>(operand, lane); };
    };
    return compare_lanes(outcome_mask_, make_reader(a_), make_reader(b_));
  }

  LaneMask compare_floats(const Warp& warp, int half_index) const {
    const auto make_reader = [&](Operand operand) {
      LaneFloats floats;
      unpack_floats(warp.registers[operand.low], type_, half_index, floats);
      modifiers_.apply_to_input(floats);
      return [floats](int lane) { return floats[lane]; };
    };
    return compare_lanes(outcome_mask_, make_reader(a_), make_reader(b_));
  }

  Type type_;
  uint32_t outcome_mask_;
  FloatModifiers modifiers_;
  BoolOp bool_op_;
  Operand a_, b_;
  Predicate predicate_c_{};
};

Handler decode_set_predicate(Decoder& decoder) {
  const Type type = decoder.consume_type();
  const std::vector<Operand> results = decoder.consume_destinations();
  decoder.check_supported(results.size() <= 2);
  const Comparison comparison(decoder, type);
  return [=](Warp& warp, LaneMask lanes) {
    // The second result is for the upper half of a packed type, or else the negation of the first.
    const LaneMask first = comparison.compare(warp, 0);
    const LaneMask second = type.is_packed ? comparison.compare(warp, 1) : ~first;
    const LaneMask true_lanes[] = {comparison.apply_bool_op(warp, first),
                                   comparison.apply_bool_op(warp, second)};
    for (size_t i = 0; i < results.size(); ++i) {
      set_lanes(warp, lanes, results[i],
                [mask = true_lanes[i]](int lane) { return mask >> lane & 1; });
    }
  };
}

Handler decode_set_value(Decoder& decoder) {
  const Type result_type = decoder.consume_type(), type = decoder.consume_type();
  const Operand result = decoder.consume_destination();
  const Comparison comparison(decoder, type);
  const uint32_t true_value = result_type.kind == Type::kF32    ? as_bits(1)
                              : result_type.kind == Type::kF16  ? to_half(1)
                              : result_type.kind == Type::kBf16 ? to_bfloat16(1)
                              : type.is_packed                  ? 0xffff
                                                                : ~0u;
  return [=](Warp& warp, LaneMask lanes) {
    const LaneMask low = comparison.apply_bool_op(warp, comparison.compare(warp, 0));
    const LaneMask high =
        type.is_packed ? comparison.apply_bool_op(warp, comparison.compare(warp, 1)) : 0;
    set_lanes(warp, lanes, result, [&](int lane) {
      return (low >> lane & 1) * true_value | (high >> lane & 1) * true_value << 16;
    });
  };
}

template <class T>
Handler make_select_handler(Decoder& decoder) {
  return make_lanewise_handler<T, T, uint32_t>(
      decoder, [](T a, T b, uint32_t predicate) { return predicate & 1 ? a : b; });
}

}  // namespace

Handler decode_comparison(Decoder& decoder) {
  return decoder.opcode() == "setp" ? decode_set_predicate(decoder) : decode_set_value(decoder);
}

Handler decode_select(Decoder& decoder) {
  return decoder.consume_type().bits == 64 ? make_select_handler<uint64_t>(decoder)
                                           : make_select_handler<uint32_t>(decoder);
}

}  // namespace emulator
