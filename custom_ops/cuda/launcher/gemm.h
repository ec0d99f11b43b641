// What Linear and Conv share: the packed weight on the device, the epilogue, and the GEMM variants.
#pragma once

#include "cuda/launcher/packed_weight.h"
#include "cuda/launcher/program.h"
#include "library/ops/epilogue.h"

namespace onnxopt::cuda {

class GemmOperator {
 public:
  struct Variant {
    int cluster_rows;
    int64_t column_tiles;
    int tma_box_rows;         // 0 for a kernel without TMA
    int staged_row_bytes;     // of shared memory in the few-row kernel, and 0 for the others
    GemmArguments arguments;  // prefilled with the fields that are the same in every run

    int64_t count_clusters(int64_t rows) const {
      return ceil_div(rows, cluster_rows) * column_tiles;
    }
    int count_unused_shared_bytes(int64_t rows) const {
      return std::max<int64_t>(cluster_rows - rows, 0) * staged_row_bytes;
    }
  };

  GemmOperator(const Program& program, const WeightShape& shape,
               const std::vector<std::byte>& weight, const std::vector<EpilogueOp>& epilogue);

  const Variant& variant(size_t kernel) const { return variants_[kernel]; }
  std::span<const std::byte> get_weights() const {
    return {static_cast<const std::byte*>(weight_.get()), weight_bytes_};
  }

  // Sets the pointers to the epilogue's operands and to the output in `arguments`.
  void bind(Staging& staging, const EpilogueOperands& operands, void* output, const Matrix& shape,
            GemmArguments& arguments) const;

  // Makes the kernel prefetch `next_weight` into L2, where the plan and the cache's size allow it.
  void bind_prefetch(std::span<const std::byte> next_weight, const Matrix& input,
                     const Matrix& output, GemmArguments& arguments) const;

 private:
  const std::vector<EpilogueOp> epilogue_;
  const size_t weight_bytes_;
  const std::vector<SizeRange> prefetch_sizes_;
  const int64_t l2_bytes_;
  Buffer weight_;
  std::vector<Variant> variants_;  // indexed like the plan's kernels
};

inline int get_vector_size(const Plan& plan) { return plan.settings.get("weight_run", 2, 8); }

}  // namespace onnxopt::cuda
