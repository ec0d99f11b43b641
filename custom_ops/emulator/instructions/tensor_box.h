// The box of a tensor that one TMA instruction copies, as rows along the innermost axis.
#pragma once

#include <cstring>

#include "machine/tensor_map.h"
#include "ptx/decoder.h"

namespace emulator {

struct BoxOperands {
  Address map;
  std::vector<Operand> coordinates;
  bool is_im2col;
  std::vector<Operand> offsets;  // of the filter tap, along each spatial axis

  explicit BoxOperands(Decoder& decoder)
      : is_im2col(decoder.consume_one_of({"tile", "im2col"}) == 1) {
    map = decoder.consume_address(&coordinates);
    decoder.check_supported(decoder.expect_one_of({"1d", "2d", "3d", "4d", "5d"}) + 1u ==
                            coordinates.size());
  }

  // In a load, the mbarrier address lies between the coordinates and the offsets.
  void consume_offsets(Decoder& decoder) {
    if (!is_im2col) return;
    offsets = decoder.consume_sources();
    decoder.check_supported(offsets.size() + 2 == coordinates.size());
  }
};

class Box {
 public:
  struct Segment {
    uint64_t address;        // of the first byte that is inside the tensor
    uint32_t skipped_bytes;  // bytes of the row before that one
    uint32_t size;
  };

  Box(Warp& warp, int lane, const BoxOperands& operands) {
    read_map(warp, lane, operands.map);
    ENFORCE(map.rank == operands.coordinates.size(), CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "the tensor map has rank=%d, but the instruction has %zu coordinates", map.rank,
            operands.coordinates.size());
    ENFORCE(map.is_im2col == operands.is_im2col, CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "the tensor map's mode is %s, which differs from the instruction's",
            map.is_im2col ? "im2col" : "tile");
    for (int axis = 0; axis < map.rank; ++axis) {
      start_[axis] = warp.get<int32_t>(operands.coordinates[axis], lane);
    }
    check_alignment(start_[0] * map.element_bytes, 16, "innermost TMA coordinate, in bytes");
    row_bytes = map.box[0] * map.element_bytes;
    if (map.is_im2col) {
      row_count = map.box[1];
      init_im2col(warp, lane, operands.offsets);
    } else {
      for (int axis = 1; axis < map.rank; ++axis) row_count *= count_elements_along(axis);
    }
  }

  bool has_negative_coordinate() const {
    return *std::min_element(start_.begin(), start_.end()) < 0;
  }

  Segment clip_row(uint32_t row) const {
    const int64_t first = std::max<int64_t>(start_[0], 0);
    const int64_t end = std::min<int64_t>(start_[0] + map.box[0], map.size[0]);
    if (first >= end) return {};
    const Coordinates index =
        map.is_im2col ? get_im2col_coordinates(row) : get_tiled_coordinates(row);
    uint64_t address = map.address + first * map.element_bytes;
    for (int axis = 1; axis < map.rank; ++axis) {
      if (static_cast<uint64_t>(index[axis]) >= map.size[axis]) return {};
      address += index[axis] * map.outer_stride[axis - 1];
    }
    return {address, static_cast<uint32_t>((first - start_[0]) * map.element_bytes),
            static_cast<uint32_t>((end - first) * map.element_bytes)};
  }

  TensorMap map;
  uint32_t row_count = 1, row_bytes;

 private:
  using Coordinates = std::array<int64_t, TensorMap::kMaxRank>;

  void read_map(Warp& warp, int lane, Address address) {
    const Location location = resolve_address(StateSpace::kGeneric, address.evaluate(warp, lane));
    ENFORCE(location.space == StateSpace::kGlobal || location.space == StateSpace::kParameter,
            kUndefinedBehaviorError,
            "a tensor map must be a __grid_constant__ parameter or in global memory");
    check_alignment(location.address, 64, "tensor map");
    for (uint32_t i = 0; i < sizeof map; i += 8) {
      std::memcpy(
          reinterpret_cast<uint8_t*>(&map) + i,
          access_memory<AccessType::kRead>(warp, lane, location.space, location.address + i, 8), 8);
    }
    ENFORCE(map.magic == TensorMap::kMagic, CUDA_ERROR_ILLEGAL_INSTRUCTION,
            "%#lx does not hold a tensor map", location.address);
  }

  uint32_t count_elements_along(int axis) const {
    return (map.box[axis] + map.element_stride[axis] - 1) / map.element_stride[axis];
  }

  Coordinates get_tiled_coordinates(uint32_t row) const {
    Coordinates index = start_;
    for (int axis = 1; axis < map.rank; row /= count_elements_along(axis++)) {
      index[axis] += row % count_elements_along(axis) * map.element_stride[axis];
    }
    return index;
  }

  void init_im2col(const Warp& warp, int lane, const std::vector<Operand>& offsets) {
    for (int axis = 1; axis < map.rank - 1; ++axis) {
      ENFORCE(start_[axis] >= map.get_first_pixel(axis) && start_[axis] <= map.get_last_pixel(axis),
              CUDA_ERROR_ILLEGAL_INSTRUCTION,
              "im2col coordinate %ld of axis %d is outside the bounding box, %ld to %ld",
              start_[axis], axis, map.get_first_pixel(axis), map.get_last_pixel(axis));
      tap_[axis] = warp.get<uint16_t>(offsets[axis - 1], lane);
      ENFORCE(tap_[axis] >> map.get_im2col_bits() == 0, kUndefinedBehaviorError,
              "im2col offset=%ld does not fit in the %d bits of rank=%d", tap_[axis],
              map.get_im2col_bits(), map.rank);
    }
  }

  // Pixels advance to the end of the bounding box, then wrap to its start in the next row or image.
  Coordinates get_im2col_coordinates(int64_t pixel_index) const {
    Coordinates index = start_;
    for (int axis = 1; axis < map.rank - 1; ++axis) {
      const int64_t stride = map.element_stride[axis];
      const int64_t remaining_pixel_count = (map.get_last_pixel(axis) - start_[axis]) / stride + 1;
      const int64_t axis_pixel_count =
          (map.get_last_pixel(axis) - map.get_first_pixel(axis)) / stride + 1;
      if (pixel_index < remaining_pixel_count) {
        index[axis] += std::exchange(pixel_index, 0) * stride;
      } else {
        index[axis] = map.get_first_pixel(axis) +
                      (pixel_index - remaining_pixel_count) % axis_pixel_count * stride;
        pixel_index = (pixel_index - remaining_pixel_count) / axis_pixel_count + 1;
      }
      index[axis] += tap_[axis];
    }
    index[map.rank - 1] += pixel_index;
    return index;
  }

  Coordinates start_{}, tap_{};
};

}  // namespace emulator
