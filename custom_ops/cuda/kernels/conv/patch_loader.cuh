// Convolution of an input with too few channels to fill a vector, such as a network's stem.
//
// K runs over the channels, the filter rows and then the filter columns, which are padded to whole
// 16-byte chunks. The input is read in place, as NCHW or NHWC and in any type.
#pragma once

#include "cuda/kernels/common/window.cuh"
#include "cuda/kernels/gemm/mma_gemm.cuh"

namespace onnxopt::cuda {

template <class Input, class Source, class Window, int kChannels, bool kIsNchw>
class Patch {
  using AxisH = typename Window::AxisH;
  using AxisW = typename Window::AxisW;
  static constexpr int kChunkElements = kVectorBytes / kSizeOf<Input>;
  static constexpr int kFilterRowChunks = kCeilDiv<AxisW::kSize, kChunkElements>;
  static constexpr int kPixelStride = kIsNchw ? 1 : kChannels;

 public:
  static constexpr int kChunks = kChannels * AxisH::kSize * kFilterRowChunks;
  static constexpr int kGemmK = kChunks * kChunkElements;

  // The input patch of output pixel `index`. It reads as zeros if `is_valid` is false.
  DEVICE Patch(const void* input, const Geometry& geometry, uint32_t index, bool is_valid)
      : origin_(Window::get_origin(geometry, get_output_pixel(geometry, index))),
        height_(is_valid ? geometry.height : 0),
        width_(geometry.width),
        plane_size_(geometry.height * geometry.width),
        data_(static_cast<const typename Source::Bits*>(input) +
              int64_t{origin_.batch} * plane_size_ * kChannels +
              (int64_t{origin_.y} * width_ + origin_.x) * kPixelStride) {}

  DEVICE uint4 load_chunk(uint32_t index) const {
    const uint32_t filter_row = index / kFilterRowChunks, channel = filter_row / AxisH::kSize;
    const uint32_t tap = index % kFilterRowChunks * kChunkElements, tap_x = tap * AxisW::kDilation;
    const uint32_t tap_y = filter_row % AxisH::kSize * AxisH::kDilation;
    const bool is_valid = index < kChunks && is_in_bounds(origin_.y + tap_y, height_);
    const auto* source = data_ + uint64_t{channel} * (kIsNchw ? plane_size_ : 1) +
                         (uint64_t{tap_y} * width_ + tap_x) * kPixelStride;
    uint32_t bits[kChunkElements] = {};
    UNROLL for (int i = 0; i < kChunkElements; ++i) {
      const int x_offset = i * AxisW::kDilation;
      if (is_valid && tap + i < AxisW::kSize &&
          is_in_bounds(origin_.x + tap_x + x_offset, width_)) {
        bits[i] = source[x_offset * kPixelStride];
      }
    }
    return {pack_word(bits, 0), pack_word(bits, 1), pack_word(bits, 2), pack_word(bits, 3)};
  }

 private:
  DEVICE static uint32_t pack_word(const uint32_t (&bits)[kChunkElements], int i) {
    if constexpr (kIsSame<Input, F32>) {
      return __float_as_uint(ptx::cvt_to_f32<Source>(bits[i]));
    } else if constexpr (kIsSame<Input, Source>) {
      return __byte_perm(bits[2 * i], bits[2 * i + 1], 0x5410);
    } else {
      return ptx::cvt_to_16x2<Input>(ptx::cvt_to_f32<Source>(bits[2 * i]),
                                     ptx::cvt_to_f32<Source>(bits[2 * i + 1]));
    }
  }

  const Pixel origin_;
  const uint32_t height_, width_, plane_size_;
  const typename Source::Bits* const data_;
};

template <class Input, class PatchShape, int kOutChannels>
struct PatchExtents : Extents<Input, PatchShape::kGemmK, kOutChannels, 1> {
  using Patch = PatchShape;
};

// Fills MmaGemm's stages through registers. A warp's lanes take adjacent pixels, so their loads
// coalesce and L1 serves the overlap between windows. LinearLoader documents the interface.
template <class Problem, class Config>
class PatchLoader : public LinearLoader<Problem, Config> {
  using Base = LinearLoader<Problem, Config>;
  using SmemTileA = typename Base::SmemTileA;
  static constexpr int kBlockM = Config::kBlockM,
                       kChunksPerThread = SmemTileA::kRowChunks * kBlockM / Config::kThreads;
  static_assert(Config::kThreads % kBlockM == 0, "kThreads must be a multiple of kBlockM");

 public:
  using Arguments = ConvArguments;

  DEVICE explicit PatchLoader(const Arguments& arguments)
      : Base(arguments.gemm, arguments.gemm.rows),
        patch_(arguments.gemm.input, arguments.geometry, this->tile.row + get_thread_row(),
               this->tile.row + get_thread_row() < this->end_row) {}

  DEVICE void copy_a(auto& destination, int k_block) const {
    if (k_block >= Base::k_block_count()) return;
    const int first_chunk =
        Config::kThreads == kBlockM ? 0 : threadIdx.x / kBlockM * kChunksPerThread;
    uint4 chunks[kChunksPerThread];
    UNROLL for (int i = 0; i < kChunksPerThread; ++i) {
      chunks[i] = patch_.load_chunk(k_block * SmemTileA::kRowChunks + first_chunk + i);
    }
    UNROLL for (int i = 0; i < kChunksPerThread; ++i) {
      destination.set(i, SmemTileA::get_offset(get_thread_row(), first_chunk + i), chunks[i]);
    }
  }

 private:
  DEVICE static int get_thread_row() { return threadIdx.x % kBlockM; }

  const typename Problem::Patch patch_;
};

// Explicit im2col. It is cheaper where patches do not overlap and many tiles would read each, as in
// a vision transformer.
template <class Patch>
DEVICE void unfold(const SpatialArguments& arguments) {
  const auto [pixel, chunk] = get_thread_coord<Patch::kChunks, 1>();
  const Patch patch(arguments.input, arguments.geometry, pixel, true);
  ptx::pdl_wait_and_trigger();
  if (pixel >= arguments.out_pixels) return;
  static_cast<uint4*>(arguments.output)[int64_t{pixel} * Patch::kChunks + chunk] =
      patch.load_chunk(chunk);
}

}  // namespace onnxopt::cuda
