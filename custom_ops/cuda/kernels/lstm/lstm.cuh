// A persistent multilayer LSTM. A thread block holds the weights of some hidden units of one layer
// and direction. It waits only for the values that it reads, so the layers form a wavefront. A
// launch of more than one diagonal must be cooperative. planners/lstm.py describes `Config`.
#pragma once

#include "cuda/kernels/lstm/cell.cuh"
#include "cuda/kernels/lstm/gate_gemm.cuh"

namespace onnxopt::cuda {

template <class Problem, class Config>
class Lstm {
  using Gemm = GateGemm<typename Problem::Element, Config, Problem::kIsGru>;
  using Cell = LstmCell<Problem, Config>;
  static constexpr int kPartialBytes = GatePartials<Config>::kBytes;
  static_assert(Config::kSharedBytes == kPartialBytes + Gemm::kSharedBytes,
                "kSharedBytes must hold exactly the partials and the resident weights");

 public:
  DEVICE explicit Lstm(const LstmArguments& arguments)
      : arguments_(arguments), block_(arguments, Config::kUnits) {}

  DEVICE void run() const {
    const int begin = max(arguments_.first_diagonal - block_.layer, 0);
    const int end = min(arguments_.end_diagonal - block_.layer, arguments_.steps + 1);
    if (begin >= end) return ptx::pdl_wait_and_trigger();
    const uint32_t partials = ptx::get_dynamic_smem_address();
    Gemm gemm(block_, partials, partials + kPartialBytes);
    ptx::pdl_wait_and_trigger();
    Cell cell(block_, partials);

    LstmTask task = block_.make_task(begin, block_.first_sequence);
    NO_UNROLL for (; task.step == 0; task = block_.get_next_task(task)) cell.initialize_state(task);
    // Each operand is prefetched one task ahead, and polled if it was not yet written.
    gemm.prefetch_input(task, task.step < end);
    gemm.prefetch_hidden(task, task.step < end);
    NO_UNROLL while (task.step < end) {
      const LstmTask next = block_.get_next_task(task);
      cell.prefetch_state(task);
      if (Gemm::is_warp_active()) {
        // The input GEMM hides the latency of the hidden state.
        gemm.multiply_input(task);
        gemm.prefetch_input(next, next.step < end);
        gemm.multiply_hidden(task);
        gemm.prefetch_hidden(next, next.step < end);
      }
      __syncthreads();
      cell.compute_step(task);
      __syncthreads();  // frees the partials
      task = next;
    }
    if (end > arguments_.steps && arguments_.final_hidden) {
      NO_UNROLL for (; task.step == end; task = block_.get_next_task(task))
          cell.store_final_state(task);
    }
  }

 private:
  const LstmArguments& arguments_;
  const LstmBlockInfo block_;
};

}  // namespace onnxopt::cuda
