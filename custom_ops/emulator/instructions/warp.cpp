// Warp-collective instructions.
#include "instructions/instructions.h"

namespace emulator {

Handler decode_shuffle(Decoder& decoder) {
  enum Mode { kUp, kDown, kButterfly, kIndex };
  decoder.expect("sync");
  decoder.expect("b32");
  const int mode = decoder.expect_one_of({"up", "down", "bfly", "idx"});
  std::vector<Operand> results = decoder.consume_destinations();
  results.resize(2, kSink);
  const Operand value = decoder.consume_source(), selector = decoder.consume_source(),
                bounds = decoder.consume_source();
  const Operand member_mask = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    if (!have_all_members_arrived(warp, lanes, member_mask)) return false;
    const WarpRegister values = warp.registers[value.low];
    for (int lane : SetBits(lanes)) {
      const int lane_operand = warp.get(selector, lane) & 31;
      const int segment_mask = warp.get(bounds, lane) >> 8 & 31;
      const int segment = lane & segment_mask;
      const int limit = segment | (warp.get(bounds, lane) & 31 & ~segment_mask);
      const int requested_lane = mode == kUp          ? lane - lane_operand
                                 : mode == kDown      ? lane + lane_operand
                                 : mode == kButterfly ? lane ^ lane_operand
                                                      : segment | (lane_operand & ~segment_mask);
      const bool is_in_range = mode == kUp ? requested_lane >= limit : requested_lane <= limit;
      const int src_lane = is_in_range ? requested_lane : lane;
      warp.set(results[0], lane,
               lanes >> src_lane & 1 ? values.lane[src_lane] : ~0u);  // else undefined
      warp.set(results[1], lane, is_in_range);
    }
    return true;
  };
}

Handler decode_vote(Decoder& decoder) {
  enum Mode { kAll, kAny, kUniform, kBallot };
  decoder.expect("sync");
  const int mode = decoder.expect_one_of({"all", "any", "uni", "ballot"});
  decoder.expect(mode == kBallot ? "b32" : "pred");
  const Operand result = decoder.consume_destination();
  const Predicate vote = decoder.consume_predicate();
  const Operand member_mask = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    if (!have_all_members_arrived(warp, lanes, member_mask)) return false;
    const LaneMask all_votes = vote.get_true_lanes(warp);
    for (int lane : SetBits(lanes)) {
      const LaneMask voters = lanes & warp.get(member_mask, lane), votes = all_votes & voters;
      const uint32_t results[] = {votes == voters, votes != 0, votes == voters || !votes, votes};
      warp.set(result, lane, results[mode]);
    }
    return true;
  };
}

Handler decode_reduction(Decoder& decoder) {
  decoder.require_sm_80();
  decoder.expect("sync");
  const int operation = decoder.expect_one_of({"add", "min", "max", "and", "or", "xor"});
  const Type type = decoder.consume_type();
  decoder.check_supported(type.bits == 32 && !type.is_float());
  const Operand result = decoder.consume_destination(), value = decoder.consume_source(),
                member_mask = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    if (!have_all_members_arrived(warp, lanes, member_mask)) return false;
    const WarpRegister values = warp.registers[value.low];
    for (int lane : SetBits(lanes)) {
      int64_t a = extend_integer(values.lane[lane], type);
      for (int other : SetBits(lanes & warp.get(member_mask, lane) & ~(1u << lane))) {
        const int64_t b = extend_integer(values.lane[other], type);
        a = std::array{a + b, std::min(a, b), std::max(a, b), a & b, a | b, a ^ b}[operation];
      }
      warp.set(result, lane, a);
    }
    return true;
  };
}

Handler decode_elect(Decoder& decoder) {
  decoder.require_sm_90();
  decoder.expect("sync");
  const std::vector<Operand> results = decoder.consume_destinations();
  decoder.check_supported(results.size() == 2);
  const Operand member_mask = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    if (!have_all_members_arrived(warp, lanes, member_mask)) return false;
    for (int lane : SetBits(lanes)) {
      const int leader = get_first_lane(lanes & warp.get(member_mask, lane));
      warp.set(results[0], lane, leader);
      warp.set(results[1], lane, lane == leader);
    }
    return true;
  };
}

Handler decode_active_mask(Decoder& decoder) {
  decoder.expect("b32");
  return [result = decoder.consume_destination()](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) warp.set(result, lane, lanes);
  };
}

// As on hardware, a warp that requests more registers than other warps release blocks forever.
Handler decode_setmaxnreg(Decoder& decoder) {
  decoder.require_sm_90a();
  decoder.require_converged_warp();
  decoder.ignore({"sync", "aligned", "u32"});
  const bool is_increase = decoder.expect_one_of({"dec", "inc"});
  const int64_t register_count = decoder.consume_immediate();
  decoder.check_supported(register_count >= 24 && register_count <= 256 && register_count % 8 == 0);
  if (!decoder.kernel().register_limit) decoder.reject("setmaxnreg without launch bounds");
  return [=](Warp& warp, LaneMask) {
    const int64_t delta = register_count - warp.registers_per_thread;
    if (is_increase ? delta < 0 : delta > 0) {
      fail(kUndefinedBehaviorError, "setmaxnreg.%s to %ld registers, but the warp has %u",
           is_increase ? "inc" : "dec", register_count, warp.registers_per_thread);
    }
    if (delta > warp.block->free_register_count) return false;
    warp.block->free_register_count -= delta;
    warp.registers_per_thread = register_count;
    return true;
  };
}

}  // namespace emulator
