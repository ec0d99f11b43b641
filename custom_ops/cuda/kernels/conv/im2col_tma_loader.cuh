// Implicit GEMM convolution on WgmmaGemm. In im2col mode, TMA traverses the output pixels across
// rows and images, and loads one tap of each. Taps in the padding are zero-filled.
#pragma once

#include "cuda/kernels/conv/im2col_loader.cuh"
#include "cuda/kernels/gemm/wgmma_gemm.cuh"

namespace onnxopt::cuda {

// LinearTmaLoader documents the interface.
template <class Problem, class Config>
class Im2colTmaLoader : public LinearTmaLoader<Problem, Config> {
  using AxisH = typename Problem::Window::AxisH;
  using AxisW = typename Problem::Window::AxisW;
  static constexpr int kBlockChunks = kBlockKBytes / kVectorBytes;
  static constexpr int kTapBlocks = Problem::kTapChunks / kBlockChunks;
  static_assert(Problem::kTapChunks % kBlockChunks == 0,
                "each tap must be padded to whole K blocks");

 public:
  using Arguments = ConvArguments;

  DEVICE explicit Im2colTmaLoader(const Arguments& arguments)
      : LinearTmaLoader<Problem, Config>(arguments.gemm, arguments.gemm.rows),
        geometry_(arguments.geometry) {}

  DEVICE auto make_a_loader(const Coord& tile) const {
    const Pixel origin =
        Problem::Window::get_origin(geometry_, get_output_pixel(geometry_, tile.row));
    const int channel = Problem::get_band_first_channel(tile.column);
    return [=, map = &this->gemm_arguments().input_map](uint32_t destination, uint32_t barrier,
                                                        uint32_t k_block) {
      const uint32_t tap = k_block / kTapBlocks;
      ptx::tma_load_im2col(destination, barrier, map,
                           channel + k_block % kTapBlocks * Problem::kBlockK, origin.x, origin.y,
                           origin.batch, tap % AxisW::kSize * AxisW::kDilation,
                           tap / AxisW::kSize * AxisH::kDilation);
    };
  }

 private:
  const Geometry& geometry_;
};

}  // namespace onnxopt::cuda
