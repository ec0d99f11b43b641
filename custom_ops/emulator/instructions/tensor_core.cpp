// ldmatrix, stmatrix, mma and wgmma.
#include "instructions/instructions.h"
#include "instructions/mma_tile.h"

namespace emulator {
namespace {

constexpr uint32_t kFragmentRowBytes = 16;

void consume_sync_aligned(Decoder& decoder) {
  decoder.expect("sync");
  decoder.expect("aligned");
  decoder.require_converged_warp();
}

void require_all_lanes(LaneMask lanes) {
  ENFORCE(lanes == kAllLanes, kUndefinedBehaviorError,
          "a matrix instruction needs all 32 lanes, but the active mask is %#x", lanes);
}

template <class F>
Handler dispatch_integer_types(Type a, Type b, F decode) {
  constexpr Type::Kind kS8 = Type::kSigned, kU8 = Type::kUnsigned;
  if (a.kind == kS8) {
    return b.kind == kS8 ? decode(MmaTile<kS8, kS8>{}, 32) : decode(MmaTile<kS8, kU8>{}, 32);
  }
  return b.kind == kS8 ? decode(MmaTile<kU8, kS8>{}, 32) : decode(MmaTile<kU8, kU8>{}, 32);
}

// Consumes `.f32.T.T` or `.s32.T.U`, and calls `decode` with the MmaTile for T and the
// instruction's K.
template <class F>
Handler dispatch_input_type(Decoder& decoder, F decode) {
  const Type accumulator_type = decoder.consume_type(), a = decoder.consume_type(true),
             b = decoder.consume_type(true);
  if (accumulator_type.kind == Type::kSigned) {
    const auto is_byte = [](Type type) {
      return type.bits == 8 && (type.kind == Type::kSigned || type.kind == Type::kUnsigned);
    };
    decoder.check_supported(accumulator_type.bits == 32 && is_byte(a) && is_byte(b));
    return dispatch_integer_types(a, b, decode);
  }
  decoder.check_supported(accumulator_type.kind == Type::kF32 && a.kind == b.kind && !a.is_packed);
  if (a.kind == Type::kF16) return decode(MmaTile<Type::kF16>{}, 16);
  if (a.kind == Type::kBf16) return decode(MmaTile<Type::kBf16>{}, 16);
  if (a.kind == Type::kE4m3) {
    decoder.require_sm_89();
    return decode(MmaTile<Type::kE4m3>{}, 32);
  }
  decoder.check_supported(a.kind == Type::kTf32);
  return decode(MmaTile<Type::kTf32>{}, 8);
}

// A wgmma operand in shared memory, as its 64-bit descriptor lays it out.
class SharedMatrix {
 public:
  SharedMatrix(Block& block, const AccessContext& context, uint64_t descriptor, bool is_transposed)
      : block_(block),
        context_(context),
        start_(extract_field(descriptor, 0)),
        leading_offset_(extract_field(descriptor, 16)),
        stride_offset_(extract_field(descriptor, 32)),
        span_(descriptor >> 62 ? 256 >> (descriptor >> 62) : kFragmentRowBytes),
        is_transposed_(is_transposed) {
    ENFORCE((descriptor >> 49 & 7) == 0, CUDA_ERROR_NOT_SUPPORTED,
            "descriptor base offset=%lu is not implemented", descriptor >> 49 & 7);
  }

  // Rows 8 * row_group to 8 * row_group + 7 (along M or N), for one half of K.
  WarpRegister load_fragment(uint32_t row_group, uint32_t k_half) const {
    const bool is_swizzled = span_ != kFragmentRowBytes;
    uint32_t offset = start_;
    if (!is_swizzled) {
      offset += row_group * stride_offset_ + k_half * leading_offset_;
    } else if (!is_transposed_) {
      offset += row_group * stride_offset_ + k_half * kFragmentRowBytes;
    } else {
      const uint32_t mn_byte_offset = row_group * kFragmentRowBytes;
      offset += mn_byte_offset % span_ + mn_byte_offset / span_ * leading_offset_ +
                k_half * stride_offset_;
    }
    WarpRegister fragment;
    for (int row = 0; row < 8; ++row, offset += span_) {
      std::memcpy(&fragment.lane[4 * row],
                  access_shared<AccessType::kRead>(block_, context_, apply_swizzle(offset, span_),
                                                   kFragmentRowBytes),
                  kFragmentRowBytes);
    }
    if (is_transposed_) transpose_fragment(fragment);
    return fragment;
  }

 private:
  static uint32_t extract_field(uint64_t descriptor, int shift) {
    return (descriptor >> shift & 0x3fff) << 4;
  }

  Block& block_;
  const AccessContext& context_;
  uint32_t start_, leading_offset_, stride_offset_, span_;
  bool is_transposed_;
};

// wgmma.mma_async. The last warp of the warpgroup to arrive executes it for all four.
template <class Tile>
class WarpgroupMma {
 public:
  WarpgroupMma(Decoder& decoder, int k)
      : accumulators_(decoder.consume_destinations()),
        a_(decoder.consume_sources()),
        b_(decoder.consume_source()),
        scale_d_(decoder.consume_predicate()) {
    decoder.expect("m64n" + std::to_string(2 * accumulators_.size()) + "k" + std::to_string(k));
    decoder.check_supported(accumulators_.size() % 4 == 0 && accumulators_.size() <= 128 &&
                            (is_a_in_shared() || a_.size() == 4));
    sign_ = Tile::kIsInteger ? 1 : decoder.consume_immediate() * decoder.consume_immediate();
    decoder.check_supported(sign_ == 1 || sign_ == -1);
    if (k == 16) {
      if (is_a_in_shared()) is_a_transposed_ = decoder.consume_immediate();
      is_b_transposed_ = decoder.consume_immediate();
    }
  }

  bool operator()(Warp& warp, LaneMask lanes) const {
    const uint32_t first_warp = warp.index / kWarpsPerWarpgroup * kWarpsPerWarpgroup;
    Warp* warpgroup = warp.block->warps + first_warp;
    if (warp.barrier_state == Warp::BarrierState::kNotArrived) {
      require_all_lanes(lanes);
      ENFORCE(first_warp + kWarpsPerWarpgroup <= warp.block->warp_count, kUndefinedBehaviorError,
              "wgmma needs a whole warpgroup, but the block has %u warps", warp.block->warp_count);
      ENFORCE(warp.has_wgmma_fence, kUndefinedBehaviorError,
              "missing wgmma.fence before the first wgmma");
      warp.barrier_state = Warp::BarrierState::kWaiting;
      warp.blocking_wgmma = this;
      const auto has_arrived = [&](const Warp& member) { return member.blocking_wgmma == this; };
      if (std::all_of(warpgroup, warpgroup + kWarpsPerWarpgroup, has_arrived)) execute(warpgroup);
    }
    if (warp.barrier_state == Warp::BarrierState::kWaiting) return false;
    warp.barrier_state = Warp::BarrierState::kNotArrived;
    return true;
  }

 private:
  bool is_a_in_shared() const { return a_.size() == 1; }

  static uint64_t get_uniform_descriptor(const Warp* warpgroup, Operand operand) {
    const uint64_t descriptor = warpgroup->get<uint64_t>(operand, 0);
    uint64_t differing_bits = 0;
    for (int member = 0; member < kWarpsPerWarpgroup; ++member) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        differing_bits |= warpgroup[member].get<uint64_t>(operand, lane) ^ descriptor;
      }
    }
    ENFORCE(!differing_bits, kUndefinedBehaviorError,
            "the threads of a warpgroup pass wgmma descriptors that differ in bits %#lx",
            differing_bits);
    return descriptor;
  }

  void execute(Warp* warpgroup) const {
    // Any of the warps may read first, so the read is ordered only after the minimum of their
    // clocks.
    static VectorClock& common_clock = *new VectorClock;
    common_clock = warpgroup->clock;
    for (int member = 1; member < kWarpsPerWarpgroup; ++member)
      common_clock.intersect(warpgroup[member].clock);
    const AccessContext context{common_clock, warpgroup->wgmma_groups.open_epoch, Proxy::kAsync};

    const size_t tile_count = accumulators_.size() / 4;
    typename Tile::B b[32];
    const SharedMatrix shared_b(*warpgroup->block, context, get_uniform_descriptor(warpgroup, b_),
                                is_b_transposed_);
    for (size_t tile = 0; tile < tile_count; ++tile) {
      for (int k_half = 0; k_half < 2; ++k_half)
        b[tile].set_fragment(k_half, shared_b.load_fragment(tile, k_half));
    }
    const SharedMatrix shared_a(*warpgroup->block, context,
                                is_a_in_shared() ? get_uniform_descriptor(warpgroup, a_[0]) : 0,
                                is_a_transposed_);
    for (int member = 0; member < kWarpsPerWarpgroup; ++member) {
      Warp& warp = warpgroup[member];
      typename Tile::A a;
      for (int i = 0; i < 4; ++i) {
        a.set_fragment(i, is_a_in_shared() ? shared_a.load_fragment(2 * member + i % 2, i / 2)
                                           : warp.registers[a_[i].low]);
      }
      const bool scale_d = scale_d_.get_true_lanes(warp);
      constexpr Operand kZeros[4] = {};
      for (size_t tile = 0; tile < tile_count; ++tile) {
        const Operand* accumulators = &accumulators_[4 * tile];
        Tile::accumulate(a, b[tile], sign_, warp.registers, scale_d ? accumulators : kZeros,
                         accumulators);
      }
      warp.barrier_state = Warp::BarrierState::kReleased;
      warp.blocking_wgmma = nullptr;
    }
  }

  std::vector<Operand> accumulators_, a_;
  Operand b_;
  Predicate scale_d_;
  float sign_;
  bool is_a_transposed_ = false, is_b_transposed_ = false;
};

// Each of the first 8 * count lanes gives the address of one row of a fragment.
template <AccessType access_type>
Handler make_fragment_copy_handler(Address address, std::vector<Operand> operands,
                                   bool is_transposed) {
  return [=](Warp& warp, LaneMask lanes) {
    require_all_lanes(lanes);
    const AccessContext context = warp.make_access_context();
    // A generic address differs from a shared address only in its upper 32 bits.
    const WarpRegister bases = warp.registers[address.base.low];
    for (size_t i = 0; i < operands.size(); ++i) {
      WarpRegister fragment;
      if constexpr (access_type == AccessType::kWrite) {
        fragment = warp.registers[operands[i].low];
        if (is_transposed) transpose_fragment(fragment);
      }
      for (int row = 0; row < 8; ++row) {
        const uint32_t row_address = bases.lane[8 * i + row] + address.offset;
        uint8_t* bytes =
            access_shared<access_type>(resolve_block(warp, StateSpace::kShared, row_address),
                                       context, get_shared_offset(row_address), kFragmentRowBytes);
        if constexpr (access_type == AccessType::kWrite) {
          std::memcpy(bytes, &fragment.lane[4 * row], kFragmentRowBytes);
        } else {
          std::memcpy(&fragment.lane[4 * row], bytes, kFragmentRowBytes);
        }
      }
      if constexpr (access_type == AccessType::kRead) {
        if (is_transposed) transpose_fragment(fragment);
        warp.registers[operands[i].low] = fragment;
      }
    }
  };
}

}  // namespace

Handler decode_ldmatrix_stmatrix(Decoder& decoder) {
  consume_sync_aligned(decoder);
  decoder.expect("m8n8");
  decoder.expect("b16");
  decoder.ignore({"shared", "shared::cta"});
  const size_t count = size_t{1} << decoder.expect_one_of({"x1", "x2", "x4"});
  const bool is_transposed = decoder.consume("trans");
  if (decoder.opcode() == "ldmatrix") {
    const std::vector<Operand> operands = decoder.consume_destinations();
    decoder.check_supported(operands.size() == count);
    return make_fragment_copy_handler<AccessType::kRead>(decoder.consume_address(), operands,
                                                         is_transposed);
  }
  decoder.require_sm_90();
  const Address address = decoder.consume_address();
  const std::vector<Operand> operands = decoder.consume_sources();
  decoder.check_supported(operands.size() == count);
  return make_fragment_copy_handler<AccessType::kWrite>(address, operands, is_transposed);
}

Handler decode_mma(Decoder& decoder) {
  consume_sync_aligned(decoder);
  decoder.check_supported(decoder.expect_one_of({"row", "col"}) == 0 && decoder.consume("col"));
  return dispatch_input_type(decoder, [&]<class Tile>(Tile, int full_k) -> Handler {
    decoder.expect(Tile::kIsInteger ? "s32" : "f32");
    std::vector<Operand> d = decoder.consume_destinations(), a = decoder.consume_sources(),
                         b = decoder.consume_sources(), c = decoder.consume_sources();
    const bool is_m8 = Tile::kIsInteger && d.size() == 2 && b.size() == 1;
    decoder.check_supported((d.size() == 4 || is_m8) && c.size() == d.size() && b.size() <= 2 &&
                            a.size() == d.size() / 2 * b.size());
    decoder.expect((is_m8 ? "m8n8k" : "m16n8k") + std::to_string(full_k / 2 * b.size()));
    if (Tile::kIsInteger ? !is_m8 : b.size() == 2) decoder.require_sm_80();
    // The smaller shapes use zeros for the other half of K or M.
    a.resize(4);
    b.resize(2);
    c.resize(4);
    d.resize(4, kSink);
    return [=](Warp& warp, LaneMask lanes) {
      require_all_lanes(lanes);
      typename Tile::A a_values;
      typename Tile::B b_values;
      for (int i = 0; i < 4; ++i) a_values.set_fragment(i, warp.registers[a[i].low]);
      for (int i = 0; i < 2; ++i) b_values.set_fragment(i, warp.registers[b[i].low]);
      Tile::accumulate(a_values, b_values, 1, warp.registers, c.data(), d.data());
    };
  });
}

Handler decode_wgmma(Decoder& decoder) {
  decoder.require_sm_90a();
  consume_sync_aligned(decoder);
  if (decoder.consume("fence")) return [](Warp& warp, LaneMask) { warp.has_wgmma_fence = true; };
  if (decoder.consume("commit_group"))
    return [](Warp& warp, LaneMask) { warp.wgmma_groups.commit(); };
  if (decoder.consume("wait_group")) {
    return [pending = decoder.consume_immediate()](Warp& warp, LaneMask) {
      warp.wgmma_groups.wait(pending, warp.clock);
    };
  }
  decoder.expect("mma_async");
  decoder.set_kind(Instruction::Kind::kWgmma);
  return dispatch_input_type(
      decoder, [&]<class Tile>(Tile, int k) -> Handler { return WarpgroupMma<Tile>(decoder, k); });
}

}  // namespace emulator
