// Runs a row of tiles in Format::kAffine8, with an int8 file's roundings in registers.
//
// With a short K, preparing a tile and passing over its results cost as much as its mainloop.
#pragma once

#include "cpu/microkernels/affine_gemm.h"
#include "cpu/microkernels/vector_array.h"

namespace onnxopt::cpu {

template <class Isa, class DotProduct>
class AffineStrip : AffineGemmTile<Isa, DotProduct, Isa::kMr, Isa::get_nr_panels(Isa::kMr)> {
 public:
  static void run(StripArgs& args) {
    AffineRowHeader header;
    __builtin_memcpy(&header, args.gemm.a, sizeof header);
    if (Tile::Ops::kAccumulatesHalves && !header.zero_point) {
      return run_tiles<false>(args, 0);
    }
    run_tiles<true>(args, header.zero_point);
  }

 private:
  static constexpr int kTileM = Isa::kMr, kPanels = Isa::get_nr_panels(kTileM);
  using Tile = AffineGemmTile<Isa, DotProduct, kTileM, kPanels>;
  using V = Simd<Isa>;
  using Value = typename V::Value;
  using Mainloop = typename Tile::Mainloop;
  using Fields = typename Tile::Fields;
  static constexpr int kBoundVectorCount =
      kMaxAffineK / (kAffineBlockSize * kAffineCheckedBlocks) + 1;

  template <bool kHasZeroPoint>
  [[gnu::noinline]] static void run_tiles(StripArgs& strip, uint32_t zero_point) {
    GemmArgs& args = strip.gemm;
    const char* const b = args.b;
    const float* const tables = args.b_scales;
    typename Tile::Cursor cursor;
    cursor.prefetch_address = args.prefetch.address;
    [[maybe_unused]] Fields bounds[kBoundVectorCount];
    if constexpr (Tile::Ops::kAccumulatesHalves) {
      if (kHasZeroPoint != bool(zero_point)) __builtin_unreachable();
      Mainloop::start_segment(cursor, args, nullptr);
      for (int64_t first = 0; first < Tile::count_blocks(args); first += kAffineCheckedBlocks) {
        bounds[first / kAffineCheckedBlocks] = Tile::load_max_bounds(cursor.a_rows, first);
      }
    }

    for (int64_t next = 0; next < strip.panel_count; next += kPanels) {
      const int64_t last = strip.panel_count - kPanels,
                    panel = kPanels == 1 || next < last ? next : last;
      args.b = b + panel * args.panel_bytes;
      args.b_scales = tables + panel * args.b_scale_stride;
      Tile::start_panels(cursor, args);
      typename Tile::Accumulators sums;
      if constexpr (Tile::Ops::kAccumulatesHalves) {
        sum_blocks(sums, cursor, args, kHasZeroPoint ? zero_point : 0, bounds);
      } else {
        Tile::sum_directly(sums, cursor, args, zero_point);
      }
      Value acc[kTileM][Tile::kVectorCount];
      // Reloading the header's scale leaves every register to the mainloop.
      Tile::dequantize_sums(acc, sums, args, *static_cast<const volatile float*>(args.a));
      finish_tile(strip, panel * kPanelWidth, [&](auto visit) ONNXOPT_INLINE_LAMBDA {
        Mainloop::for_each_vector(
            [&](int row, int i) ONNXOPT_INLINE_LAMBDA { visit(acc[row][i], row, i * V::kLanes); });
      });
    }
    args.b = b;
    args.b_scales = tables;
    args.prefetch.address = cursor.prefetch_address;
  }

  ONNXOPT_INLINE static void sum_blocks(typename Tile::Accumulators& sums,
                                        typename Tile::Cursor& cursor, const GemmArgs& args,
                                        uint32_t zero_point, const Fields* bounds) {
    Mainloop::for_each_vector([&](int row, int i)
                                  ONNXOPT_INLINE_LAMBDA { sums[row][i] = typename Tile::Words{}; });
    const float* values = args.a + Tile::kHeaderWords + Tile::count_blocks(args);
    ONNXOPT_UNROLL for (const float*& row : cursor.a_rows) {
      row = values;
      values += args.lda;
    }
    auto offsets = Tile::load_table_offsets(args, zero_point);
    Tile::add_bounded_blocks(
        sums, cursor, args, zero_point, offsets,
        [&](uint64_t first) ONNXOPT_INLINE_LAMBDA { return bounds[first / kAffineCheckedBlocks]; },
        [&]() ONNXOPT_INLINE_LAMBDA {
          __builtin_prefetch(reinterpret_cast<const void*>(cursor.prefetch_address), 0, 2);
          cursor.prefetch_address += args.prefetch.increment;
        });
  }

  // Also prefetches the output and the addends of the next strip.
  ONNXOPT_INLINE static void finish_tile(const StripArgs& strip, int64_t column,
                                         auto for_each_acc) {
    for (const StripOp* op = strip.ops; op < strip.ops + strip.op_count; ++op) {
      const float scalar = op->scalar, zero_point = op->zero_point;
      if (op->kind == StripOp::kQuantize) {
        for_each_acc([=](Value& x, int64_t, int64_t) ONNXOPT_INLINE_LAMBDA {
          VectorArray<Isa, 1> array;
          array.vectors[0] = x;
          x = epilogue::Ops<decltype(array)>::quantize(array, scalar, zero_point)[0];
        });
      } else if (op->kind == StripOp::kMultiply) {
        for_each_acc([=](Value& x, int64_t, int64_t) ONNXOPT_INLINE_LAMBDA { x *= scalar; });
      } else if (const float* addend = op->addend.data + column; op->addend.stride) {
        RegisterOps<Isa>::add({addend, op->addend.stride}, for_each_acc);
        prefetch_next_tile<false>(addend, op->addend.stride);
      } else {
        RegisterOps<Isa>::add({addend, 0}, for_each_acc);
      }
    }
    for_each_acc(RegisterOps<Isa>::make_store_op(strip.gemm.c + column, strip.gemm.ldc));
    prefetch_next_tile<true>(strip.gemm.c + column, strip.gemm.ldc);
  }

  template <bool kForWrite>
  ONNXOPT_INLINE static void prefetch_next_tile(const float* tile, int64_t stride) {
    ONNXOPT_UNROLL for (int row = kTileM; row < 2 * kTileM; ++row) {
      ONNXOPT_UNROLL for (int i = 0; i < kPanels; ++i) {
        const uintptr_t address =
            uintptr_t(tile) + (row * stride + i * kPanelWidth) * sizeof(float);
        __builtin_prefetch(reinterpret_cast<const void*>(address), kForWrite, 2);
      }
    }
  }
};

}  // namespace onnxopt::cpu
