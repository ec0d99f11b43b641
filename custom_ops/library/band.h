// Runs a node on some rows of one image, so that consecutive nodes can share a core's cache.
#pragma once

#include <algorithm>

#include "library/ops/window.h"

namespace onnxopt {

// Rows [begin, end) of an image.
struct RowRange {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// What a node that can run in bands computes. Its result does not depend on the bands.
struct BandTraits {
  enum { kPerPixel, kDense, kDepthwise } kind;
  int64_t macs_per_pixel, output_pixel_bytes;
  // Neither is set for kPerPixel. Every window has a row that is not padding.
  NhwcSizes sizes = {};
  WindowAxis height_axis = {};

  int64_t get_top(int64_t output_row) const {
    return output_row * height_axis.stride - sizes.pad_top;
  }
  RowRange get_input_rows(RowRange output) const {
    if (kind == kPerPixel) return output;
    return {std::max<int64_t>(get_top(output.begin), 0),
            std::min(get_top(output.end - 1) + height_axis.dilated_size(), sizes.height)};
  }
};

// Whole rows of one image of the output. Pixels are counted over the batch.
struct Band {
  int64_t first_pixel, pixel_count;
  // The dense rows that the band reads and writes, or null for those of the node's own tensor.
  const void* input;
  void* output;
};

}  // namespace onnxopt
