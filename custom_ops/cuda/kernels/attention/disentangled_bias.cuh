// Writes the two position terms of disentangled attention as the bias of the attention kernel.
//
// A thread block computes a square tile. For each term it multiplies the tile's queries or keys by
// the table rows of all its distances. A warp computes only the band of that product that its rows
// need, and shifts each row into the tile through shared memory.
#pragma once

#include "cuda/kernels/attention/mma_gemms.cuh"
#include "cuda/kernels/common/vector.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class DisentangledBias {
  using Element = typename Problem::Element;
  static constexpr int kSide = Config::kBlockM, kPitch = kSide + 8;
  using RowTile = HeadSmemTile<Problem, Config, kSide>;
  using TableTile = HeadSmemTile<Problem, Config, Config::kBlockN>;
  using Band = AccumulatorTile<kMmaM, kSide + kMmaM>;
  static constexpr int kOperandBytes = RowTile::kBytes + TableTile::kBytes;
  static_assert(Config::kBlockN == 2 * kSide && Config::kWarpM == kMmaM,
                "a tile has 2 * kSide - 1 distances, and a warp takes kMmaM of its rows");
  static_assert(kOperandBytes + kSide * kPitch * sizeof(float) <= Config::kSharedBytes,
                "the operands and the tile must fit in kSharedBytes");

 public:
  // Positions count from the start of the padded sequence, as the attention kernel's bias does.
  DEVICE explicit DisentangledBias(const DisentangledBiasArguments& arguments)
      : arguments_(arguments) {
    const uint32_t side_tiles = arguments.row_tiles, row_tile = blockIdx.x / side_tiles;
    const uint32_t batch_head = row_tile / side_tiles;
    first_key_ = blockIdx.x % side_tiles * kSide;
    first_query_ = row_tile % side_tiles * kSide;
    head_ = batch_head % arguments.key_value_heads;
    batch_ = batch_head / arguments.key_value_heads;
    sequence_ = arguments.row_map.offsets ? arguments.row_map.load_sequence(batch_)
                                          : PackedSequence{0, 0, arguments.keys};
  }

  DEVICE void run() const {
    ptx::pdl_wait_and_trigger();
    if (min(first_query_, first_key_) + kSide <= sequence_.start ||
        max(first_query_, first_key_) >= sequence_.start + sequence_.length) {
      return;
    }
    float* const tile = get_smem_pointer<float>(kOperandBytes);
    const int distance = first_query_ - first_key_;
    load_rows(arguments_.query, first_query_);
    load_table(0, distance + kSide - 1, -1);
    multiply([&](int query, int key, float value) { tile[query * kPitch + key] = value; });
    load_rows(arguments_.key, first_key_);
    load_table(1, distance - kSide + 1, 1);
    multiply([&](int key, int query, float value) { tile[query * kPitch + key] += value; });
    store(tile);
  }

 private:
  DEVICE static RowTile get_row_tile() { return {ptx::get_dynamic_smem_address()}; }
  DEVICE static TableTile get_table_tile() { return {get_row_tile().address + RowTile::kBytes}; }

  DEVICE void load_rows(const HeadTensor<const char>& tensor, int first_position) const {
    get_row_tile().copy([&](int row) {
      const int index = first_position + row - sequence_.start;
      return ChunkSource{tensor.get_row(batch_, head_, sequence_.offset + index),
                         uint32_t(index) < uint32_t(sequence_.length)};
    });
  }

  // An index that is out of range loads zeros.
  DEVICE void load_table(int term, int first_distance, int step) const {
    const int max_distance = arguments_.max_distance;
    const int32_t* const indices = arguments_.indices + term * (2 * max_distance + 1);
    get_table_tile().copy([&](int row) {
      const int distance = min(max(first_distance + row * step, -max_distance), max_distance);
      const int index = resolve_index(indices[max_distance + distance], arguments_.table_rows);
      return ChunkSource{arguments_.tables.get_row(term, head_, index), index >= 0};
    });
  }

  // Calls `function(row, column, value)` with the product of `row` and of the table tile's row
  // `kSide - 1 - row + column`.
  template <class Function>
  DEVICE static void multiply(Function function) {
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    const int warp_row = threadIdx.x / kWarpSize * kMmaM;
    Band band;
    MmaAttentionGemms<Problem, Config>(warp_row, kSide - kMmaM - warp_row)
        .compute_qk(band, get_row_tile(), get_table_tile(), [] {});
    band.for_each([&](float value, int row, int i) {
      const int band_row = Band::get_warp_row(row);
      const int column = Band::first_column() + Band::column_offset(i) + band_row - (kMmaM - 1);
      if (uint32_t(column) < kSide) function(warp_row + band_row, column, value);
    });
    __syncthreads();
  }

  // The bias is padded to whole tiles.
  DEVICE void store(const float* tile) const {
    constexpr int kLength = kVectorBytes / kSizeOf<Element>, kVectorsPerRow = kSide / kLength;
    const ScoreTensor& bias = arguments_.bias;
    auto* const output = static_cast<typename Element::Bits*>(const_cast<void*>(bias.data)) +
                         batch_ * bias.batch_stride + head_ * bias.head_stride + first_key_;
    UNROLL for (int first = 0; first < kSide * kVectorsPerRow; first += Config::kThreads) {
      const int row = (first + threadIdx.x) / kVectorsPerRow;
      const int column = threadIdx.x % kVectorsPerRow * kLength;
      float values[kLength];
      UNROLL for (int i = 0; i < kLength; i += 4) {
        const float4 loaded = *reinterpret_cast<const float4*>(tile + row * kPitch + column + i);
        values[i] = loaded.x, values[i + 1] = loaded.y;
        values[i + 2] = loaded.z, values[i + 3] = loaded.w;
      }
      UNROLL for (float& value : values) value *= arguments_.position_scale;
      Vector<Element, kLength, true>::store(
          output + (first_query_ + row) * bias.query_stride + column, values, kLength);
    }
  }

  const DisentangledBiasArguments& arguments_;
  int batch_, head_, first_query_, first_key_;
  PackedSequence sequence_;
};

}  // namespace onnxopt::cuda
