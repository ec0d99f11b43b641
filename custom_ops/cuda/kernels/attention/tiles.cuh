// Attention tiling: query blocks, key blocks, and their layouts in registers and shared memory.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/common/mma_tiles.cuh"

namespace onnxopt::cuda {

inline constexpr int kMmaM = 16;     // of one mma.sync, and of one warp in a wgmma
inline constexpr int kQuadSize = 4;  // adjacent lanes that hold the same rows
inline constexpr uint32_t kFullWarpMask = ~0u;

enum class MaskMode { kNone, kKeys, kKeyWeights, kFull };

template <MaskMode kMask>
constexpr bool kIsKeyMask = kMask == MaskMode::kKeys || kMask == MaskMode::kKeyWeights;

DEVICE int get_lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that `value` is equal in all lanes, so that it can use a uniform register.
DEVICE uint32_t make_warp_uniform(uint32_t value) { return __shfl_sync(kFullWarpMask, value, 0); }

template <class Value>
DEVICE Value* get_smem_pointer(int offset) {
  // nvcc 13.0 may hang on converting ptx::get_dynamic_smem_address() back to a pointer.
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  return reinterpret_cast<Value*>(shared_memory + offset);
}

// A thread's accumulators in the tensor cores' layout: two rows of each 16-row tile, and two
// adjacent columns of every eight.
template <int kWarpM, int kColumns>
struct AccumulatorTile {
  static constexpr int kMTiles = kWarpM / kMmaM, kRows = 2 * kMTiles, kValuesPerRow = kColumns / 4;

  float m_tiles[kMTiles][kColumns / 2];

  DEVICE float& at(int row, int i) { return m_tiles[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2]; }

  DEVICE static int get_warp_row(int row) { return row * 8 + get_lane_index() / kQuadSize; }
  DEVICE static int first_column() { return get_lane_index() % kQuadSize * 2; }
  DEVICE static int column_offset(int i) { return i / 2 * 8 + i % 2; }

  // Calls `function(value, row, i)`.
  template <class Function>
  DEVICE void for_each(Function function) {
    UNROLL for (int i = 0; i < kValuesPerRow; ++i) {
      UNROLL for (int row = 0; row < kRows; ++row) function(at(row, i), row, i);
    }
  }

  // Converts 16 columns of one M tile to the A fragment of the next GEMM.
  template <class Element>
  DEVICE void downcast(uint32_t (&destination)[4], int m_tile, int k_step) const {
    const float* source = &m_tiles[m_tile][8 * k_step];
    UNROLL for (int i = 0; i < 4; ++i) {
      destination[i] = ptx::cvt_to_16x2<Element>(source[2 * i], source[2 * i + 1]);
    }
  }
};

// Rows of Q, K or V in shared memory, zero-padded to Config::kHeadDimPadded and split into swizzled
// panels. Panels of 128 bytes have the layout that wgmma reads.
template <class Problem, class Config, int kRows>
struct HeadSmemTile {
  static constexpr int kRowBytes = Config::kHeadDimPadded * kSizeOf<typename Problem::Element>;
  static constexpr int kHeadBytes = Problem::kHeadDim * kSizeOf<typename Problem::Element>;
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kPanelBytes = kRowBytes % kBlockKBytes ? kBlockKBytes / 2 : kBlockKBytes;
  static constexpr int kPanelChunks = kPanelBytes / kVectorBytes;
  static constexpr int kRowsPerCopy = Config::kThreads / kPanelChunks;
  static_assert(kRowsPerCopy % 8 == 0 || 8 % kRowsPerCopy == 0,
                "copies must not straddle the swizzle period of 8 rows");

  static constexpr int kPanelCount = kRowBytes / kPanelBytes;
  using Registers = RegisterCopy<kCeilDiv<kRows, kRowsPerCopy> * kPanelCount>;

  uint32_t address;

  // `row_offset` is a multiple of 8. It and `byte_offset` cost nothing if they are constants.
  DEVICE uint32_t get_address(int row_offset, int byte_offset, uint32_t row = 0,
                              uint32_t chunk = 0) const {
    return address + (byte_offset / kPanelBytes * kRows + row_offset) * kPanelBytes +
           swizzle<kPanelBytes>(row, byte_offset % kPanelBytes / kVectorBytes + chunk);
  }

  template <class Value>
  DEVICE Value* get_pointer(int row, int byte_offset) const {
    const uint32_t offset = get_address(0, byte_offset, row) + byte_offset % kVectorBytes;
    return get_smem_pointer<Value>(offset - ptx::get_dynamic_smem_address());
  }

  DEVICE static int get_copy_row() { return threadIdx.x / kPanelChunks; }

  template <class GetSource>
  DEVICE void copy(GetSource get_next_row) const {
    copy(DirectCopy{address}, get_next_row);
  }

  // `get_next_row(row)` is called for each of this thread's rows in ascending order.
  template <class GetSource>
  DEVICE static void copy(auto&& destination, GetSource get_next_row) {
    const int chunk = threadIdx.x % kPanelChunks;
    if (kRows < kRowsPerCopy && get_copy_row() >= kRows) return;
    UNROLL for (int offset = 0; offset < kRows; offset += kRowsPerCopy) {
      const ChunkSource row = get_next_row(get_copy_row() + offset);
      UNROLL for (int panel = 0; panel < kRowBytes; panel += kPanelBytes) {
        const int byte_offset = panel + chunk * kVectorBytes;
        const bool is_in_head = panel + kPanelBytes <= kHeadBytes || byte_offset < kHeadBytes;
        destination.copy(
            offset / kRowsPerCopy * kPanelCount + panel / kPanelBytes,
            HeadSmemTile{}.get_address(offset / 8 * 8, panel, get_copy_row() + offset % 8, chunk),
            {row.address + byte_offset, row.is_valid && is_in_head});
      }
    }
  }
};

struct Range {
  int begin;
  int end;
};

struct QueryIndex {
  int head;
  int index;
};

// The query rows of one thread block. In a packed batch, query and key indices count from the
// sequence's first kept row, which leaves the causal mask unchanged.
// With kHasLengths, the constructor waits for the previous kernel and reads the last index.
template <class Problem, int kRows, bool kHasLengths = Problem::kHasLengths>
class QueryBlock {
 public:
  // With a causal mask, later rows have more keys, so they are scheduled first.
  DEVICE QueryBlock(const AttentionArguments& arguments, uint32_t block_index)
      : arguments_(arguments) {
    const uint32_t batch_head = block_index / arguments.row_tiles,
                   tile = block_index % arguments.row_tiles;
    first_row_ = (Problem::kIsCausal ? arguments.row_tiles - 1 - tile : tile) * kRows;
    batch_ = batch_head / arguments.key_value_heads;
    key_head_ = batch_head % arguments.key_value_heads;
    sequence_ = {0, 0, arguments.keys};
    row_count_ = arguments.rows;
    if (kIsKeyMask<Problem::kMask> && arguments.row_map.offsets) {
      sequence_ = arguments.row_map.load_sequence(batch_);
      row_count_ = sequence_.length * arguments.group_size;
    }
    if constexpr (kHasLengths) {
      ptx::pdl_wait_and_trigger();
      cached_sequence_ = arguments.cache_rows.load_sequence<true>(batch_);
      sequence_.length = cached_sequence_.key_count;
    }
  }

  DEVICE int batch() const { return batch_; }
  DEVICE int key_head() const { return key_head_; }
  DEVICE bool is_first_of_head() const { return first_row_ == 0; }

  DEVICE CachedSequence get_cached_sequence() const {
    return kHasLengths ? cached_sequence_ : arguments_.cache_rows.load_sequence<false>(batch_);
  }

  // Not positive for a block past the end of a packed sequence.
  DEVICE int count() const { return min(kRows, row_count_ - first_row_); }
  DEVICE const PackedSequence& sequence() const { return sequence_; }

  // Rows past the end are clamped to the last, so that only stores need a bounds check.
  DEVICE QueryIndex operator[](int row) const {
    const uint32_t packed_row = min(first_row_ + row, row_count_ - 1),
                   group_size = arguments_.group_size;
    const uint32_t index =
        __umulhi(packed_row * 2, arguments_.group_multiplier) >> arguments_.group_shift;
    return {int(key_head_ * group_size + packed_row - index * group_size), int(index)};
  }

  template <class Byte>
  DEVICE int64_t get_offset(const HeadTensor<Byte>& tensor, int row) const {
    const QueryIndex query = (*this)[row];
    return batch_ * tensor.batch_stride + query.head * tensor.head_stride +
           (sequence_.offset + query.index) * tensor.row_stride;
  }

  template <class Value>
  DEVICE const Value* get_row_pointer(const ScoreTensor& tensor, int row) const {
    const QueryIndex query = (*this)[row];
    return static_cast<const Value*>(tensor.data) + batch_ * tensor.batch_stride +
           query.head * tensor.head_stride + (sequence_.start + query.index) * tensor.query_stride +
           sequence_.start * tensor.key_stride;
  }

  DEVICE const char* get_kv_head(const HeadTensor<const char>& tensor) const {
    return tensor.data + batch_ * tensor.batch_stride + key_head_ * tensor.head_stride +
           sequence_.offset * tensor.row_stride;
  }

  // The key at the query's own position: the last one that a causal mask leaves visible.
  DEVICE int get_diagonal(int row) const {
    const int index = (*this)[row].index;
    return kHasLengths ? min(index + cached_sequence_.first_new_row, sequence_.length - 1)
                       : index + arguments_.causal_shift;
  }

  // The keys that the causal mask and the sliding window leave visible to any of the rows. The end
  // may exceed the key count.
  DEVICE Range get_band() const {
    const int last_diagonal = get_diagonal(kRows - 1), window = arguments_.sliding_window;
    const int end = Problem::kIsCausal    ? last_diagonal + 1
                    : Problem::kHasWindow ? last_diagonal + window
                                          : sequence_.length;
    return {Problem::kHasWindow ? max(0, get_diagonal(0) - window + 1) : 0, max(0, end)};
  }

 private:
  const AttentionArguments& arguments_;
  int first_row_, row_count_, batch_, key_head_;
  PackedSequence sequence_;
  CachedSequence cached_sequence_;
};

// The key blocks in `all` except those in `gap`, which is a subrange and may be empty.
struct BlockSequence {
  Range all, gap;

  DEVICE int skip_gap(int block) const { return block == gap.begin ? gap.end : block; }
  DEVICE int first() const { return skip_gap(all.begin); }
  DEVICE bool has_block(int block) const { return block < all.end; }
};

}  // namespace onnxopt::cuda
