// cp.async, bulk copies, TMA and st.async. Data is copied immediately; shared_race_detector.h
// explains why that is sufficient.
#include <cstring>

#include "instructions/float_formats.h"
#include "instructions/instructions.h"
#include "instructions/tensor_box.h"

namespace emulator {
namespace {

constexpr uint32_t kChunkBytes = ShadowCell::kBytes;
constexpr uint32_t kMaxBoxRowBytes = 256 * 8;

Handler decode_non_bulk_copy(Decoder& decoder) {
  const bool bypasses_l1 = decoder.expect_one_of({"ca", "cg"});
  decoder.ignore({"L2::64B", "L2::128B", "L2::256B"});
  decoder.check_supported(decoder.consume_state_space() == StateSpace::kShared &&
                          decoder.consume_state_space() == StateSpace::kGlobal);
  const Address dst = decoder.consume_address(), src = decoder.consume_address();
  const uint32_t size = decoder.consume_immediate();
  decoder.check_supported(size == 16 || (!bypasses_l1 && (size == 4 || size == 8)));
  const bool has_src_size =
      decoder.count_remaining_arguments() > decoder.has_modifier("L2::cache_hint");
  if (has_src_size && decoder.is_next_predicate()) decoder.reject("unsupported ignore-src operand");
  const Operand source_size = has_src_size ? decoder.consume_source() : Operand{};
  decoder.skip_cache_hint();
  return [=](Warp& warp, LaneMask lanes) {
    const AccessContext copy_context{warp.clock, warp.cp_async_groups.open_epoch, Proxy::kGeneric};
    for (int lane : SetBits(lanes)) {
      const uint32_t src_bytes = has_src_size ? warp.get(source_size, lane) : size;
      ENFORCE(src_bytes <= size, kUndefinedBehaviorError, "cp.async src-size=%u exceeds cp-size=%u",
              src_bytes, size);
      const uint32_t address = dst.evaluate(warp, lane);
      uint8_t* bytes =
          access_shared<AccessType::kWrite>(resolve_block(warp, StateSpace::kShared, address),
                                            copy_context, get_shared_offset(address), size);
      const uint8_t* source =
          src_bytes ? access_global<AccessType::kRead>(warp, copy_context.epoch,
                                                       src.evaluate(warp, lane), src_bytes, size)
                    : bytes;
      if (src_bytes == kChunkBytes) {
        std::memcpy(bytes, source, kChunkBytes);  // the common case, inlined
      } else {
        std::memset(bytes, 0, size);
        std::memmove(bytes, source, src_bytes);
      }
    }
  };
}

// cp.async.mbarrier.arrive: arrives when the thread's earlier cp.async operations complete.
Handler decode_cp_async_mbarrier_arrive(Decoder& decoder) {
  decoder.expect("arrive");
  decoder.expect("b64");
  decoder.consume_state_space();
  const bool has_noinc = decoder.consume("noinc");
  return [=, address = decoder.consume_address()](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      MBarrier& barrier = resolve_mbarrier(warp, StateSpace::kShared, address.evaluate(warp, lane));
      barrier.arrival_clock.advance_to(warp.cp_async_groups.open_epoch);
      barrier.arrive(has_noinc);
    }
    ++warp.cp_async_groups.open_epoch.time;
  };
}

// The destination, mbarrier and multicast operands of an asynchronous copy into shared memory.
class SharedDestination {
 public:
  SharedDestination(Decoder& decoder, StateSpace space, Address dst, BoxOperands* box = nullptr)
      : space_(space), dst_(dst), barrier_(decoder.consume_address()) {
    if (box) box->consume_offsets(decoder);
    decoder.expect("mbarrier::complete_tx::bytes");
    is_multicast_ = decoder.consume("multicast::cluster");
    if (is_multicast_) cta_mask_ = decoder.consume_source();
    decoder.skip_cache_hint();
  }

  // Calls `write(block, context, offset)`, which returns the byte count, for each destination
  // block. This releases the warp's clock, so the instruction must end with a tick.
  template <class F>
  void write_to_blocks(Warp& warp, int lane, uint32_t alignment, F write) const {
    const uint32_t dst = dst_.evaluate(warp, lane), barrier_address = barrier_.evaluate(warp, lane);
    check_alignment(dst, alignment, "destination of a bulk copy");
    ENFORCE(is_multicast_ || dst >> kRankShift == barrier_address >> kRankShift,
            kUndefinedBehaviorError,
            "a copy's mbarrier is in block rank %u, but its destination is in rank %u",
            barrier_address >> kRankShift, dst >> kRankShift);
    ENFORCE(dst >> kRankShift < kMaxClusterSize, CUDA_ERROR_ILLEGAL_ADDRESS,
            "shared memory access out of bounds: %#x is outside the cluster", dst);
    const uint32_t cta_mask =
        is_multicast_ ? warp.get<uint16_t>(cta_mask_, lane) : 1u << (dst >> kRankShift);
    for (int rank : SetBits(cta_mask)) {
      MBarrier& barrier =
          resolve_mbarrier(warp, space_, make_shared_address(rank, barrier_address));
      Block& block = warp.cluster->blocks[rank];
      const AccessContext copy_context{warp.clock, barrier.get_transaction_epoch(), Proxy::kAsync};
      record_async_copy(block, copy_context.epoch);
      const uint32_t bytes = write(block, copy_context, get_shared_offset(dst));
      barrier.arrival_clock.join(warp.clock);
      barrier.complete_tx(bytes);
    }
  }

 private:
  StateSpace space_;
  Address dst_, barrier_;
  bool is_multicast_;
  Operand cta_mask_;
};

// A bulk copy out of shared memory, which belongs to the issuing thread's open group.
AccessContext begin_bulk_store(Warp& warp, int lane, uint32_t src, uint32_t alignment) {
  check_alignment(src, alignment, "source of a bulk copy");
  record_async_copy(resolve_block(warp, StateSpace::kShared, src),
                    warp.bulk_async_groups.open_epoch);
  warp.bulk_copy_lanes |= 1u << lane;
  return {warp.clock, warp.bulk_async_groups.open_epoch, Proxy::kAsync};
}

void write_chunks(Block& block, const AccessContext& context, uint32_t offset, uint32_t span,
                  const uint8_t* src, uint32_t size) {
  for (uint32_t i = 0; i < size; i += kChunkBytes) {
    std::memcpy(access_shared<AccessType::kWrite>(block, context, apply_swizzle(offset + i, span),
                                                  kChunkBytes),
                src + i, kChunkBytes);
  }
}

void read_chunks(Block& block, const AccessContext& context, uint32_t offset, uint32_t span,
                 uint8_t* dst, uint32_t size) {
  for (uint32_t i = 0; i < size; i += kChunkBytes) {
    std::memcpy(dst + i,
                access_shared<AccessType::kRead>(block, context, apply_swizzle(offset + i, span),
                                                 kChunkBytes),
                kChunkBytes);
  }
}

uint32_t load_box(Warp& warp, const Box& box, Block& block, const AccessContext& context,
                  uint32_t offset) {
  uint32_t words[kMaxBoxRowBytes / 4];
  uint8_t* staging = reinterpret_cast<uint8_t*>(words);
  for (uint32_t row = 0; row < box.row_count; ++row, offset += box.row_bytes) {
    const auto [address, skipped_bytes, size] = box.clip_row(row);
    if (size < box.row_bytes) std::memset(staging, box.map.has_nan_fill ? 0xff : 0, box.row_bytes);
    if (size)
      std::memcpy(staging + skipped_bytes,
                  access_global<AccessType::kRead>(warp, context.epoch, address, size, 1), size);
    if (box.map.is_tf32) {
      for (uint32_t i = 0; i < box.row_bytes / 4; ++i) words[i] = to_tf32_nearest_even(words[i]);
    }
    write_chunks(block, context, offset, box.map.swizzle_span, staging, box.row_bytes);
  }
  return box.row_count * box.row_bytes;
}

void store_box(Warp& warp, const Box& box, const AccessContext& context, uint32_t offset) {
  ENFORCE(!box.has_negative_coordinate(), CUDA_ERROR_ILLEGAL_INSTRUCTION,
          "a TMA store has a negative coordinate");
  uint8_t staging[kMaxBoxRowBytes];
  for (uint32_t row = 0; row < box.row_count; ++row, offset += box.row_bytes) {
    read_chunks(*warp.block, context, offset, box.map.swizzle_span, staging, box.row_bytes);
    const Box::Segment segment = box.clip_row(row);
    if (!segment.size) continue;
    std::memcpy(
        access_global<AccessType::kWrite>(warp, context.epoch, segment.address, segment.size, 1),
        staging, segment.size);
  }
}

Handler decode_tensor_copy(Decoder& decoder, StateSpace dst_space, StateSpace src_space) {
  constexpr uint32_t kAlignment = 128;
  if (dst_space == StateSpace::kGlobal) {
    const BoxOperands operands(decoder);
    decoder.check_supported(!operands.is_im2col);
    const Address src = decoder.consume_address();
    decoder.expect("bulk_group");
    decoder.skip_cache_hint();
    return [=](Warp& warp, LaneMask lanes) {
      for (int lane : SetBits(lanes)) {
        const uint32_t address = src.evaluate(warp, lane);
        store_box(warp, Box(warp, lane, operands),
                  begin_bulk_store(warp, lane, address, kAlignment), get_shared_offset(address));
      }
    };
  }
  decoder.check_supported(src_space == StateSpace::kGlobal);
  const Address dst = decoder.consume_address();
  BoxOperands operands(decoder);
  const SharedDestination destination(decoder, dst_space, dst, &operands);
  return [=](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      const Box box(warp, lane, operands);
      destination.write_to_blocks(warp, lane, kAlignment,
                                  [&](Block& block, const AccessContext& context, uint32_t offset) {
                                    return load_box(warp, box, block, context, offset);
                                  });
    }
    warp.clock.tick(warp.agent);
  };
}

uint32_t get_bulk_size(const Warp& warp, Operand size, int lane) {
  const uint32_t bytes = warp.get(size, lane);
  ENFORCE(bytes > 0 && bytes % kChunkBytes == 0 && bytes <= get_gpu_spec().shared_bytes_per_block,
          kUndefinedBehaviorError,
          "bulk copy size=%u must be a positive multiple of 16 and at most %u", bytes,
          get_gpu_spec().shared_bytes_per_block);
  return bytes;
}

Handler decode_non_tensor_copy(Decoder& decoder, StateSpace dst_space, StateSpace src_space) {
  const Address dst = decoder.consume_address(), src = decoder.consume_address();
  const Operand size = decoder.consume_source();
  if (dst_space == StateSpace::kGlobal) {
    decoder.expect("bulk_group");
    decoder.skip_cache_hint();
    return [=](Warp& warp, LaneMask lanes) {
      for (int lane : SetBits(lanes)) {
        const uint32_t address = src.evaluate(warp, lane), bytes = get_bulk_size(warp, size, lane);
        read_chunks(*warp.block, begin_bulk_store(warp, lane, address, kChunkBytes),
                    get_shared_offset(address), kChunkBytes,
                    access_global<AccessType::kWrite>(warp, warp.bulk_async_groups.open_epoch,
                                                      dst.evaluate(warp, lane), bytes, kChunkBytes),
                    bytes);
      }
    };
  }
  return [=, destination = SharedDestination(decoder, dst_space, dst)](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      const uint64_t address = src.evaluate(warp, lane);
      const uint32_t bytes = get_bulk_size(warp, size, lane);
      destination.write_to_blocks(
          warp, lane, kChunkBytes,
          [&](Block& block, const AccessContext& context, uint32_t offset) {
            std::vector<uint8_t> staging(bytes);
            if (src_space == StateSpace::kGlobal) {
              std::memcpy(staging.data(),
                          access_global<AccessType::kRead>(warp, context.epoch, address, bytes,
                                                           kChunkBytes),
                          bytes);
            } else {
              Block& source = resolve_block(warp, StateSpace::kShared, address);
              record_async_copy(source, context.epoch);
              read_chunks(source, context, get_shared_offset(address), kChunkBytes, staging.data(),
                          bytes);
            }
            write_chunks(block, context, offset, kChunkBytes, staging.data(), bytes);
            return bytes;
          });
    }
    warp.clock.tick(warp.agent);
  };
}

Handler decode_bulk_prefetch(Decoder& decoder) {
  decoder.expect("L2");
  decoder.expect("global");
  if (!decoder.consume("tensor")) {
    const Address source = decoder.consume_address();
    const Operand size = decoder.consume_source();
    decoder.skip_cache_hint();
    return [=](Warp& warp, LaneMask lanes) {
      for (int lane : SetBits(lanes)) {
        const uint64_t address = source.evaluate(warp, lane);
        const uint32_t bytes = get_bulk_size(warp, size, lane);
        find_allocation(address, bytes, warp.cluster->launch.device);
        check_alignment(address, kChunkBytes, "bulk prefetch");
        warp.cluster->grid.prefetched_bytes += bytes;
      }
    };
  }
  BoxOperands operands(decoder);
  operands.consume_offsets(decoder);
  decoder.skip_cache_hint();
  return [=](Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) Box(warp, lane, operands);  // validates the operands
  };
}

Handler decode_bulk_copy(Decoder& decoder) {
  decoder.require_sm_90();
  // Groups are per thread, so a commit or wait by threads that issued no store has no effect.
  const auto includes_issuing_lane = [](const Warp& warp, LaneMask lanes) {
    return !warp.bulk_copy_lanes || warp.bulk_copy_lanes & lanes;
  };
  if (decoder.consume("commit_group")) {
    return [=](Warp& warp, LaneMask lanes) {
      if (includes_issuing_lane(warp, lanes)) warp.bulk_async_groups.commit();
    };
  }
  if (decoder.consume("wait_group")) {
    decoder.consume("read");
    return [=, max_pending_count = decoder.consume_immediate()](Warp& warp, LaneMask lanes) {
      if (includes_issuing_lane(warp, lanes))
        warp.bulk_async_groups.wait(max_pending_count, warp.clock);
    };
  }
  if (decoder.consume("prefetch")) return decode_bulk_prefetch(decoder);
  const StateSpace dst = decoder.consume_state_space(), src = decoder.consume_state_space();
  const bool is_load = (dst == StateSpace::kShared || dst == StateSpace::kSharedCluster) &&
                       src == StateSpace::kGlobal;
  decoder.check_supported(is_load ||
                          (src == StateSpace::kShared &&
                           (dst == StateSpace::kGlobal || dst == StateSpace::kSharedCluster)));
  return (decoder.consume("tensor") ? decode_tensor_copy : decode_non_tensor_copy)(decoder, dst,
                                                                                   src);
}

}  // namespace

Handler decode_async_copy(Decoder& decoder) {
  decoder.require_sm_80();
  decoder.expect("async");
  if (decoder.consume("bulk")) return decode_bulk_copy(decoder);
  if (decoder.consume("mbarrier")) return decode_cp_async_mbarrier_arrive(decoder);
  if (decoder.consume("commit_group"))
    return [](Warp& warp, LaneMask) { warp.cp_async_groups.commit(); };
  if (decoder.consume("wait_group")) {
    return [max_pending_count = decoder.consume_immediate()](Warp& warp, LaneMask) {
      warp.cp_async_groups.wait(max_pending_count, warp.clock);
    };
  }
  if (decoder.consume("wait_all")) {
    return [](Warp& warp, LaneMask) {
      warp.cp_async_groups.commit();
      warp.cp_async_groups.wait(0, warp.clock);
    };
  }
  return decode_non_bulk_copy(decoder);
}

Handler decode_async_store(Decoder& decoder) {
  decoder.require_sm_90();
  decoder.ignore({"weak", "shared::cluster", "v2", "v4"});
  const uint32_t element_bytes = decoder.consume_type().bytes();
  const Address dst = decoder.consume_address();
  const std::vector<Operand> values = decoder.consume_sources();
  const uint32_t size = values.size() * element_bytes;
  decoder.check_supported(element_bytes >= 4 && size <= kChunkBytes);
  return [=, destination = SharedDestination(decoder, StateSpace::kSharedCluster, dst)](
             Warp& warp, LaneMask lanes) {
    for (int lane : SetBits(lanes)) {
      destination.write_to_blocks(
          warp, lane, size, [&](Block& block, const AccessContext& context, uint32_t offset) {
            uint8_t* bytes = access_shared<AccessType::kWrite>(
                block, {context.clock, context.epoch, Proxy::kGeneric}, offset, size);
            for (const Operand& source : values) {
              const uint64_t value = warp.get<uint64_t>(source, lane);
              std::memcpy(bytes, &value, element_bytes);
              bytes += element_bytes;
            }
            return size;
          });
    }
    warp.clock.tick(warp.agent);
  };
}

}  // namespace emulator
