// Rotates new tokens and appends them to a key-value cache.
#pragma once

#include "cuda/kernels/attention/tiles.cuh"
#include "cuda/kernels/tokens/rotary.cuh"

namespace onnxopt::cuda {

// The last two index CachedAttentionArguments::caches.
enum HeadRole { kQueryRole = -1, kKeyRole, kValueRole };

// One head of one new token.
struct NewRow {
  int role, head, token;
};

// A thread's vector of a new row: rotated, unless it is a value.
template <class Problem>
class NewVector {
  using Element = typename Problem::Element;
  using Rotation = typename Problem::Rotation;
  static constexpr int kLength = Rotation::kVectorLength;

 public:
  static constexpr int kCountPerRow = Rotation::kVectorsPerHead;

  // Called by a whole warp, with consecutive values of `index` from a multiple of 32.
  DEVICE NewVector(const CachedAttentionArguments& arguments, int batch,
                   const CachedSequence& sequence, NewRow row, uint32_t index, bool is_valid)
      : column_(index % kCountPerRow * kLength) {
    const bool is_query = row.role == kQueryRole;
    const auto& source = is_query ? arguments.query : arguments.caches[row.role].new_rows;
    const int scale_row = row.head + !is_query * arguments.key_value_heads * arguments.group_size;
    const int position = row.token + (Problem::kHasLengths ? sequence.first_new_row : 0);
    Rotation::apply(source.get_row(batch, row.head, row.token),
                    arguments.norm_scale + int64_t{scale_row} * Problem::kHeadDim,
                    {arguments.cos, arguments.sin, batch, position}, arguments.epsilon, column_,
                    is_valid, row.role != kValueRole, values_);
  }

  // `get_pointer(byte_offset)` locates a part of the row that lies within one 16-byte chunk.
  template <class GetPointer>
  DEVICE void store(GetPointer get_pointer) const {
    constexpr int kChunkLength = kVectorBytes / kSizeOf<Element>;
    constexpr int kStoreLength = kLength < kChunkLength ? kLength : kChunkLength;
    UNROLL for (int first = 0; first < kLength; first += kStoreLength) {
      float values[kStoreLength];
      UNROLL for (int i = 0; i < kStoreLength; ++i) values[i] = values_[first + i];
      char* const destination = get_pointer((column_ + first) * kSizeOf<Element>);
      Vector<Element, kStoreLength, true>::store(
          reinterpret_cast<typename Element::Bits*>(destination), values, kStoreLength);
    }
  }

  DEVICE void store(char* row) const {
    store([=](int byte_offset) { return row + byte_offset; });
  }

 private:
  const int column_;
  float values_[kLength];
};

// Thread `thread` of `thread_count` writes its share of one head's `rows` in the present: copies
// of the past, or zeros if `past` is null.
template <class Problem>
DEVICE void fill_present_rows(char* present, const char* past, Range rows, int64_t thread,
                              int64_t thread_count) {
  constexpr int kRowVectors = Problem::kHeadDim * kSizeOf<typename Problem::Element> / kVectorBytes;
  constexpr int kLoadsInFlight = 4;
  const int64_t end = int64_t{rows.end} * kRowVectors;
  NO_UNROLL for (int64_t first = int64_t{rows.begin} * kRowVectors + thread; first < end;
                 first += kLoadsInFlight * thread_count) {
    uint4 vectors[kLoadsInFlight] = {};
    UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t index = first + i * thread_count;
      if (past && index < end) vectors[i] = reinterpret_cast<const uint4*>(past)[index];
    }
    UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t index = first + i * thread_count;
      if (index < end) reinterpret_cast<uint4*>(present)[index] = vectors[i];
    }
  }
}

// Zeroes the rows after the new ones, unless the cache is updated in place.
template <class Problem>
DEVICE void zero_unused_rows(const CachedAttentionArguments& arguments, int batch, int head,
                             const CachedSequence& sequence, int64_t thread, int64_t thread_count) {
  if constexpr (Problem::kHasLengths) {
    const Range rows = {sequence.first_new_row + sequence.new_row_count,
                        arguments.cache_rows.present_rows};
    NO_UNROLL for (const CacheOperands& cache : arguments.caches) {
      if (cache.is_in_place) continue;
      fill_present_rows<Problem>(cache.present.get_row(batch, head), nullptr, rows, thread,
                                 thread_count);
    }
  }
}

// The first kernel of a prefill. It writes the whole present, and the rotated queries.
template <class Problem>
DEVICE void append_to_cache(const CachedAttentionArguments& arguments) {
  const uint32_t batch = blockIdx.x / arguments.blocks_per_sequence,
                 block = blockIdx.x % arguments.blocks_per_sequence;
  const uint32_t key_heads = arguments.key_value_heads;
  ptx::pdl_wait_and_trigger();
  const CachedSequence sequence = arguments.cache_rows.load_sequence<Problem::kHasLengths>(batch);

  if (block >= arguments.token_blocks) {
    const uint32_t copy_block = block - arguments.token_blocks, head = copy_block % key_heads;
    const uint32_t blocks_per_head =
        (arguments.blocks_per_sequence - arguments.token_blocks) / key_heads;
    const int64_t thread = int64_t{copy_block / key_heads} * blockDim.x + threadIdx.x;
    const int64_t thread_count = int64_t{blocks_per_head} * blockDim.x;
    NO_UNROLL for (const CacheOperands& cache : arguments.caches) {
      if (cache.is_in_place) continue;
      fill_present_rows<Problem>(cache.present.get_row(batch, head),
                                 cache.past.get_row(batch, head), {0, sequence.first_new_row},
                                 thread, thread_count);
    }
    return zero_unused_rows<Problem>(arguments, batch, head, sequence, thread, thread_count);
  }

  // A token's rows are its keys, its values, and then its queries if those are rotated.
  const uint32_t query_heads = arguments.rotated_query.data ? key_heads * arguments.group_size : 0;
  const uint32_t index = block * blockDim.x + threadIdx.x;
  const uint32_t row_index = index / NewVector<Problem>::kCountPerRow;
  const uint32_t row_count = 2 * key_heads + query_heads;
  const int token = row_index / row_count, head = row_index % row_count;
  const int section = (head >= key_heads) + (head >= 2 * key_heads);
  const bool is_query = section == 2;
  const NewRow row = {is_query ? kQueryRole : section, int(head - section * key_heads), token};
  const bool is_valid = token < sequence.new_row_count;
  const NewVector<Problem> vector(arguments, batch, sequence, row, index, is_valid);
  if (!is_valid) return;
  const auto& destination = is_query ? arguments.rotated_query : arguments.caches[section].present;
  vector.store(destination.get_row(batch, row.head, token + !is_query * sequence.first_new_row));
}

}  // namespace onnxopt::cuda
