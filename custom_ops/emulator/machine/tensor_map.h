// The emulator's encoding of the 128 opaque bytes of a CUtensorMap.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace emulator {

struct TensorMap {
  static constexpr uint32_t kMagic = 0x70616d74;
  static constexpr int kMaxRank = 5;

  uint64_t address;
  uint64_t unused;  // CUTLASS modifies these bits of a real map to work around a driver bug
  uint32_t magic;
  uint8_t rank, element_bytes;
  uint8_t swizzle_span;  // 16 for none
  bool is_tf32, has_nan_fill;
  uint8_t element_stride[kMaxRank];
  uint16_t box[kMaxRank];
  uint64_t size[kMaxRank];
  uint64_t outer_stride[kMaxRank - 1];  // in bytes, from the second axis on

  // For im2col, `box` holds the channel and pixel counts of one load. The corners are offsets from
  // the ends of the spatial axes (axis 1 onwards), and define the bounding box that a load
  // traverses.
  bool is_im2col;
  int16_t lower_corner[kMaxRank - 2], upper_corner[kMaxRank - 2];

  int64_t get_first_pixel(int axis) const { return lower_corner[axis - 1]; }
  int64_t get_last_pixel(int axis) const {
    return int64_t(size[axis]) - 1 + upper_corner[axis - 1];
  }
  int get_im2col_bits() const { return 16 / (rank - 2); }  // of each corner and each offset
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap), "TensorMap must fit in a CUtensorMap");

}  // namespace emulator
