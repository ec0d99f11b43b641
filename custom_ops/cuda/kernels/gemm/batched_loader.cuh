// MmaGemm's loader for a batched GEMM with run-time sizes.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/gemm/mma_gemm.cuh"

namespace onnxopt::cuda {

template <bool kIsBTransposed>
struct BatchedExtents {
  static constexpr bool kIsBKMajor = kIsBTransposed;
  static constexpr int kGemmCount = 1;
  static constexpr int kColumnMultiple = 2;
  DEVICE static int columns(const GemmArguments& arguments) { return arguments.columns; }
};

// One stage of a B operand with layout [K, N].
template <class Input, int kBlockN, int kStageKBytes, int kThreads>
struct NMajorTile {
  static constexpr int kElementBytes = kSizeOf<Input>;
  static constexpr int kRows = kStageKBytes / kElementBytes, kRowBytes = kBlockN * kElementBytes;
  // ldmatrix cannot transpose 32-bit values, so those are read as four rows by two chunks.
  using Tile = SmemTile<kRows, kRowBytes, kThreads, kElementBytes == 4 ? 2 : 1>;

  template <int kCount>
  DEVICE static void load_b_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int column,
                                      int k_step) {
    const uint32_t lane = threadIdx.x % kWarpSize, chunk = column * kElementBytes / kVectorBytes;
    tile += k_step * kMmaKBytes / kElementBytes * kRowBytes;
    UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (kElementBytes == 2) {
        ptx::ldmatrix_x4_trans(fragments[i],
                               tile + Tile::get_offset(lane % 16, chunk + 2 * i + lane / 16));
      } else {
        UNROLL for (int j = 0; j < 4; ++j) {
          const uint32_t offset = Tile::get_offset(lane % 4, chunk + 4 * i + j / 2 * 2 + lane / 16);
          fragments[i][j] =
              ptx::ld_shared_b32(tile + offset + j % 2 * 4 * kRowBytes + lane / 4 % 4 * 4);
        }
      }
    }
  }
};

template <class Problem, class Config>
class BatchedLoader {
  static constexpr int kStageKBytes = Config::kStageKBytes;
  using SmemTileA = SmemTile<Config::kBlockM, kStageKBytes, Config::kThreads>;
  using SmemTileB = SmemTile<Config::kBlockN, kStageKBytes, Config::kThreads>;
  using NMajorTileB =
      NMajorTile<typename Problem::Input, Config::kBlockN, kStageKBytes, Config::kThreads>;

 public:
  using Arguments = BatchedGemmArguments;
  static constexpr bool kIsBConstant = false;

  DEVICE explicit BatchedLoader(const Arguments& arguments) : arguments_(arguments) {
    const int rows = arguments.a.rows;
    const TileScheduler<Config::kBlockM, Config::kBlockN> scheduler(rows, arguments.gemm.columns);
    const int batch = blockIdx.x / scheduler.count();
    const Coord origin = scheduler[blockIdx.x % scheduler.count()];
    tile = {batch * rows + origin.row, origin.column};
    end_row = (batch + 1) * rows;
    a_ = make_cursor<SmemTileA>(arguments.a, batch, origin.row, 0);
    b_ = Problem::kIsBKMajor
             ? make_cursor<SmemTileB>(arguments.b, batch, origin.column, 0)
             : make_cursor<typename NMajorTileB::Tile>(
                   arguments.b, batch, 0, int64_t{origin.column} * NMajorTileB::kElementBytes);
  }

  static constexpr bool has_tile = true;
  Coord tile;
  int end_row;

  DEVICE const GemmArguments& gemm_arguments() const { return arguments_.gemm; }
  DEVICE int k_block_count() const {
    return (arguments_.a.pitch + kStageKBytes - 1) / kStageKBytes;
  }

  DEVICE void copy_a(auto& destination, int k_block) const {
    copy<SmemTileA>(destination, a_, arguments_.a.pitch, 0, k_block * SmemTileA::kRowChunks);
  }

  DEVICE void copy_b(auto& destination, int k_block) const {
    const int64_t pitch = arguments_.b.pitch;
    if constexpr (Problem::kIsBKMajor) {
      copy<SmemTileB>(destination, b_, pitch, 0, k_block * SmemTileB::kRowChunks);
    } else {
      copy<typename NMajorTileB::Tile>(destination, b_, pitch, k_block * NMajorTileB::kRows, 0);
    }
  }

  template <int kCount>
  DEVICE static void load_b_fragments(uint32_t (&fragments)[kCount][4], uint32_t tile, int column,
                                      int k_step) {
    if constexpr (Problem::kIsBKMajor) {
      SmemTileB::load_b_fragments(fragments, tile, column, k_step);
    } else {
      NMajorTileB::load_b_fragments(fragments, tile, column, k_step);
    }
  }

 private:
  // The first chunk that this thread copies, and the extent of the matrix from there on.
  struct Cursor {
    const char* address;
    int remaining_rows;
    int remaining_chunks;
  };

  template <class Tile>
  DEVICE static Cursor make_cursor(const BatchedOperand& operand, int batch, int row,
                                   int64_t byte_offset) {
    row += Tile::get_copy_row();
    byte_offset += Tile::get_copy_chunk() * kVectorBytes;
    const int64_t global_row = map_index(operand.batch_map, batch) * operand.rows + row;
    return {static_cast<const char*>(operand.data) + global_row * operand.pitch + byte_offset,
            operand.rows - row, int((operand.pitch - byte_offset) / kVectorBytes)};
  }

  template <class Tile>
  DEVICE static void copy(auto& destination, const Cursor& source, int64_t pitch, int row,
                          int chunk) {
    const char* address = source.address + row * pitch + int64_t{chunk} * kVectorBytes;
    const int remaining_rows = chunk < source.remaining_chunks ? source.remaining_rows - row : 0;
    Tile::copy(destination, [&](int offset) {
      return ChunkSource{address + offset * pitch, offset < remaining_rows};
    });
  }

  const Arguments& arguments_;
  Cursor a_, b_;
};

}  // namespace onnxopt::cuda
