// Pools the tokens of each sequence. A block has 32 features, and its warps interleave the rows.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/common/vector.cuh"
#include "cuda/kernels/tokens/arguments.h"

namespace onnxopt::cuda {

// The plan's source defines TokenPoolKind and MaskType as the schema does.
template <class Kind, class MaskType, Kind kKind, class Input, class Output, int kWarps>
class TokenPool {
 public:
  DEVICE explicit TokenPool(const TokenPoolArguments& arguments)
      : arguments_(arguments),
        sequence_(blockIdx.x / arguments.blocks_per_sequence),
        column_(blockIdx.x % arguments.blocks_per_sequence * kWarpSize + threadIdx.x % kWarpSize) {
    if (arguments.row_map.offsets) {
      const PackedSequence rows = arguments.row_map.load_sequence(sequence_);
      input_offset_ = rows.offset * arguments.row_stride;
      begin_ = rows.start;
      end_ = rows.start + rows.length;
    }
  }

  DEVICE void run() const {
    ptx::pdl_wait_and_trigger();
    const float result[2] = {compute_result()};
    if (threadIdx.x >= kWarpSize || column_ >= arguments_.features) return;
    auto* output = static_cast<typename Output::Bits*>(arguments_.output);
    Vector<Output, 2, false>::store(output + sequence_ * arguments_.features + column_, result, 1);
  }

 private:
  static constexpr bool kIsMax = kKind == Kind::kMaskedMax;

  DEVICE float compute_result() const {
    const int64_t length = arguments_.length;
    if constexpr (kKind == Kind::kPosition) {
      return load_token(arguments_.position);
    } else if constexpr (kKind == Kind::kIndex) {
      // A kernel cannot raise an error without aborting the stream, so an invalid row gives NaN.
      const int64_t row = resolve_index(arguments_.index[sequence_], length);
      return row < 0 ? get_nan() : load_token(row);
    } else if constexpr (kIsMax) {
      return reduce_rows();
    } else {
      const float divisor = kKind == Kind::kMean ? ptx::max_nan(length, 1)
                                                 : ptx::max_nan(count_mask(), arguments_.min_count);
      return reduce_rows() / divisor;
    }
  }

  // The result is valid in the first warp.
  DEVICE float reduce_rows() const {
    const bool has_skipped_rows = end_ - begin_ < arguments_.length;  // all of them are masked
    float total = !kIsMax ? 0 : has_skipped_rows ? arguments_.fill : get_minus_infinity();
    const auto combine = [&](float value) {
      total = kIsMax ? ptx::max_nan(total, value) : total + value;
    };
#pragma unroll 4
    for (int64_t row = begin_ + threadIdx.x / kWarpSize; row < end_; row += kWarps) {
      const float value = load_input(row), weight = kKind == Kind::kMean ? 1 : load_mask(row);
      if constexpr (kKind == Kind::kMaskedMean) {
        combine(value * weight);
      } else {
        combine(weight != 0 ? value : kIsMax ? arguments_.fill : 0);
      }
    }
    const uint32_t smem = ptx::get_dynamic_smem_address() + threadIdx.x * sizeof(float);
    ptx::st_shared_b32(smem, __float_as_uint(total));
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      UNROLL for (int warp = 1; warp < kWarps; ++warp) {
        combine(__uint_as_float(ptx::ld_shared_b32(smem + warp * kWarpSize * sizeof(float))));
      }
    }
    return total;
  }

  DEVICE float count_mask() const {
    float count = 0;
    for (int64_t column = threadIdx.x % kWarpSize; column < arguments_.counted_columns;
         column += kWarpSize) {
      count += load_mask(column);
    }
    UNROLL for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
      count += __shfl_xor_sync(~0u, count, lane_mask);
    }
    return count;
  }

  // Only a malformed region selects a row that is not kept.
  DEVICE float load_token(int64_t row) const { return load_input(max(begin_, min(row, end_ - 1))); }

  DEVICE float load_input(int64_t row) const {
    if (column_ >= arguments_.features) return 0;
    return load_value<Input>(arguments_.input,
                             input_offset_ + (row - begin_) * arguments_.row_stride + column_);
  }

  DEVICE float load_mask(int64_t column) const {
    const void* mask = arguments_.mask;
    const int64_t index =
        sequence_ * arguments_.mask_batch_stride + column * arguments_.mask_column_stride;
    const auto type = MaskType(arguments_.mask_type);
    if (type == MaskType::kI64) return static_cast<const int64_t*>(mask)[index];
    if (type == MaskType::kI32) return static_cast<const int32_t*>(mask)[index];
    if (type == MaskType::kBool) return static_cast<const uint8_t*>(mask)[index] != 0;
    if (type == MaskType::kF16) return load_value<F16>(mask, index);
    return type == MaskType::kBf16 ? load_value<BF16>(mask, index) : load_value<F32>(mask, index);
  }

  const TokenPoolArguments& arguments_;
  const int64_t sequence_;
  const int column_;
  int64_t begin_ = 0, end_ = arguments_.length;  // the positions that the input holds
  int64_t input_offset_ = sequence_ * arguments_.batch_stride;  // of position begin_
};

}  // namespace onnxopt::cuda
