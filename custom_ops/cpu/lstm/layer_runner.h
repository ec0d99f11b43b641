// Runs an LSTM layer in chunks of time steps: one GEMM projects a chunk's inputs, and then the
// recurrence runs over the chunk.
#pragma once

#include "cpu/lstm/recurrence.h"

namespace onnxopt::cpu {

// Activations between layers are float32 and time-major, and as long as the longest sequence.
struct LayerBuffers {
  const float* input;
  float* outputs[2];  // ping-pong buffers; the last layer writes outputs[0]

  float* get_output(int64_t layer, int64_t layer_count) const {
    return outputs[(layer_count - 1 - layer) % 2];
  }
};

LstmWeight get_recurrent_weight(const LstmSpec& spec, int64_t layer, int direction);

// Owns the scratch memory for one layer at a time.
class LayerRunner {
 public:
  // `chunks` partitions the time steps.
  LayerRunner(const LstmRunContext& run, const LayerBuffers& buffers, EvenPartition chunks,
              Threading threading);

  // A layer's chunks must run in order, each after the previous layer has written its inputs.
  void operator()(int64_t layer, int64_t chunk);

 private:
  void project_input(int64_t layer, int direction, const float* input, int64_t rows,
                     float* projected) const;
  void run_tasks(int64_t count, auto task) const;

  const LstmRunContext& run_;
  const LayerBuffers& buffers_;
  EvenPartition chunks_;
  Threading threading_;
  int64_t direction_stride_;
  FloatWorkspace projected_;
  Recurrence recurrence_;
};

}  // namespace onnxopt::cpu
