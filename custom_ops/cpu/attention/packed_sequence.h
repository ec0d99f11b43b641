// Presents one sequence of a packed batch as an ordinary attention call.
#pragma once

#include "cpu/index_types.h"
#include "cpu/partition.h"
#include "library/ops/attention.h"

namespace onnxopt::cpu {

// Its queries and keys start at the same position, so causality is unchanged.
inline AttentionCall slice_sequence(const AttentionSpec& spec, AttentionCall call, int64_t index) {
  const RowMap map = *call.row_map;
  call.row_map.reset();
  call.batch = 1;
  call.queries = call.keys = map.count_kept_rows(index);

  const auto advance = [&](auto& heads) {
    heads.data =
        get_element_ptr(heads.data, spec.output_type, map.offsets[index] * heads.row_stride);
  };
  advance(call.query);
  advance(call.key);
  advance(call.value);
  advance(call.output);
  const auto get_offset = [&](const ScoreOperand& operand) {
    return index * operand.batch_stride +
           map.starts[index] * (operand.query_stride + operand.key_stride);
  };
  call.bias.data = get_element_ptr(call.bias.data, spec.output_type, get_offset(call.bias));
  dispatch_index_type(spec.mask_type, call.mask.data,
                      [&](const auto* mask) { call.mask.data = mask + get_offset(call.mask); });
  return call;
}

}  // namespace onnxopt::cpu
