// Selects the rows of one sequence that a packed tensor keeps, for the CPU and CUDA alike.
#pragma once

#include <stdint.h>

#include "common/inline.h"

namespace onnxopt {

// The rows that a head reads whether or not they are masked. See RowMap in schema/packing.py.
struct HeadRows {
  int32_t leading_count, trailing_count;
};

struct KeptRows {
  int32_t begin, end;
};

struct MaskSummary {
  int32_t begin = INT32_MAX, end = 0;  // of the unmasked positions
  bool is_binary = true;

  template <class Value>
  ONNXOPT_INLINE void add(int32_t position, Value value) {
    if (value != 0) merge({position, position + 1, value == 1});
  }

  ONNXOPT_INLINE void merge(const MaskSummary& other) {
    begin = other.begin < begin ? other.begin : begin;
    end = other.end > end ? other.end : end;
    is_binary &= other.is_binary;
  }

  // A row outside the unmasked range may see no unmasked key, and then attends to all the others.
  // `index` is null, or points to a further row that the head reads.
  ONNXOPT_INLINE KeptRows select_rows(int32_t length, const HeadRows& head,
                                      const int64_t* index) const {
    const int64_t row = !index ? begin : *index < 0 ? *index + length : *index;
    const bool has_head_rows =
        (head.leading_count == 0 || (begin == 0 && end >= head.leading_count)) &&
        (head.trailing_count == 0 || (end == length && begin <= length - head.trailing_count)) &&
        begin <= row && row < end;
    const bool can_trim = begin < end && is_binary && has_head_rows;
    return can_trim ? KeptRows{begin, end} : KeptRows{0, length};
  }
};

}  // namespace onnxopt
