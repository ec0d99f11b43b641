// The sequential part of an LSTM layer: the recurrent GEMM and cell update of each time step.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/lstm/barrier_loop.h"
#include "cpu/microkernels/lstm_table.h"
#include "library/ops/lstm.h"

namespace onnxopt::cpu {

// The state that all parts of one LSTM run share.
struct LstmRunContext {
  const RunContext& context;
  const Arena& arena;
  const BaseKernels& kernels;
  const LstmKernels& lstm_kernels;
  const LstmSpec& spec;
  const LstmCall& call;
  int64_t step_count;  // of the longest sequence
};

enum class Threading { kThreadPool, kCallingThread };

// A block of sequences by a range of hidden-unit groups. Within a time step, items are independent
// from the GEMM through the cell update.
struct WorkItem {
  int direction;
  int64_t row, group;
  int rows, groups;
};

// Each team of threads runs `loop_plan.item_count` consecutive items through all time steps.
struct RecurrenceSchedule {
  RecurrenceSchedule(const LstmSpec& spec, int64_t batch, Threading threading);

  int64_t team_count() const { return items.size() / loop_plan.item_count; }
  int64_t max_threads() const { return team_count() * loop_plan.max_threads; }

  std::vector<WorkItem> items;  // one group each
  BarrierLoop::Plan loop_plan;
};

struct LstmWeight {
  PackedWeight packed;
  const float* smoothing_scales;  // for a quantized weight
};

// The inputs of one direction of a layer, for a range of time steps.
struct DirectionInputs {
  LstmWeight weight;       // the recurrent weight
  const float* projected;  // input projection plus bias, from `first_time_index` on
  int64_t first_time_index;
  const float* recurrent_bias;  // of a GRU
};

// Owns a layer's hidden and cell states.
class Recurrence : LstmRunContext {
 public:
  Recurrence(const LstmRunContext& run, Threading threading);

  void load_states(int64_t layer);
  // `output` is steps x batch x out_features. `direction_inputs` has one entry per direction.
  void run_time_steps(int64_t first_step, int64_t count, const DirectionInputs* direction_inputs,
                      float* output);
  void store_states(int64_t layer) const;

 private:
  // A thread's A operand: rows of the hidden state, quantized if the weight is.
  struct GemmInput {
    FloatWorkspace quantized;
    const float* src = nullptr;
    int64_t step = 0;
    const float* data = nullptr;
    int64_t stride = 0;
  };

  // What the recurrent GEMM starts from: an LSTM's input projection, or a GRU's recurrent bias.
  struct GateAddend {
    const float* data;
    int64_t stride;
  };

  void run_team(int64_t begin, int64_t end, const WorkItem* items,
                const DirectionInputs* direction_inputs, float* output) const;
  void run_item(WorkItem item, int64_t step, const DirectionInputs& inputs, GemmInput& input,
                float* output) const;
  void prepare_gemm_input(const WorkItem& item, int64_t step, const LstmWeight& weight,
                          GemmInput& input) const;
  void run_gemm(const WorkItem& item, const GemmInput& input, const PackedWeight& weight,
                bool is_reversed, GateAddend addend, float* acc) const;
  GemmMicrokernel select_microkernel(const PackedWeight& weight, int rows, int panels) const;

  bool is_active(int64_t row, int64_t time) const {
    return !call.lengths || time < call.lengths[row];
  }
  // Each direction has a double-buffered hidden state (buffers 0 and 1) and a cell state (2).
  float* get_state(int direction, int buffer_index, int64_t row) const {
    return states_.data() + ((direction * 3 + buffer_index) * call.batch + row) * stride_;
  }
  float* get_cell(int direction, int64_t row) const { return get_state(direction, 2, row); }
  float* get_hidden_before(int64_t step, int direction, int64_t row) const {
    return get_state(direction, step % 2, row);
  }

  RecurrenceSchedule plan_;
  int64_t stride_;
  FloatWorkspace states_;
};

}  // namespace onnxopt::cpu
