// A GEMM that multiplies a block-quantized weight without a float copy of it.
#pragma once

#include "cpu/gemm/gemm.h"
#include "cpu/microkernels/block_table.h"
#include "library/ops/linear.h"

namespace onnxopt::cpu {

class BlockGemm {
 public:
  // The arena is for the panels of a weight that is stored as WeightLayout::kNk.
  BlockGemm(const LinearSpec& spec, const NodeInfo& node, const Arena& arena);

  // For Gemm, which dequantizes each weight block once for many rows.
  PackedWeight get_packed_weight() const;

  // Returns false, and writes nothing, where Gemm must run instead: it is faster for many float32
  // rows, and exact for infinities.
  bool try_run(const RunContext& context, const Arena& arena, const float* input, int64_t rows,
               const Epilogue& epilogue) const;

 private:
  // `stream_count` regions of the output, each `column_step` to the right of the one before.
  struct Task {
    Region first_region;  // starts at a panel, and may extend past the last column
    int64_t stream_count, column_step;
  };

  void run_tasks(const RunContext& context, const char* input, int64_t rows,
                 const Epilogue& epilogue) const;
  void run_task(const char* input, const Task& task, const Epilogue& epilogue) const;
  void apply_epilogue(const Epilogue& epilogue, const Task& task, float* acc, float* gate_acc,
                      int64_t acc_step) const;
  Region get_region(const Task& task, int64_t stream) const;

  const BaseKernels& base_kernels_;
  const BlockKernels& kernels_;
  Buffer packed_;
  const BlockPanels weight_;
  const int64_t columns_, gemm_count_, row_bytes_;
};

}  // namespace onnxopt::cpu
