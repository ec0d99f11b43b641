// LSTM kernel arguments, shared with the launcher. A change here requires a new plan version.
#pragma once

#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda {

// The weights of one group for one chunk: four vectors per lane.
inline constexpr int kWeightTileBytes = 4 * kLstmGroupUnits * kLstmChunkBytes;

// A history holds a layer's hidden states in the weight type: [steps + 2][batch][history_pitch
// bytes]. Its first and last slots hold the initial states of the forward and reverse directions.

// Initializes the workspace of a wave, which is the set of layers that one launch runs.
struct LstmSetupArguments {
  void* histories;
  int64_t history_vectors;
  // The first wave also packs the input as [steps][batch][words_per_row], in the weight type.
  const void* input;
  uint32_t* packed_input;
  int64_t input_step_stride, input_batch_stride;  // in elements
  int64_t rows, words_per_row;
  int32_t batch, features;
};

// Per-layer arrays start at the wave's first layer.
struct LstmArguments {
  const char* weights;  // see launcher/lstm_weights.h
  const float* bias;    // [layers][directions][bias_columns], in the stored order
  // The first layer reads either `input`, as [steps][batch][input_pitch bytes], or its precomputed
  // projection, as float32 [steps][batch][directions][units][4].
  const char* input;
  const char* projected;
  char* histories;
  char* states;            // workspace: [layers][directions][batch][units] pairs of floats
  const int32_t* lengths;  // this and the next five may be null
  const void *initial_hidden, *initial_cell;
  void *final_hidden, *final_cell;
  char* output;                                      // for the wave's last layer
  uint32_t output_step_stride, output_batch_stride;  // in rows
  int64_t history_bytes;
  int32_t input_pitch, history_pitch;
  int32_t steps, batch, layers, directions;
  int32_t hidden_size, units;  // `units` is hidden_size, padded to whole groups
  int32_t bias_columns;
  int32_t hidden_chunks, input_chunks;  // of the packed weights
  // Each direction of each layer has unit_splits * batch_splits thread blocks.
  int32_t unit_splits, batch_splits;
  // Step 0 sets the initial state, and steps from 1 on run the recurrence. Step s of layer i lies
  // on diagonal s + i, and depends only on earlier diagonals.
  int32_t first_diagonal, end_diagonal;
  bool is_reverse;  // of the first direction; a second is always reverse
};

}  // namespace onnxopt::cuda
