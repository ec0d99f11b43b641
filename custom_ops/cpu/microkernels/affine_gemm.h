// The GEMM microkernel of Format::kAffine8. It sums all of K in int32, and then scales once.
#pragma once

#include <cstddef>

#include "cpu/microkernels/affine_table.h"
#include "cpu/microkernels/quantized_gemm.h"

namespace onnxopt::cpu {

// The int8 dot products with their operands exchanged: here the input is the unsigned one.
template <class Isa, class DotProduct>
struct AffineOps : IntegerOps<Isa, DotProduct, Format::kInt8> {
  using Base = IntegerOps<Isa, DotProduct, Format::kInt8>;
  using Words = typename Base::Words;
  static constexpr uint32_t kInputFlipMask = Base::kWeightFlipMask, kWeightFlipMask = 0;

  ONNXOPT_INLINE static Words accumulate_dot_lane(Words acc, Words input, int lane, Words weights) {
    return DotProduct::template accumulate_dot_lane<true>(acc, input, lane, weights);
  }

  ONNXOPT_INLINE static Words begin_dot(Words input, Words weights) {
    return Base::kHasSeparateAdd ? Base::begin_dot(weights, input) : input;
  }

  ONNXOPT_INLINE static Words end_dot(Words acc, Words partial, Words weights) {
    return Base::kHasSeparateAdd ? Base::end_dot(acc, partial, weights)
                                 : Base::end_dot(acc, weights, partial);
  }
};

template <class Isa, class DotProduct, int kTileM, int kPanels>
class AffineGemmTile {
 public:
  static void run(const GemmArgs& args) {
    AffineRowHeader header;
    __builtin_memcpy(&header, args.indirection ? args.indirection[0] : args.a, sizeof header);
    Cursor cursor;
    cursor.prefetch_address = args.prefetch.address;
    start_panels(cursor, args);
    Accumulators sums;
    if constexpr (Ops::kAccumulatesHalves) {
      sum_bounded_segments(sums, cursor, args, header.zero_point);
    } else {
      sum_directly(sums, cursor, args, header.zero_point);
    }
    Value acc[kTileM][kVectorCount];
    dequantize_sums(acc, sums, args, header.scale);
    store_tile<Isa>(args, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
      Mainloop::for_each_vector([&](int row, int i)
                                    ONNXOPT_INLINE_LAMBDA { visit(acc[row][i], row, i * kLanes); });
    });
  }

 protected:
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Ops = AffineOps<Isa, DotProduct>;
  using Words = typename Ops::Words;
  using Signed = typename Ops::Signed;
  using Shorts = typename VectorOf<int16_t, 2 * Isa::kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, 2 * Isa::kLanes>::Type;
  using Mainloop = QuantizedGemmTile<Isa, Ops, kTileM, kPanels>;
  using Cursor = typename Mainloop::Cursor;
  static constexpr int kLanes = V::kLanes, kVectorCount = Mainloop::kVectorCount;
  static constexpr int kHeaderWords = sizeof(AffineRowHeader) / kWordBytes;
  static constexpr uint32_t kLowViolation = 1, kHighViolation = 4;  // the fields' first bytes
  using Accumulators = Words[kTileM][kVectorCount];

  // Where there are no bounds, this is unused, and must not be wider than the ISA's vectors.
  using Fields =
      typename VectorOf<int16_t, Ops::kAccumulatesHalves ? 2 * kAffineCheckedBlocks : 2>::Type;

  // In the panels' tables, of the next block.
  struct TableOffsets {
    int64_t limits, sums;
  };

  // Widens each pair of products to 32 bits before it is added.
  struct WideningOps : Ops {
    ONNXOPT_INLINE static Words end_dot(Words acc, Words products, Words) {
      return DotProduct::template add<false>(acc, DotProduct::add_int16_pairs(products));
    }
  };

  ONNXOPT_INLINE static const char* get_table(const GemmArgs& args, int panel) {
    return reinterpret_cast<const char*>(args.b_scales + panel * args.b_scale_stride);
  }

  // Loads vector `i` of the tile's columns, from an array at `offset` in each panel's table.
  ONNXOPT_INLINE static Words load_columns(const GemmArgs& args, int64_t offset, int i) {
    return Ops::load(get_table(args, i / V::kVectorsPerPanel) + offset +
                     i % V::kVectorsPerPanel * sizeof(Words));
  }

  ONNXOPT_INLINE static uint32_t load_word(const void* src) {
    uint32_t word;
    __builtin_memcpy(&word, src, sizeof word);
    return word;
  }

  ONNXOPT_INLINE static Words load_weights(const Cursor& cursor, int word, int i) {
    return Ops::load(cursor.b_panels[i / V::kVectorsPerPanel] + word * Mainloop::kKStrideBytes +
                     i % V::kVectorsPerPanel * sizeof(Words));
  }

  ONNXOPT_INLINE static Fields load_fields(const void* src) {
    Fields fields;
    __builtin_memcpy(&fields, src, sizeof fields);
    return fields;
  }

  // Returns the largest bounds of the tile's rows, for the blocks from `first` on.
  ONNXOPT_INLINE static Fields load_max_bounds(const float* const volatile* rows, int64_t first) {
    Fields bounds = load_fields(rows[0] + kHeaderWords + first);
    ONNXOPT_UNROLL for (int row = 1; row < kTileM; ++row) {
      const Fields other = load_fields(rows[row] + kHeaderWords + first);
      bounds = other > bounds ? other : bounds;
    }
    return bounds;
  }

  ONNXOPT_INLINE static TableOffsets load_table_offsets(const GemmArgs& args, bool has_zero_point) {
    const char* const table = get_table(args, 0);
    return {load_word(table + offsetof(AffinePanelHeader, limit_offsets) +
                      has_zero_point * sizeof(uint32_t)),
            load_word(table + offsetof(AffinePanelHeader, sums_offset))};
  }

  ONNXOPT_INLINE static int64_t count_blocks(const GemmArgs& args) {
    return uint64_t(args.k_size + kAffineBlockWords - 1) / kAffineBlockWords;
  }

  ONNXOPT_INLINE static void start_panels(Cursor& cursor, const GemmArgs& args) {
    ONNXOPT_UNROLL for (int i = 0; i < kPanels; ++i) {
      cursor.b_panels[i] = args.b + i * args.panel_bytes;
    }
  }

  ONNXOPT_INLINE static void dequantize_sums(Value (&acc)[kTileM][kVectorCount], Accumulators& sums,
                                             const GemmArgs& args, float input_scale) {
    subtract_weight_zero_points(sums, args);
    Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      const Value scale = Value(load_columns(args, offsetof(AffinePanelHeader, scales), i));
      acc[row][i] = __builtin_convertvector(Signed(sums[row][i]), Value) * (scale * input_scale);
    });
  }

  ONNXOPT_INLINE static void advance_cursor(Cursor& cursor, int word_count) {
    ONNXOPT_UNROLL for (auto& row : cursor.a_rows) {
      row += word_count;
      asm("" : "+r"(row));  // an index would cost an instruction for each step
    }
    ONNXOPT_UNROLL for (auto& panel : cursor.b_panels) panel +=
        word_count * Mainloop::kKStrideBytes;
  }

  ONNXOPT_INLINE static void for_each_segment(Cursor& cursor, const GemmArgs& args, auto visit) {
    const float* const* indirection = args.indirection;
    for (int64_t segments_left = args.segment_count;; indirection += args.lda) {
      Mainloop::start_segment(cursor, args, indirection);
      visit();
      if (--segments_left <= 0) break;
    }
  }

  ONNXOPT_INLINE static void sum_directly(Accumulators& sums, Cursor& cursor, const GemmArgs& args,
                                          uint32_t zero_point) {
    if (Ops::kInputFlipMask) zero_point -= kInt8Offset;
    Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      sums[row][i] = load_columns(args, offsetof(AffinePanelHeader, column_sums), i) * -zero_point;
    });
    for_each_segment(cursor, args, [&]() ONNXOPT_INLINE_LAMBDA {
      cursor.word = kHeaderWords;
      int64_t words = args.k_size;
      for (; words >= kPrefetchInterval; words -= kPrefetchInterval) {
        prefetch_weights<Isa, kPanels>(cursor.prefetch_address, args.prefetch);
        Mainloop::template accumulate<kPrefetchInterval>(sums, cursor);
      }
      for (; words > 0; --words) Mainloop::template accumulate<1>(sums, cursor);
    });
  }

  ONNXOPT_INLINE static void sum_bounded_segments(Accumulators& sums, Cursor& cursor,
                                                  const GemmArgs& args, uint32_t zero_point) {
    Mainloop::for_each_vector([&](int row, int i)
                                  ONNXOPT_INLINE_LAMBDA { sums[row][i] = Words{}; });
    TableOffsets offsets = load_table_offsets(args, zero_point);
    for_each_segment(cursor, args, [&]() ONNXOPT_INLINE_LAMBDA {
      const float* volatile rows[kTileM];  // in memory, since no register is free
      ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
        rows[row] = cursor.a_rows[row];
        cursor.a_rows[row] += kHeaderWords + count_blocks(args);
      }
      add_bounded_blocks(
          sums, cursor, args, zero_point, offsets,
          [&](int64_t first) ONNXOPT_INLINE_LAMBDA { return load_max_bounds(rows, first); },
          [&]() ONNXOPT_INLINE_LAMBDA {
            prefetch_weights<Isa, kPanels>(cursor.prefetch_address, args.prefetch);
          });
    });
  }

  // Each block takes the fastest method that its bounds prove exact. `sums` stays in memory.
  ONNXOPT_INLINE static void add_bounded_blocks(Accumulators& sums, Cursor& cursor,
                                                const GemmArgs& args, uint32_t zero_point,
                                                TableOffsets& offsets, auto get_bounds,
                                                auto prefetch) {
    const int64_t full_block_count = uint64_t(args.k_size) / kAffineBlockWords;
    const int remaining_words = uint64_t(args.k_size) % kAffineBlockWords;
    const Halves negated_zero_point = Halves{} - uint16_t(zero_point);

    const auto subtract_zero_point = [&]() ONNXOPT_INLINE_LAMBDA {
      if (!zero_point) return;
      Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
        const Words halves = load_columns(args, offsets.sums, i);
        sums[row][i] += DotProduct::template multiply<false>(halves, Words(negated_zero_point));
      });
    };
    const auto add_full_block = [&](uint32_t violations, auto may_saturate) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int i = 0; i < kAffineBlockWords; i += kPrefetchInterval) prefetch();
      if (zero_point && !(violations & (kLowViolation | kHighViolation))) {
        return add_halves(sums, cursor, [&](int i) ONNXOPT_INLINE_LAMBDA {
          return Halves(load_columns(args, offsets.sums, i)) * negated_zero_point;
        });
      }
      // Without a zero point, the bound of a half or a quad covers its pairs too.
      if (!zero_point && !(violations & kLowViolation)) [[likely]] {
        return add_halves(sums, cursor, [](int) ONNXOPT_INLINE_LAMBDA { return Halves{}; });
      }
      if (!zero_point && !(violations & kHighViolation)) return add_quads(sums, cursor);
      if (zero_point ? violations & kHighViolation : may_saturate()) {
        add_widened(sums, cursor, kAffineBlockWords);
      } else {
        add_pairs(sums, cursor);
      }
      subtract_zero_point();
    };

    for (int64_t first = 0; first < full_block_count; first += kAffineCheckedBlocks) {
      const int64_t count = full_block_count - first < kAffineCheckedBlocks
                                ? full_block_count - first
                                : kAffineCheckedBlocks;
      // A bit above the last block's ends the loop, which saves a register.
      const uint64_t end_bit = uint64_t{1} << count * kWordBytes;
      uint64_t violations =
          find_violations(get_bounds(first), args, offsets.limits) & (end_bit - 1);
      const auto may_saturate = [&]() ONNXOPT_INLINE_LAMBDA {
        const int64_t distance =
            load_word(get_table(args, 0) + offsetof(AffinePanelHeader, pair_limit_distance));
        const int shift = __builtin_clzll(violations) - __builtin_clzll(end_bit);
        return find_violations(get_bounds(first), args, offsets.limits + distance) >> shift &
               kHighViolation;
      };
      for (violations |= end_bit; violations > 1; violations >>= kWordBytes) {
        asm("" : "+m"(sums));
        add_full_block(violations, may_saturate);
        asm("" : "+m"(sums));
        offsets.sums += sizeof(AffineBlockSums);
      }
      offsets.limits += count * sizeof(uint32_t);
    }
    if (!remaining_words) return;
    add_widened(sums, cursor, remaining_words);
    subtract_zero_point();
    offsets.sums += sizeof(AffineBlockSums);
    offsets.limits += sizeof(uint32_t);
  }

  // Returns kWordBytes bits for each block, in which `bounds` exceeds a panel's limit.
  ONNXOPT_INLINE static uint32_t find_violations(Fields bounds, const GemmArgs& args,
                                                 int64_t limit_offset) {
    Fields limits = load_fields(get_table(args, 0) + limit_offset);
    ONNXOPT_UNROLL for (int panel = 1; panel < kPanels; ++panel) {
      const Fields other = load_fields(get_table(args, panel) + limit_offset);
      limits = other < limits ? other : limits;
    }
    return DotProduct::get_byte_signs(bounds > limits);
  }

  ONNXOPT_INLINE static void flush_halves(Accumulators& sums, const Accumulators& halves) {
    Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      sums[row][i] += DotProduct::add_int16_pairs(halves[row][i]);
      asm volatile("" : "+m"(sums[row][i]));
    });
  }

  // The first step of 16-bit accumulators, which start at get_initial(vector index).
  ONNXOPT_INLINE static void start_halves(Accumulators& halves, const Cursor& cursor,
                                          auto get_initial) {
    Words weights[kVectorCount];
    Halves initial[kVectorCount];
    ONNXOPT_UNROLL for (int i = 0; i < kVectorCount; ++i) {
      weights[i] = load_weights(cursor, 0, i);
      initial[i] = get_initial(i);
    }
    Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      const Words input = Ops::broadcast(cursor.a_rows[row]);
      halves[row][i] = Words(Halves(Ops::begin_dot(input, weights[i])) + initial[i]);
      asm volatile("" : "+v"(halves[row][i]));
    });
  }

  // The accumulators may wrap around, since only their final values must fit.
  ONNXOPT_INLINE static void add_halves(Accumulators& sums, Cursor& cursor, auto get_initial) {
    Accumulators halves;
    start_halves(halves, cursor, get_initial);
    ONNXOPT_UNROLL for (int word = 1; word < kAffineBlockWords; ++word) {
      accumulate_word(halves, cursor, word);
    }
    flush_halves(sums, halves);
    advance_cursor(cursor, kAffineBlockWords);
  }

  ONNXOPT_INLINE static void accumulate_word(Accumulators& halves, const Cursor& cursor, int word) {
    Mainloop::accumulate_outer_product(
        halves,
        [&](int row) ONNXOPT_INLINE_LAMBDA { return Ops::broadcast(cursor.a_rows[row] + word); },
        [&](int i) ONNXOPT_INLINE_LAMBDA { return load_weights(cursor, word, i); });
  }

  ONNXOPT_INLINE static void add_quads(Accumulators& sums, Cursor& cursor) {
    constexpr int kDistance = kAffineBlockWords / 2;
    _Pragma("GCC unroll 1") for (int word = 0; word < kDistance; ++word) {
      Accumulators halves;
      start_halves(halves, cursor, [](int) ONNXOPT_INLINE_LAMBDA { return Halves{}; });
      accumulate_word(halves, cursor, kDistance);
      flush_halves(sums, halves);
      advance_cursor(cursor, 1);
    }
    advance_cursor(cursor, kDistance);
  }

  ONNXOPT_INLINE static void add_pairs(Accumulators& sums, Cursor& cursor) {
    using Pairs = QuantizedGemmTile<Isa, WideningOps, kTileM, kPanels>;
    accumulate_in_registers(
        sums, cursor, kAffineBlockWords, [&](Accumulators& acc) ONNXOPT_INLINE_LAMBDA {
          Pairs::accumulate_outer_product(
              acc,
              [&](int row) ONNXOPT_INLINE_LAMBDA { return Ops::broadcast(cursor.a_rows[row]); },
              [&](int i) ONNXOPT_INLINE_LAMBDA { return load_weights(cursor, 0, i); });
        });
  }

  // Exact for any operands: it widens the even bytes to int16, and then the odd ones.
  ONNXOPT_INLINE static void add_widened(Accumulators& sums, Cursor& cursor, int word_count) {
    using WideMainloop =
        QuantizedGemmTile<Isa, IntegerOps<Isa, DotProduct, Format::kInt16>, kTileM, kPanels>;
    accumulate_in_registers(sums, cursor, word_count, [&](Accumulators& acc) ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int shift = 8; shift >= 0; shift -= 8) {
        asm volatile("" : : : "memory");  // reloading is cheaper than spilling
        WideMainloop::accumulate_outer_product(
            acc,
            [&](int row) ONNXOPT_INLINE_LAMBDA {
              // Loading one byte earlier moves the even bytes to the odd positions.
              const char* bytes = reinterpret_cast<const char*>(cursor.a_rows[row]);
              return Words(Halves(Words{} + load_word(bytes - shift / 8)) >> 8);
            },
            [&](int i) ONNXOPT_INLINE_LAMBDA {
              return Words(Shorts(load_weights(cursor, 0, i) << shift) >> 8);
            });
      }
    });
  }

  ONNXOPT_INLINE static void accumulate_in_registers(Accumulators& sums, Cursor& cursor,
                                                     int word_count, auto add_word) {
    Accumulators acc;
    Mainloop::for_each_vector([&](int row, int i)
                                  ONNXOPT_INLINE_LAMBDA { acc[row][i] = sums[row][i]; });
    _Pragma("GCC unroll 1") for (; word_count > 0; --word_count) {
      add_word(acc);
      advance_cursor(cursor, 1);
    }
    Mainloop::for_each_vector([&](int row, int i)
                                  ONNXOPT_INLINE_LAMBDA { sums[row][i] = acc[row][i]; });
  }

  ONNXOPT_INLINE static void subtract_weight_zero_points(Accumulators& sums, const GemmArgs& args) {
    if (!load_word(get_table(args, 0) + offsetof(AffinePanelHeader, has_zero_points))) return;
    uint32_t row_sums[kTileM] = {};
    Cursor cursor;
    for_each_segment(cursor, args, [&]() ONNXOPT_INLINE_LAMBDA {
      ONNXOPT_UNROLL for (int row = 0; row < kTileM; ++row) {
        row_sums[row] +=
            load_word(cursor.a_rows[row] + offsetof(AffineRowHeader, sum) / kWordBytes);
      }
    });
    Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
      sums[row][i] -=
          load_columns(args, offsetof(AffinePanelHeader, zero_points), i) * row_sums[row];
    });
  }
};

}  // namespace onnxopt::cpu
