// Tensor map encoding, with the argument constraints that cuda.h documents.
#include <algorithm>
#include <cstring>

#include "api/entry_point.h"
#include "machine/tensor_map.h"

namespace emulator {
namespace {

struct ElementType {
  uint8_t bytes;
  bool is_float = false, is_tf32 = false;
};

ElementType get_element_type(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return {1};
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
      return {2};
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
      return {4};
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
      return {8};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return {2, true};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return {4, true};
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
      return {4, true, true};
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return {8, true};
    default:
      fail_not_implemented("tensor map data type", type);
  }
}

// The arguments common to tiled and im2col maps.
struct MapArguments {
  CUtensorMap* result;
  CUtensorMapDataType data_type;
  cuuint32_t rank;
  void* address;
  const cuuint64_t *sizes, *strides;
  const cuuint32_t* element_strides;
  CUtensorMapInterleave interleave;
  CUtensorMapSwizzle swizzle;
  CUtensorMapL2promotion l2_promotion;
  CUtensorMapFloatOOBfill oob_fill;

  // `set_box(map)` sets the box dimensions and returns the box's row count.
  void encode(auto set_box) const {
    TensorMap map = make_tensor_map();
    set_axes(map);
    const uint64_t row_count = set_box(map);
    const uint32_t row_bytes = map.box[0] * map.element_bytes;
    ENFORCE(row_count * row_bytes <= get_gpu_spec().shared_bytes_per_multiprocessor(),
            CUDA_ERROR_INVALID_VALUE, "a box of %lu bytes does not fit in shared memory",
            row_count * row_bytes);
    ENFORCE(row_bytes % 16 == 0, CUDA_ERROR_INVALID_VALUE,
            "the box's inner dimension of %u bytes is not a multiple of 16", row_bytes);
    if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE) {
      ENFORCE(row_bytes <= map.swizzle_span, CUDA_ERROR_INVALID_VALUE,
              "the box's inner dimension of %u bytes exceeds the swizzle span of %d", row_bytes,
              map.swizzle_span);
      ENFORCE(row_bytes == map.swizzle_span, CUDA_ERROR_NOT_SUPPORTED,
              "an inner box dimension of %u bytes with a swizzle span of %d is not implemented",
              row_bytes, map.swizzle_span);
    }
    *result = {};
    std::memcpy(result, &map, sizeof map);
  }

  TensorMap make_tensor_map() const {
    require_hopper("TMA");
    ENFORCE(result && sizes && strides && element_strides, CUDA_ERROR_INVALID_VALUE,
            "tensorMap, globalDim, globalStrides or elementStrides is null");
    ENFORCE(reinterpret_cast<uint64_t>(result) % 64 == 0, CUDA_ERROR_INVALID_VALUE,
            "tensorMap=%p must be aligned to 64 bytes", static_cast<void*>(result));
    ENFORCE(address && reinterpret_cast<uint64_t>(address) % 16 == 0, CUDA_ERROR_INVALID_VALUE,
            "globalAddress=%p must be non-null and aligned to 16 bytes", address);
    ENFORCE(rank >= 1 && rank <= TensorMap::kMaxRank, CUDA_ERROR_INVALID_VALUE,
            "tensorRank=%u must be from 1 to 5", rank);
    ENFORCE(l2_promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CUDA_ERROR_INVALID_VALUE,
            "unknown l2Promotion=%d", l2_promotion);
    if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) fail_not_implemented("interleave", interleave);
    if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B) fail_not_implemented("swizzle", swizzle);
    const ElementType type = get_element_type(data_type);
    TensorMap map{.address = reinterpret_cast<uint64_t>(address),
                  .magic = TensorMap::kMagic,
                  .rank = static_cast<uint8_t>(rank),
                  .element_bytes = type.bytes,
                  .swizzle_span = static_cast<uint8_t>(16 << swizzle),
                  .is_tf32 = type.is_tf32,
                  .has_nan_fill = oob_fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE};
    ENFORCE(type.is_float || !map.has_nan_fill, CUDA_ERROR_INVALID_VALUE,
            "only floating-point types can be filled with NaN, not tensorDataType=%d", data_type);
    return map;
  }

  void set_axes(TensorMap& map) const {
    for (int axis = 0; axis < map.rank; ++axis) {
      ENFORCE(sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32, CUDA_ERROR_INVALID_VALUE,
              "globalDim[%d]=%lu must be from 1 to 2^32", axis, sizes[axis]);
      ENFORCE(element_strides[axis] >= 1 && element_strides[axis] <= 8, CUDA_ERROR_INVALID_VALUE,
              "elementStrides[%d]=%u must be from 1 to 8", axis, element_strides[axis]);
      map.size[axis] = sizes[axis];
      map.element_stride[axis] = element_strides[axis];
      if (axis == 0) continue;
      const uint64_t stride = map.outer_stride[axis - 1] = strides[axis - 1];
      ENFORCE(stride % 16 == 0 && stride < uint64_t{1} << 40, CUDA_ERROR_INVALID_VALUE,
              "globalStrides[%d]=%lu must be a multiple of 16 and below 2^40", axis - 1, stride);
    }
    if (element_strides[0] != 1)
      fail_not_implemented("innermost element stride", element_strides[0]);
  }
};

uint64_t set_tiled_box(TensorMap& map, const cuuint32_t* box) {
  ENFORCE(box, CUDA_ERROR_INVALID_VALUE, "boxDim is null");
  uint64_t row_count = 1;
  for (int axis = 0; axis < map.rank; ++axis) {
    ENFORCE(box[axis] >= 1 && box[axis] <= 256, CUDA_ERROR_INVALID_VALUE,
            "boxDim[%d]=%u must be from 1 to 256", axis, box[axis]);
    map.box[axis] = box[axis];
    if (axis > 0)
      row_count *= (box[axis] + map.element_stride[axis] - 1) / map.element_stride[axis];
  }
  return row_count;
}

uint64_t set_im2col_box(TensorMap& map, const int* lower_corner, const int* upper_corner,
                        uint32_t channels_per_pixel, uint32_t pixels_per_column) {
  ENFORCE(lower_corner && upper_corner, CUDA_ERROR_INVALID_VALUE,
          "pixelBoxLowerCorner or pixelBoxUpperCorner is null");
  ENFORCE(map.rank >= 3, CUDA_ERROR_INVALID_VALUE, "tensorRank=%d must be from 3 to 5 for im2col",
          map.rank);
  ENFORCE(channels_per_pixel >= 1 && channels_per_pixel <= 256, CUDA_ERROR_INVALID_VALUE,
          "channelsPerPixel=%u must be from 1 to 256", channels_per_pixel);
  ENFORCE(pixels_per_column >= 1 && pixels_per_column <= 1024, CUDA_ERROR_INVALID_VALUE,
          "pixelsPerColumn=%u must be from 1 to 1024", pixels_per_column);
  if (map.element_stride[map.rank - 1] != 1)
    fail_not_implemented("batch element stride", map.element_stride[map.rank - 1]);
  map.is_im2col = true;
  map.box[0] = channels_per_pixel;
  map.box[1] = pixels_per_column;
  const int limit = 1 << (map.get_im2col_bits() - 1);
  for (int i = 0; i < map.rank - 2; ++i) {
    ENFORCE(std::min(lower_corner[i], upper_corner[i]) >= -limit &&
                std::max(lower_corner[i], upper_corner[i]) < limit,
            CUDA_ERROR_INVALID_VALUE,
            "corners %d and %d of spatial axis %d must be from %d to %d at tensorRank=%d",
            lower_corner[i], upper_corner[i], i, -limit, limit - 1, map.rank);
    map.lower_corner[i] = lower_corner[i];
    map.upper_corner[i] = upper_corner[i];
    ENFORCE(map.get_first_pixel(i + 1) <= map.get_last_pixel(i + 1), CUDA_ERROR_INVALID_VALUE,
            "the bounding box is empty: spatial axis %d runs from %ld to %ld", i,
            map.get_first_pixel(i + 1), map.get_last_pixel(i + 1));
  }
  return pixels_per_column;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType data_type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2_promotion,
                                CUtensorMapFloatOOBfill oob_fill) {
  return run_context_api_call([&] {
    MapArguments{result,          data_type,  rank,    address,      sizes,   strides,
                 element_strides, interleave, swizzle, l2_promotion, oob_fill}
        .encode([&](TensorMap& map) { return set_tiled_box(map, box); });
  });
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* result, CUtensorMapDataType data_type,
                                 cuuint32_t rank, void* address, const cuuint64_t* sizes,
                                 const cuuint64_t* strides, const int* lower_corner,
                                 const int* upper_corner, cuuint32_t channels_per_pixel,
                                 cuuint32_t pixels_per_column, const cuuint32_t* element_strides,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion l2_promotion,
                                 CUtensorMapFloatOOBfill oob_fill) {
  return run_context_api_call([&] {
    MapArguments{result,          data_type,  rank,    address,      sizes,   strides,
                 element_strides, interleave, swizzle, l2_promotion, oob_fill}
        .encode([&](TensorMap& map) {
          return set_im2col_box(map, lower_corner, upper_corner, channels_per_pixel,
                                pixels_per_column);
        });
  });
}
