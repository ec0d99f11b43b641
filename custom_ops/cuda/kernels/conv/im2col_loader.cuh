// Implicit GEMM convolution on MmaGemm. A GEMM row is an output pixel, and K runs over the filter
// taps and, within each tap, over the channels.
#pragma once

#include "cuda/kernels/common/window.cuh"
#include "cuda/kernels/gemm/mma_gemm.cuh"

namespace onnxopt::cuda {

// Each tap occupies kTapK of K, of which the first kBandChannels can have nonzero weights. See
// get_first_input_channel for bands.
template <class Input, class WindowShape, int kInChannels, int kOutChannels, int kGroups,
          int kBandN, int kBandChannels, int kTapK>
struct ConvExtents : Extents<Input, WindowShape::kTaps * kTapK, kOutChannels, 1> {
  using Window = WindowShape;
  static constexpr int kChunkElements = kVectorBytes / kSizeOf<Input>;
  static constexpr int kTapChunks = kTapK / kChunkElements;
  static constexpr int kBandChunks = kCeilDiv<kBandChannels, kChunkElements>;
  static constexpr int kPixelChunks = kCeilDiv<kInChannels, kChunkElements>;

  DEVICE static int get_band_first_channel(int column) {
    return kGroups == 1 ? 0
                        : get_first_input_channel(column, kBandN, kOutChannels / kGroups,
                                                  kInChannels / kGroups, kChunkElements);
  }
};

// LinearLoader documents the interface. Taps in the padding are zero-filled.
template <class Problem, class Config>
class Im2colLoader : public LinearLoader<Problem, Config> {
  using Base = LinearLoader<Problem, Config>;
  using SmemTileA = typename Base::SmemTileA;
  using AxisH = typename Problem::Window::AxisH;
  using AxisW = typename Problem::Window::AxisW;
  static constexpr int kRowsPerThread = Config::kBlockM / SmemTileA::kRowsPerCopy;
  static constexpr int kInvalidY = INT32_MIN;

 public:
  using Arguments = ConvArguments;

  DEVICE explicit Im2colLoader(const Arguments& arguments)
      : Base(arguments.gemm, arguments.gemm.rows),
        geometry_(arguments.geometry),
        first_chunk_(Problem::get_band_first_channel(this->tile.column) / Problem::kChunkElements) {
    UNROLL for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = this->tile.row + SmemTileA::get_copy_row() + i * SmemTileA::kRowsPerCopy;
      const Pixel origin = Problem::Window::get_origin(geometry_, get_output_pixel(geometry_, row));
      origins_[i] = {get_input_index(geometry_, origin), row < this->end_row ? origin.y : kInvalidY,
                     origin.x};
    }
  }

  DEVICE void copy_a(auto& destination, int k_block) const {
    const uint32_t k_chunk = k_block * SmemTileA::kRowChunks + SmemTileA::get_copy_chunk();
    const uint32_t tap = k_chunk / Problem::kTapChunks, chunk = k_chunk % Problem::kTapChunks;
    const bool is_valid = tap < Problem::Window::kTaps && chunk < Problem::kBandChunks &&
                          first_chunk_ + chunk < Problem::kPixelChunks;
    const uint32_t tap_y = tap / AxisW::kSize * AxisH::kDilation;
    const uint32_t tap_x = tap % AxisW::kSize * AxisW::kDilation;
    const uint32_t tap_offset = tap_y * geometry_.width + tap_x;
    const uint32_t pixel_chunks =
        Problem::kPixelChunks +
        uint32_t(this->gemm_arguments().gaps.input) / Problem::kChunkElements;
    const uint4* channels =
        static_cast<const uint4*>(this->gemm_arguments().input) + first_chunk_ + chunk;
    SmemTileA::copy(destination, [&](int offset) {
      const WindowOrigin& origin = origins_[offset / SmemTileA::kRowsPerCopy];
      const uint4* source = channels + uint64_t{origin.index + tap_offset} * pixel_chunks;
      return ChunkSource{reinterpret_cast<const char*>(source),
                         is_valid && is_in_bounds(origin.y + tap_y, geometry_.height) &&
                             is_in_bounds(origin.x + tap_x, geometry_.width)};
    });
  }

 private:
  struct WindowOrigin {
    uint32_t index;
    int y, x;
  };

  const Geometry& geometry_;
  const uint32_t first_chunk_;
  WindowOrigin origins_[kRowsPerThread];
};

}  // namespace onnxopt::cuda
