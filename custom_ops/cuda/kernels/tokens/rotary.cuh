// Rotary position embeddings. A thread computes kLength adjacent columns of one head.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/tokens/arguments.h"

namespace onnxopt::cuda {

template <class Type, int kLength>
DEVICE auto load_vector(const void* data, int64_t index, bool is_valid = true) {
  Vector<Type, kLength, (kLength > 1)> values;
  values.load(static_cast<const typename Type::Bits*>(data) + index, is_valid ? kLength : 0);
  return values;
}

// Called by a whole warp, in which each aligned group of kLanes threads holds one head.
template <int kLanes, int kLength, class Values>
DEVICE float compute_inverse_rms(const Values& x, float epsilon) {
  static_assert(kWarpSize % kLanes == 0, "a head's threads must be an aligned part of a warp");
  float sum = 0;
  UNROLL for (int i = 0; i < kLength; ++i) sum += x[i] * x[i];
  UNROLL for (int lane_mask = 1; lane_mask < kLanes; lane_mask *= 2) {
    sum += __shfl_xor_sync(~0u, sum, lane_mask);
  }
  return rsqrtf(sum / (kLanes * kLength) + epsilon);
}

// The rows of cos and sin for one token.
struct RotaryAngles {
  const RotaryOperandArguments &cos, &sin;
  int64_t sequence;
  int position;
};

// With kRotarySize = 0 it only converts.
template <class Input, class Table, int kHeadSize, int kRotarySize, bool kIsInterleaved,
          bool kHasHalfTables, bool kHasNorm, int kLength>
struct HeadRotation {
  static constexpr int kVectorLength = kLength, kVectorsPerHead = kHeadSize / kLength;
  static constexpr bool kRotates = kRotarySize > 0;
  static constexpr int kPairCount = kRotarySize / 2;
  static constexpr int kColumnsPerAngle = kIsInterleaved && kHasHalfTables ? 2 : 1;
  static_assert(kPairCount % kLength == 0, "a vector must lie in one half of the rotated columns");

  // Computes a head's columns from `column` on. `head` and `scale` point to the head's column 0.
  // Called by a whole warp, in which each aligned group of kVectorsPerHead threads holds one head.
  // A thread reads nothing without `is_valid`, and only converts without `is_rotated`.
  DEVICE static void apply(const void* head, const float* scale, const RotaryAngles& angles,
                           float epsilon, int column, bool is_valid, bool is_rotated,
                           float (&result)[kLength]) {
    is_rotated &= kRotates && is_valid;
    const bool is_paired = is_rotated && (kRotarySize == kHeadSize || column < kRotarySize);
    const bool is_first_half = column < kPairCount;
    const int partner_column = is_first_half ? column + kPairCount : column - kPairCount;
    const int table_column = kHasHalfTables && !kIsInterleaved
                                 ? (is_first_half ? column : partner_column)
                                 : column / kColumnsPerAngle;
    // No load depends on another, so all are in flight at once.
    const auto load_table = [&](const RotaryOperandArguments& table) {
      return load_vector<Table, kLength / kColumnsPerAngle>(
          table.data, table.get_index(angles.sequence, angles.position) + table_column, is_paired);
    };
    const bool loads_partners = is_paired && !kIsInterleaved;
    const auto x = load_vector<Input, kLength>(head, column, is_valid);
    const auto partners = load_vector<Input, kLength>(head, partner_column, loads_partners);
    const auto cos = load_table(angles.cos), sin = load_table(angles.sin);
    const auto x_scale = load_vector<F32, kLength>(scale, column, kHasNorm && is_rotated);
    const auto partner_scale =
        load_vector<F32, kLength>(scale, partner_column, kHasNorm && loads_partners);

    float inverse_rms = 1;
    if constexpr (kHasNorm) inverse_rms = compute_inverse_rms<kVectorsPerHead, kLength>(x, epsilon);
    const auto normalize = [&](const auto& input, const auto& scales, int i) {
      return kHasNorm && is_rotated ? input[i] * inverse_rms * scales[i] : input[i];
    };
    UNROLL for (int i = 0; i < kLength; ++i) {
      result[i] = normalize(x, x_scale, i);
      if (!is_paired) continue;
      const float partner =
          kIsInterleaved ? normalize(x, x_scale, i ^ 1) : normalize(partners, partner_scale, i);
      const bool is_first = kIsInterleaved ? i % 2 == 0 : is_first_half;
      const int angle = i / kColumnsPerAngle;
      result[i] = result[i] * cos[angle] + (is_first ? -partner : partner) * sin[angle];
    }
  }
};

template <class Input, class Output, class Rotation>
DEVICE void rotate_heads(const RotaryArguments& arguments) {
  constexpr int kLength = Rotation::kVectorLength, kHeadSize = Rotation::kVectorsPerHead * kLength;
  const int64_t sequence = blockIdx.x / arguments.blocks_per_sequence;
  const uint32_t index = blockIdx.x % arguments.blocks_per_sequence * blockDim.x + threadIdx.x;
  const int row = index / arguments.vectors_per_row;
  const uint32_t column = index % arguments.vectors_per_row * kLength;
  const uint32_t head_offset = column / kHeadSize * kHeadSize;

  int row_count = arguments.length, position = row;
  int64_t output_row = sequence * arguments.length + row;
  int64_t input_index = arguments.input.get_index(sequence, row);
  if (arguments.row_map.offsets) {
    const PackedSequence rows = arguments.row_map.load_sequence(sequence);
    row_count = rows.length;
    position += rows.start;
    output_row = int64_t{rows.offset} + row;
    input_index = output_row * arguments.input.row_stride;
  }
  input_index += arguments.offset + head_offset;
  ptx::pdl_wait_and_trigger();
  float result[kLength];
  Rotation::apply(static_cast<const typename Input::Bits*>(arguments.input.data) + input_index,
                  static_cast<const float*>(arguments.scale) + head_offset,
                  {arguments.cos, arguments.sin, sequence, position}, arguments.epsilon,
                  column % kHeadSize, row < row_count, true, result);
  auto* output = static_cast<typename Output::Bits*>(arguments.output);
  Vector<Output, kLength, true>::store(
      output + output_row * arguments.vectors_per_row * kLength + column, result, row < row_count);
}

}  // namespace onnxopt::cuda
