// The LSTM or GRU cell update. Each thread handles one hidden unit of one of the tile's sequences.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/lstm/exchange.cuh"
#include "cuda/kernels/lstm/scheduler.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class LstmCell {
  using Element = typename Problem::Element;
  using Output = typename Problem::Output;
  static constexpr int kUnits = Config::kUnits, kGates = 4, kBiasPanel = 16;
  static constexpr int kElementsPerWord = 4 / kSizeOf<Element>;
  static_assert(Config::kThreads >= kUnits * kLstmBatchTile,
                "each unit of each sequence needs a thread");

  struct alignas(8) State {
    float hidden, cell;
  };

 public:
  DEVICE LstmCell(const LstmBlockInfo& block, uint32_t partials)
      : arguments_(block.arguments),
        layer_direction_(block.layer_direction),
        unit_(block.first_unit + threadIdx.x % kUnits),
        partials_(partials + GatePartials<Config>::get_offset(0, sequence(), threadIdx.x % kUnits)),
        remaining_sequences_(sequence() < kLstmBatchTile ? arguments_.batch - sequence() : 0),
        is_projected_(Problem::kHasInputProjection && block.layer == 0 && arguments_.projected),
        has_output_(block.layer == arguments_.layers - 1 && arguments_.output),
        history_(block.history(), arguments_.history_pitch, sequence(),
                 (block.direction * arguments_.units + unit_) * kSizeOf<Element>),
        states_(arguments_.states, arguments_.units * sizeof(State),
                int64_t{layer_direction_} * arguments_.batch + sequence(), unit_ * sizeof(State)),
        projected_(arguments_.projected, arguments_.directions * arguments_.units * sizeof(float4),
                   sequence() - arguments_.batch,
                   (block.direction * arguments_.units + unit_) * sizeof(float4)),
        output_(arguments_.output, arguments_.directions * arguments_.hidden_size * kSizeOf<Output>,
                int64_t{sequence()} * arguments_.output_batch_stride,
                (block.direction * arguments_.hidden_size + unit_) * kSizeOf<Output>) {
    if (unit_ >= arguments_.hidden_size) return;
    constexpr int kStoredGates = Problem::kIsGru ? 3 : 4;
    const float* const unit_bias =
        arguments_.bias + int64_t{layer_direction_} * arguments_.bias_columns +
        unit_ / kBiasPanel * kStoredGates * kBiasPanel + unit_ % kBiasPanel;
    UNROLL for (int gate = 0; gate < kStoredGates; ++gate) bias_[gate] =
        unit_bias[gate * kBiasPanel];
    if constexpr (Problem::kIsGru) {  // in the order of GateGemm's partials
      const float* const recurrent_bias = unit_bias + arguments_.bias_columns / 2;
      bias_[3] = bias_[2];
      bias_[2] = 0;
      UNROLL for (int gate = 0; gate < kStoredGates; ++gate) bias_[gate] +=
          recurrent_bias[gate * kBiasPanel];
    }
  }

  DEVICE void initialize_state(const LstmTask& task) {
    state_ = {};
    if (is_in_bounds(task)) {
      if (arguments_.initial_hidden) {
        state_.hidden = load_value<Output>(arguments_.initial_hidden, get_state_index(task));
        if constexpr (!Problem::kIsGru) {
          state_.cell = load_value<Output>(arguments_.initial_cell, get_state_index(task));
        }
      }
      // A kernel cannot raise an error without aborting the stream, so an invalid length gives NaN.
      if (get_length(task) > arguments_.steps) {
        state_.hidden = state_.cell = __uint_as_float(kSentinel);
      }
      get_saved_state(task) = state_;
    }
    store_history(task);
  }

  // Issues the loads that `compute_step` needs.
  DEVICE void prefetch_state(const LstmTask& task) {
    state_ = {};
    input_projection_ = {};
    length_ = 0;
    if (!is_in_bounds(task)) return;
    state_ = get_saved_state(task);
    length_ = get_length(task);
    if (is_projected_) input_projection_ = *reinterpret_cast<const float4*>(projected_[task.row]);
  }

  // Requires the warps' partials in shared memory.
  DEVICE void compute_step(const LstmTask& task) {
    const bool is_active = task.time < length_;  // past a sequence's end, its state is unchanged
    if (is_active) update_state();
    store_history(task);
    if (!is_in_bounds(task)) return;
    get_saved_state(task) = state_;
    if (has_output_) {
      store(output_[task.time * arguments_.output_step_stride +
                    task.sequence * arguments_.output_batch_stride],
            0, is_active ? state_.hidden : 0);
    }
  }

  DEVICE void store_final_state(const LstmTask& task) const {
    if (!is_in_bounds(task)) return;
    const State state = get_length(task) ? get_saved_state(task) : State{};
    store(arguments_.final_hidden, get_state_index(task), state.hidden);
    if constexpr (!Problem::kIsGru) store(arguments_.final_cell, get_state_index(task), state.cell);
  }

 private:
  DEVICE static int sequence() { return threadIdx.x / kUnits; }

  DEVICE bool is_in_bounds(const LstmTask& task) const {
    return task.sequence < remaining_sequences_ && unit_ < arguments_.hidden_size;
  }

  DEVICE int64_t get_state_index(const LstmTask& task) const {
    const int64_t row = int64_t{layer_direction_} * arguments_.batch + task.sequence + sequence();
    return row * arguments_.hidden_size + unit_;
  }

  // The state is in global memory because a block may have many tiles, or a launch only one step.
  DEVICE State& get_saved_state(const LstmTask& task) const {
    return *reinterpret_cast<State*>(states_[task.sequence]);
  }

  // A negative length wraps around to one that is too long.
  DEVICE uint32_t get_length(const LstmTask& task) const {
    return arguments_.lengths ? arguments_.lengths[task.sequence + sequence()] : arguments_.steps;
  }

  DEVICE void update_state() {
    const auto [x, y, z, w] = input_projection_;
    float gates[] = {x, y, Problem::kIsGru ? 0 : z, Problem::kIsGru ? z : w};
    UNROLL for (int gate = 0; gate < kGates; ++gate) gates[gate] += bias_[gate];
    UNROLL for (int split = 0; split < Config::kSplits; ++split) {
      float partials[kGates];
      ptx::ld_shared<kGates, false>(partials,
                                    partials_ + GatePartials<Config>::get_offset(split, 0, 0));
      UNROLL for (int gate = 0; gate < kGates; ++gate) gates[gate] += partials[gate];
    }
    using Ops = EpilogueOps<F32>;
    if constexpr (Problem::kIsGru) {
      const auto [update, reset, hidden_term, input_term] = gates;
      const float candidate = Ops::tanh(Ops::sigmoid(reset) * hidden_term + input_term);
      state_.hidden = Ops::sigmoid(update) * (state_.hidden - candidate) + candidate;
    } else {
      const auto [input, output, forget, candidate] = gates;
      state_.cell = Ops::sigmoid(forget) * state_.cell + Ops::sigmoid(input) * Ops::tanh(candidate);
      state_.hidden = Ops::sigmoid(output) * Ops::tanh(state_.cell);
    }
  }

  // Called by every thread. The units that pad the last group also store their zeros.
  DEVICE void store_history(const LstmTask& task) const {
    const float next_hidden = kElementsPerWord == 2 ? __shfl_down_sync(~0u, state_.hidden, 1) : 0;
    if (task.sequence < remaining_sequences_ && unit_ < arguments_.units &&
        unit_ % kElementsPerWord == 0) {
      ptx::st_relaxed(history_[task.row], pack_history_word<Element>(state_.hidden, next_hidden));
    }
  }

  DEVICE static void store(void* data, int64_t index, float value) {
    Vector<Output, 1, false>::store(static_cast<typename Output::Bits*>(data) + index, {value}, 1);
  }

  const LstmArguments& arguments_;
  const int layer_direction_, unit_;
  const uint32_t partials_;
  const int remaining_sequences_;
  const bool is_projected_, has_output_;
  const RowPointer<char> history_, states_;
  const RowPointer<const char> projected_;
  const RowPointer<char> output_;
  float bias_[kGates];
  State state_;
  float4 input_projection_;
  uint32_t length_;
};

}  // namespace onnxopt::cuda
