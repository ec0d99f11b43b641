// The inter-block exchange of hidden states. Each word of a history is its own ready flag: it
// starts as kSentinel, is written once, and is polled until it changes. An exchange then costs one
// round trip to L2, where a separate flag would add a fence and a second round trip.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/lstm/arguments.h"

namespace onnxopt::cuda {

using Vector128 = Words<kVectorBytes / 4>;

inline constexpr uint32_t kSentinel = 0xffffffff;  // NaN, in every type

// Packs one float32 or two 16-bit values. A NaN that equals kSentinel becomes another NaN.
template <class Element>
DEVICE uint32_t pack_history_word(float low, float high) {
  if constexpr (kIsSame<Element, F32>) {
    return min(__float_as_uint(low), kSentinel - 1);
  } else {
    return min(ptx::cvt_to_16x2<Element>(low, high), kSentinel - 1);
  }
}

// The remainder of a lane's row. Bytes beyond it read as zeros.
struct RowSpan {
  const char* address;
  int bytes;

  DEVICE RowSpan advance(int byte_count) const {
    return {address + byte_count, bytes - byte_count};
  }
};

// A warp's chunks of a tile of rows, kStride bytes apart, in mma.sync's B layout.
template <int kChunks, int kStride>
class PolledChunks {
 public:
  Vector128 chunks[kChunks ? kChunks : 1];

  DEVICE void prefetch(RowSpan row) {
    UNROLL for (Vector128& chunk : chunks) chunk = {};
    load(row);
  }

  // Polls until the prefetched `row` is completely written.
  DEVICE void wait(RowSpan row) {
    NO_UNROLL while (kChunks && __any_sync(~0u, has_sentinel())) load(row);
  }

 private:
  DEVICE void load(RowSpan row) {
    UNROLL for (int i = 0; i < kChunks; ++i) {
      if (i * kStride < row.bytes) ptx::ld_relaxed(chunks[i].words, row.address + i * kStride);
    }
  }

  DEVICE bool has_sentinel() const {
    uint32_t max_word = 0;
    UNROLL for (const Vector128& chunk : chunks) {
      UNROLL for (uint32_t word : chunk.words) max_word = max(max_word, word);
    }
    return max_word == kSentinel;
  }
};

// The workspace is uninitialized, so this runs before each wave.
template <class Input, class Element>
DEVICE void initialize_lstm_workspace(const LstmSetupArguments& arguments) {
  constexpr int kElementsPerWord = 4 / kSizeOf<Element>;
  const int64_t thread_index = blockIdx.x * blockDim.x + threadIdx.x,
                thread_count = gridDim.x * blockDim.x;
  ptx::pdl_wait_and_trigger();
  for (int64_t i = thread_index; i < arguments.history_vectors; i += thread_count) {
    static_cast<Vector128*>(arguments.histories)[i] = {kSentinel, kSentinel, kSentinel, kSentinel};
  }
  NO_UNROLL for (int64_t i = thread_index; i < arguments.rows * arguments.words_per_row;
                 i += thread_count) {
    const int64_t row = i / arguments.words_per_row,
                  column = i % arguments.words_per_row * kElementsPerWord;
    const int64_t row_offset = row / arguments.batch * arguments.input_step_stride +
                               row % arguments.batch * arguments.input_batch_stride;
    float values[2] = {};
    UNROLL for (int j = 0; j < kElementsPerWord; ++j) {
      if (column + j >= arguments.features) break;
      values[j] = load_value<Input>(arguments.input, row_offset + column + j);
    }
    arguments.packed_input[i] = pack_history_word<Element>(values[0], values[1]);
  }
}

}  // namespace onnxopt::cuda
