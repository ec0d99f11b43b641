// Packs an LSTM's weights for the CUDA kernels. A GRU's get a fourth gate of zeros.
#pragma once

#include <cstddef>
#include <vector>

#include "library/ops/lstm.h"

namespace onnxopt::cuda {

class LstmWeights {
 public:
  // The LSTM kernel computes the input GEMM itself for rows of up to `fused_bytes`.
  LstmWeights(const LstmSpec& spec, int64_t fused_bytes);

  const int64_t units;  // the hidden size, padded to whole groups
  const int64_t history_pitch;
  const int64_t hidden_chunks, input_chunks;

  // The row size of the layer's input. Each direction of the layer below supplies `units` elements.
  int64_t input_pitch(int64_t layer) const;
  bool is_projected(int64_t layer) const { return input_pitch(layer) > fused_bytes_; }
  int64_t layer_bytes() const;

  // [layer][direction][group][chunk][kWeightTileBytes], with the hidden state's chunks before the
  // input's. A weight tile holds mma.sync fragments in lane order, so every variant reads the same
  // copy.
  std::vector<std::byte> pack(const void* stored) const;

  // The input weights of a layer with a separate projection: [direction][unit][gate][input_pitch].
  std::vector<std::byte> pack_projection(const void* stored, int64_t layer) const;

 private:
  struct Row {
    int64_t layer;
    int direction;
    int64_t unit;
    int gate;
  };

  // Neither writes the padding.
  void copy_hidden(std::byte* destination, const void* stored, const Row& row) const;
  void copy_input(std::byte* destination, const void* stored, const Row& row) const;

  const LstmSpec spec_;
  const int64_t fused_bytes_;
};

}  // namespace onnxopt::cuda
