// Builds one ISA's AffineWinogradKernels table at compile time.
#include "cpu/microkernels/affine_winograd_table.h"

#include "cpu/microkernels/affine_input.h"
#include "cpu/microkernels/quantized_gemm.h"
#include "cpu/microkernels/winograd.h"

namespace onnxopt::cpu {

// See FloatWinogradArithmetic. Unsigned lanes wrap around, as the scaling requires.
template <class Isa, int kVariant>
struct IntegerWinogradArithmetic {
  using V = Simd<Isa>;
  using Input = typename VectorOf<uint16_t, 2 * V::kLanes>::Type;
  using Sum = typename V::Bits;
  static constexpr IntegerWinogradScaling kScaling = kIntegerWinogradScalings[kVariant];
  static constexpr uint16_t kA = kIntegerWinogradPoints[kVariant][0],
                            kB = kIntegerWinogradPoints[kVariant][1],
                            kInfinityFactor = kScaling.infinity_factor;
  static constexpr bool kIsAlwaysFinite = true;

  ONNXOPT_INLINE static typename V::Value to_result(Sum sum, const WinogradOutputArgs& args,
                                                    int64_t channel) {
    using Signed = typename VectorOf<int32_t, V::kLanes>::Type;
    const Signed exact = Signed(sum * kScaling.odd_inverse) >> kScaling.shift;
    return __builtin_convertvector(exact, typename V::Value) * V::load(args.scales + channel);
  }
};

template <class Isa>
void quantize_rows_to_int16(const QuantizeArgs& args) {
  using V = Simd<Isa>;
  constexpr int kStep = 2 * V::kLanes;
  const AffineRounder<Isa> rounder(args);
  const auto quantize = [=](const float* src, float* dst, int word_count) ONNXOPT_INLINE_LAMBDA {
    const auto get_bits = [=](int offset) ONNXOPT_INLINE_LAMBDA {
      return typename V::Bits(rounder.to_steps(V::load(src + offset)) + rounder.kRounder);
    };
    const auto words = Shuffles<Isa>::pack_low_halves(get_bits(0), get_bits(V::kLanes));
    __builtin_memcpy(dst, &words, word_count * kWordBytes);
  };
  for (int64_t row = 0, features = args.features; row < args.rows; ++row) {
    const float* src = args.src + row * args.src_stride;
    float* dst = args.dst + row * args.dst_stride;
    int64_t remaining = features;
    for (; remaining >= kStep; remaining -= kStep, src += kStep, dst += V::kLanes) {
      quantize(src, dst, V::kLanes);
    }
    if (!remaining) continue;
    float staging[kStep] = {};
    __builtin_memcpy(staging, src, remaining * sizeof(float));
    quantize(staging, dst, (remaining + 1) / 2);
  }
}

template <class Isa, int kTileM, int kPanels>
void run_int16_tile(const GemmArgs& args) {
  using Ops = IntegerOps<Isa, typename DotProducts<Isa>::Default, Format::kInt16>;
  using Mainloop = QuantizedGemmTile<Isa, Ops, kTileM, kPanels>;
  typename Mainloop::Cursor cursor;
  cursor.prefetch_address = args.prefetch.address;
  ONNXOPT_UNROLL for (int i = 0; i < kPanels; ++i) {
    cursor.b_panels[i] = args.b + i * args.panel_bytes;
  }
  Mainloop::start_segment(cursor, args, nullptr);
  typename Ops::Words sums[kTileM][Mainloop::kVectorCount];
  Mainloop::accumulate_block(sums, cursor, args.k_size, args.prefetch);
  float* const c = args.c;
  const int64_t ldc = args.ldc;
  Mainloop::for_each_vector([&](int row, int i) ONNXOPT_INLINE_LAMBDA {
    Simd<Isa>::store(c + row * ldc + i * Isa::kLanes, typename Ops::Value(sums[row][i]));
  });
}

template <>
const AffineWinogradKernels& get_isa_table<AffineWinogradKernels, kThisIsaId>() {
  static constexpr AffineWinogradKernels kTable = []() consteval {
    AffineWinogradKernels kernels{};
    kernels.values_per_word = 2;
    kernels.block_words = 1;
    for_each_tile_shape<ThisIsa>([&]<int kTileM, int kPanels>() {
      kernels.gemm[kTileM][kPanels] = run_int16_tile<ThisIsa, kTileM, kPanels>;
    });
    kernels.quantize_rows = quantize_rows_to_int16<ThisIsa>;
    kernels.transforms[0] = WinogradTransforms<ThisIsa, 0, IntegerWinogradArithmetic>::kKernels;
    kernels.transforms[1] = WinogradTransforms<ThisIsa, 1, IntegerWinogradArithmetic>::kKernels;
    return kernels;
  }();
  return kTable;
}

}  // namespace onnxopt::cpu
