// Scheduling of an LSTM wave: the work of each thread block, and the order of its tasks.
#pragma once

#include "cuda/kernels/common/tiles.cuh"
#include "cuda/kernels/lstm/arguments.h"

namespace onnxopt::cuda {

// One step of one tile of sequences.
struct LstmTask {
  int step;
  int sequence;  // the first of the tile
  int time;      // from -1 to `steps`: the initial states lie just outside the sequence
  uint32_t row;  // the history row of that sequence at that time
};

// A thread's pointer into each row of a matrix. A step is latency-bound, so all that is possible is
// precomputed, and an address takes one multiply-add.
template <class Byte>
class RowPointer {
 public:
  // Indexing with r addresses byte `byte_offset` of row r + `row`.
  DEVICE RowPointer(Byte* data, uint32_t pitch, int64_t row, int64_t byte_offset)
      : base_(data + row * pitch + byte_offset), pitch_(pitch) {}

  DEVICE Byte* operator[](uint32_t row) const { return base_ + uint64_t{row} * pitch_; }

 private:
  Byte* base_;
  uint32_t pitch_;
};

// The layer, direction, units and sequences of a thread block.
struct LstmBlockInfo {
  DEVICE LstmBlockInfo(const LstmArguments& arguments, int block_units)
      : arguments(arguments),
        layer_direction(blockIdx.x / (arguments.unit_splits * arguments.batch_splits)),
        layer(layer_direction >> (arguments.directions - 1)),
        direction(layer_direction & (arguments.directions - 1)),
        first_unit(blockIdx.x % arguments.unit_splits * block_units),
        first_sequence(blockIdx.x / arguments.unit_splits % arguments.batch_splits *
                       kLstmBatchTile),
        time_stride(direction == 1 || arguments.is_reverse ? -1 : 1),
        first_time_index(time_stride > 0 ? -1 : arguments.steps) {}

  DEVICE char* history() const { return arguments.histories + layer * arguments.history_bytes; }

  DEVICE LstmTask make_task(int step, int sequence) const {
    const int time = first_time_index + step * time_stride;
    return {step, sequence, time, uint32_t(time + 1) * arguments.batch + sequence};
  }

  DEVICE LstmTask get_next_task(const LstmTask& previous) const {
    const int next = previous.sequence + arguments.batch_splits * kLstmBatchTile;
    const bool is_next_step = next >= arguments.batch;
    return make_task(previous.step + is_next_step, is_next_step ? first_sequence : next);
  }

  const LstmArguments& arguments;
  const int layer_direction;  // layer * directions + direction, within the wave
  const int layer, direction;
  const int first_unit, first_sequence;
  const int time_stride, first_time_index;
};

// The warps' partial sums in shared memory: [split][sequence][unit][gate].
template <class Config>
struct GatePartials {
  // One unit of padding avoids bank conflicts between sequences.
  static constexpr int kSequenceBytes = (Config::kUnits + 1) * kVectorBytes;
  static constexpr int kBytes = Config::kSplits * kLstmBatchTile * kSequenceBytes;

  DEVICE static uint32_t get_offset(int split, int sequence, int unit) {
    return (split * kLstmBatchTile + sequence) * kSequenceBytes + unit * kVectorBytes;
  }
};

}  // namespace onnxopt::cuda
