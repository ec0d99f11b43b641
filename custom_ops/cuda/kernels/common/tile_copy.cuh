// The destinations of a tile's copy from global to shared memory. Each 16-byte chunk that a thread
// copies has a `slot`, a compile-time index, and an `offset` in the tile.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onnxopt::cuda {

struct ChunkSource {
  const char* address;
  bool is_valid;  // if not, the chunk is zero-filled
};

// Writes shared memory directly.
struct DirectCopy {
  uint32_t tile;

  DEVICE void copy(int, uint32_t offset, ChunkSource source) const {
    ptx::cp_async(tile + offset, source.address, source.is_valid);
  }
  // A slot may also have one 4-byte word.
  DEVICE void copy_word(int, uint32_t offset, ChunkSource source) const {
    ptx::cp_async_word(tile + offset, source.address, source.is_valid);
  }
  DEVICE void set(int, uint32_t offset, uint4 chunk) const { ptx::st_shared(tile + offset, chunk); }
};

// Holds the chunks in registers until `store`, so that their loads overlap other work on a GPU
// without cp.async. Unused slots take no registers.
template <int kSlots>
class RegisterCopy {
 public:
  DEVICE void copy(int slot, uint32_t offset, ChunkSource source) {
    set(slot, offset, ptx::ld_chunk(source.address, source.is_valid));
  }

  DEVICE void copy_word(int slot, uint32_t offset, ChunkSource source) {
    words_[slot] = {source.is_valid ? ptx::ld_global_bits<4>(source.address) : 0, offset, true};
  }

  DEVICE void set(int slot, uint32_t offset, uint4 chunk) { chunks_[slot] = {chunk, offset, true}; }

  DEVICE void store(uint32_t tile) const {
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      if (chunks_[slot].is_used) ptx::st_shared(tile + chunks_[slot].offset, chunks_[slot].value);
      if (words_[slot].is_used) ptx::st_shared_b32(tile + words_[slot].offset, words_[slot].value);
    }
  }

 private:
  template <class Value>
  struct Slot {
    Value value;
    uint32_t offset;
    bool is_used = false;
  };

  Slot<uint4> chunks_[kSlots];
  Slot<uint32_t> words_[kSlots];
};

}  // namespace onnxopt::cuda
