// Attention on the CPU: splits calls into tasks, and runs them in one parallel loop.
#pragma once

#include "cpu/attention/attention_task.h"

namespace onnxopt::cpu {

class CpuAttention : public Kernel<AttentionCall> {
 public:
  CpuAttention(const AttentionSpec& spec, const NodeInfo& node);

  void run(const RunContext& context, const AttentionCall& call) const override;
  // For sequences that differ in length. The calls have no row map.
  void run_calls(const RunContext& context, std::span<const AttentionCall> calls) const;

 private:
  AttentionSpec spec_;
  KernelTables kernels_;
  Arena arena_;
};

}  // namespace onnxopt::cpu
