// Named barriers, cluster barriers, mbarriers, fences and griddepcontrol.
#include "instructions/instructions.h"

namespace emulator {
namespace {

constexpr uint32_t kMaxMBarrierCount = (1 << 20) - 1;

void release_arrival(Warp& warp, VectorClock& target_clock, bool is_relaxed) {
  if (is_relaxed) {
    target_clock.join(warp.fence_clock);
  } else {
    warp.release_to(target_clock);
  }
}

Handler decode_cluster_barrier(Decoder& decoder) {
  decoder.require_sm_90();
  if (decoder.consume("arrive")) {
    const bool is_relaxed = decoder.consume_one_of({"release", "relaxed"}) == 1;
    return [=](Warp& warp, LaneMask) {
      ENFORCE(warp.cluster_arrival_count++ == warp.cluster_wait_count, kUndefinedBehaviorError,
              "a second arrival at the cluster barrier without a wait");
      release_arrival(warp, warp.cluster->barrier_arrival_clock, is_relaxed);
      warp.cluster->release_barrier_if_complete();
    };
  }
  decoder.expect("wait");
  decoder.consume("acquire");
  return [](Warp& warp, LaneMask) {
    if (warp.cluster->barrier_phase <= warp.cluster_wait_count) return false;
    ++warp.cluster_wait_count;
    warp.clock.join(warp.cluster->barrier_completion_clock);
    return true;
  };
}

NamedBarrier& arrive_at_named_barrier(Warp& warp, uint32_t id, uint32_t thread_count) {
  ENFORCE(id < warp.block->barriers.size(), kUndefinedBehaviorError,
          "barrier id=%u must be from 0 to 15", id);
  ENFORCE(thread_count % kWarpSize == 0, kUndefinedBehaviorError,
          "barrier thread count=%u must be a multiple of 32", thread_count);
  NamedBarrier& barrier = warp.block->barriers[id];
  if (thread_count == warp.block->live_warp_count * kWarpSize && barrier.arrived_threads &&
      !barrier.expected_threads) {
    thread_count = 0;
  }
  if (barrier.arrived_threads && thread_count && barrier.expected_threads != thread_count) {
    fail(kUndefinedBehaviorError,
         "warps arrive at barrier %u with different thread counts, %u and %u", id,
         barrier.expected_threads, thread_count);
  }
  barrier.expected_threads = thread_count;
  barrier.arrived_threads += kWarpSize;
  warp.release_to(barrier.arrival_clock);
  return barrier;
}

Handler decode_named_barrier(Decoder& decoder) {
  enum Mode { kSync, kArrive, kReduce };
  enum Reduction { kCount, kAll, kAny };
  decoder.consume("cta");
  const int mode = decoder.expect_one_of({"sync", "arrive", "red"});
  const bool is_reduction = mode == kReduce;
  const int reduction = is_reduction ? decoder.expect_one_of({"popc", "and", "or"}) : kCount;
  if (is_reduction) decoder.consume_type();
  const Operand result = is_reduction ? decoder.consume_destination() : kSink;
  const Operand id = decoder.consume_source();
  const Operand thread_count =
      decoder.count_remaining_arguments() > is_reduction ? decoder.consume_source() : Operand{};
  const Predicate predicate = is_reduction ? decoder.consume_predicate() : Predicate{};
  return [=](Warp& warp, LaneMask lanes) {
    if (warp.barrier_state == Warp::BarrierState::kNotArrived) {
      const int lane = get_first_lane(lanes);
      NamedBarrier& barrier =
          arrive_at_named_barrier(warp, warp.get(id, lane), warp.get(thread_count, lane));
      barrier.true_count += std::popcount(predicate.get_true_lanes(warp) & lanes);
      if (mode != kArrive) {
        warp.barrier_state = Warp::BarrierState::kWaiting;
        barrier.waiters.push_back(&warp);
      }
      warp.block->release_if_complete(barrier);
    }
    if (warp.barrier_state == Warp::BarrierState::kWaiting) return false;
    warp.barrier_state = Warp::BarrierState::kNotArrived;
    if (is_reduction) {
      const uint32_t true_count = warp.barrier_true_count;
      const uint32_t results[] = {true_count, true_count == warp.barrier_thread_count,
                                  true_count != 0};
      for (int lane : SetBits(lanes)) warp.set(result, lane, results[reduction]);
    }
    return true;
  };
}

// The address operand of an mbarrier instruction.
struct MBarrierOperand {
  StateSpace space;
  Address address;

  explicit MBarrierOperand(Decoder& decoder)
      : space(decoder.consume_state_space()), address(decoder.consume_address()) {
    decoder.check_supported(space == StateSpace::kGeneric || space == StateSpace::kShared ||
                            space == StateSpace::kSharedCluster);
    if (space == StateSpace::kGeneric)
      space = StateSpace::kShared;  // the window is in the upper bits
  }
  MBarrier& get_mbarrier(Warp& warp, int lane) const {
    return resolve_mbarrier(warp, space, address.evaluate(warp, lane));
  }
};

Handler decode_mbarrier_init(Decoder& decoder) {
  const MBarrierOperand barrier(decoder);
  const Operand count = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      const uint32_t address = barrier.address.evaluate(warp, lane),
                     offset = get_shared_offset(address);
      const int32_t arrival_count = warp.get(count, lane);
      ENFORCE(arrival_count >= 1 && warp.get(count, lane) <= kMaxMBarrierCount,
              kUndefinedBehaviorError, "mbarrier count=%d must be from 1 to %u", arrival_count,
              kMaxMBarrierCount);
      access_memory<AccessType::kWrite>(warp, lane, StateSpace::kShared, address, sizeof(uint64_t));
      const Agent copy_agent =
          warp.cluster->add_agent("a copy that completes on the mbarrier at offset " +
                                  std::to_string(offset - kReservedSharedBytes));
      warp.block->mbarriers[offset] = {copy_agent, arrival_count, arrival_count};
    }
  };
}

Handler decode_mbarrier_invalidate(Decoder& decoder) {
  return [barrier = MBarrierOperand(decoder)](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      const uint32_t address = barrier.address.evaluate(warp, lane);
      access_memory<AccessType::kWrite>(warp, lane, StateSpace::kShared, address, sizeof(uint64_t));
      warp.block->mbarriers.erase(get_shared_offset(address));
    }
  };
}

void expect_tx(MBarrier& barrier, uint32_t bytes) {
  barrier.pending_bytes += bytes;
  ENFORCE(barrier.pending_bytes <= kMaxMBarrierCount, kUndefinedBehaviorError,
          "mbarrier tx-count=%ld exceeds %u", barrier.pending_bytes, kMaxMBarrierCount);
}

Handler decode_mbarrier_arrive(Decoder& decoder) {
  const bool has_expect_tx = decoder.consume("expect_tx");
  if (has_expect_tx) decoder.require_sm_90();
  const bool is_relaxed = decoder.consume_one_of({"release", "relaxed"}) == 1;
  const Operand state = decoder.consume_destination();
  const MBarrierOperand target(decoder);
  const bool has_count = has_expect_tx || decoder.count_remaining_arguments();
  const Operand count = has_count ? decoder.consume_source() : Operand{};
  return [=](Warp& warp, LaneMask lanes) {
    const VectorClock& source_clock = is_relaxed ? warp.fence_clock : warp.clock;
    const MBarrier* last_joined_barrier = nullptr;
    for (int lane : SetBits(lanes)) {
      MBarrier& barrier = target.get_mbarrier(warp, lane);
      if (std::exchange(last_joined_barrier, &barrier) != &barrier)
        barrier.arrival_clock.join(source_clock);
      const uint32_t value = warp.get(count, lane);
      warp.set(state, lane, barrier.phase);
      if (has_expect_tx) expect_tx(barrier, value);
      barrier.arrive(has_count && !has_expect_tx ? value : 1);
    }
    warp.clock.tick(warp.agent);
  };
}

Handler decode_mbarrier_expect(Decoder& decoder) {
  decoder.require_sm_90();
  decoder.consume("relaxed");
  const MBarrierOperand target(decoder);
  const Operand bytes = decoder.consume_source();
  return [=](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes))
      expect_tx(target.get_mbarrier(warp, lane), warp.get(bytes, lane));
  };
}

// The first failed wait returns false, since the kernel may only be testing the barrier. A second
// consecutive failure at the same instruction is a spin loop, so the lanes block and the scheduler
// can detect a deadlock.
Handler decode_mbarrier_wait(Decoder& decoder) {
  decoder.consume("acquire");
  const bool has_parity = decoder.consume("parity");
  const Operand result = decoder.consume_destination();
  const MBarrierOperand target(decoder);
  const Operand phase_operand = decoder.consume_source();
  if (decoder.count_remaining_arguments()) decoder.consume_source();  // suspendTimeHint
  return [=](Warp& warp, LaneMask lanes) {
    const void* poll_id = &target;
    const MBarrier* barrier = nullptr;
    uint64_t barrier_address = 0;
    bool has_acquired = false;
    LaneMask completed_lanes = 0;
    for (int lane : SetBits(lanes)) {
      if (const uint64_t address = target.address.evaluate(warp, lane);
          !barrier || address != barrier_address) {
        barrier = &target.get_mbarrier(warp, lane);
        barrier_address = address;
        has_acquired = false;
      }
      const uint32_t phase = warp.get(phase_operand, lane);
      if (has_parity ? barrier->phase % 2 == phase % 2 : barrier->phase == phase) continue;
      completed_lanes |= 1u << lane;
      if (!std::exchange(has_acquired, true)) warp.clock.join(barrier->completion_clock);
    }
    if (!completed_lanes && warp.failed_poll[get_first_lane(lanes)] == poll_id) return false;
    warp.failed_poll[get_first_lane(lanes)] = completed_lanes ? nullptr : poll_id;
    set_lanes(warp, lanes, result, [=](int lane) { return completed_lanes >> lane & 1; });
    return true;
  };
}

}  // namespace

Handler decode_barrier(Decoder& decoder) {
  if (decoder.consume("warp")) {
    decoder.expect("sync");
    return [member_mask = decoder.consume_source()](Warp& warp, LaneMask lanes) {
      return have_all_members_arrived(warp, lanes, member_mask);
    };
  }
  decoder.consume("aligned");
  decoder.require_converged_warp();
  return decoder.consume("cluster") ? decode_cluster_barrier(decoder)
                                    : decode_named_barrier(decoder);
}

Handler decode_mbarrier(Decoder& decoder) {
  decoder.require_sm_80();
  decoder.expect("b64");
  decoder.ignore({"cta", "cluster"});
  if (decoder.consume("init")) return decode_mbarrier_init(decoder);
  if (decoder.consume("inval")) return decode_mbarrier_invalidate(decoder);
  if (decoder.consume("arrive")) return decode_mbarrier_arrive(decoder);
  if (decoder.consume("expect_tx")) return decode_mbarrier_expect(decoder);
  if (decoder.expect_one_of({"test_wait", "try_wait"}) == 1) decoder.require_sm_90();
  return decode_mbarrier_wait(decoder);
}

Handler decode_fence(Decoder& decoder) {
  if (decoder.consume("proxy")) {
    decoder.require_sm_90();
    decoder.expect("async");
    if (decoder.consume_state_space() == StateSpace::kGlobal) return make_nop_handler();
    return [](Warp& warp, LaneMask) {
      warp.clock.apply_proxy_fence();
      warp.clock.tick(warp.agent);
    };
  }
  const bool has_grid_scope = decoder.expect_one_of({"cta", "cluster", "gpu", "gl", "sys"}) >= 2;
  const bool is_release = !decoder.consume("acquire"), is_acquire = !decoder.consume("release");
  decoder.ignore({"sc", "acq_rel", "mbarrier_init", "sync_restrict::shared::cta",
                  "sync_restrict::shared::cluster"});
  // Within a cluster the fence has nothing to acquire: every implemented wait has acquire
  // semantics.
  return [=](Warp& warp, LaneMask) {
    const uint32_t cluster_index = warp.cluster->index;
    if (has_grid_scope && is_acquire) warp.clock.join(warp.acquire_clock, cluster_index);
    if (has_grid_scope && is_release) warp.release_clock = warp.clock.to_grid_clock(cluster_index);
    if (is_release) warp.release_to(warp.fence_clock);
  };
}

Handler decode_grid_dependency(Decoder& decoder) {
  decoder.require_sm_90();
  // The checks assume the worst case, an immediate start of the next kernel, so this is a no-op.
  if (decoder.consume("launch_dependents")) return make_nop_handler();
  decoder.expect("wait");
  return [](Warp& warp, LaneMask) { warp.clock.advance_to(kPriorGridsComplete); };
}

}  // namespace emulator
