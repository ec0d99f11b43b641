// BatchedMatMul on the CPU: each task packs its block of B, the right operand, at run time.
#include <utility>

#include "cpu/factories.h"
#include "cpu/gemm/small_gemm.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

// A task's accumulators, its rows of A and its packed block of B share the L2 cache.
constexpr int64_t kMaxBlockPanels = 12, kMinBlockPanels = 4, kMaxBlockM = 512;
constexpr int64_t kMaxBlockK = 512, kMaxPackedElements = 32 * 1024;
// Each M block packs B again, so blocks shrink only when there would be too few tasks.
constexpr int64_t kMinBlockM = 128, kTargetBlockCount = 12;
// The epilogue runs on this many rows at once, while their accumulators are in L1.
constexpr int64_t kGroupRows = 48;

struct Block {
  int64_t batch, row, rows, column, columns;
};

class CpuBatchedMatMul : public Kernel<BatchedMatMulCall> {
 public:
  CpuBatchedMatMul(const BatchedMatMulSpec& spec, const NodeInfo& node)
      : spec_(spec), kernels_(select_base_kernels()), arena_(node.get_arena()) {
    if (spec_.epilogue.empty()) return;
    const EpilogueOp& first_op = spec_.epilogue.front();
    if (first_op.operation == Operation::kMul && first_op.kind == OperandKind::kScalar) {
      output_scale_ = first_op.parameters;
    }
  }

  void run(const RunContext& context, const BatchedMatMulCall& original_call) const override {
    BatchedMatMulCall call = original_call;
    if (!call.left.batch_broadcast &&
        get_source_index(call.right.batch_broadcast, call.batch - 1) == 0) {
      call.rows *= std::exchange(call.batch, 1);  // one B serves the whole batch
    }
    const OutputView output{call.output, call.columns, spec_.output_type};
    const BoundEpilogue epilogue(context, arena_, spec_.epilogue, call.operands, output,
                                 call.batch * call.rows);
    const int64_t a_matrix_count = get_source_index(call.left.batch_broadcast, call.batch - 1) + 1;
    const UpcastBuffer a(context, arena_, kernels_, spec_.input_type, call.left.data,
                         a_matrix_count * call.rows * call.gemm_k);
    if (call.rows <= (spec_.transpose_right ? kMaxUnpackedRows : 1) || call.gemm_k == 0) {
      run_unpacked(context, call, a.data(), epilogue);
    } else {
      run_packed(context, call, a.data(), epilogue);
    }
  }

 private:
  static const float* get_a_matrix(const BatchedMatMulCall& call, const float* a, int64_t batch) {
    return a + get_source_index(call.left.batch_broadcast, batch) * call.rows * call.gemm_k;
  }

  // Returns rows [k, k + k_size) of the block's columns of B, in B's stored layout.
  MatrixView get_b_block(const BatchedMatMulCall& call, const Block& block, int64_t k,
                         int64_t k_size) const {
    const ElementType type = spec_.input_type;
    const int64_t first =
        get_source_index(call.right.batch_broadcast, block.batch) * call.gemm_k * call.columns;
    const void* matrix = get_element_ptr(call.right.data, type, first);
    if (spec_.transpose_right) {
      return {get_element_ptr(matrix, type, block.column * call.gemm_k + k), type, call.gemm_k,
              block.columns, k_size};
    }
    return {get_element_ptr(matrix, type, k * call.columns + block.column), type, call.columns,
            k_size, block.columns};
  }

  void run_unpacked(const RunContext& context, const BatchedMatMulCall& call, const float* a,
                    const Epilogue& epilogue) const {
    // Shorter row segments waste the hardware prefetcher's work.
    constexpr int64_t kMinStreamWidth = 512;
    const int64_t k_size = std::max<int64_t>(call.gemm_k, 1);
    const int64_t min_width = spec_.transpose_right ? 1 : kMinStreamWidth;
    const int64_t width =
        std::min(round_up_to_panel(std::max(kElementsPerTask / k_size, min_width)), call.columns);
    const int64_t chunk_count = ceil_div(call.columns, width);
    parallel_for_ranges(
        context, call.batch * chunk_count, ceil_div(kElementsPerTask, width * k_size),
        [&](int64_t chunk, int64_t end) {
          for (; chunk < end; ++chunk) {
            const int64_t batch = chunk / chunk_count, first = chunk % chunk_count * width;
            for (int64_t row = 0; row < call.rows; ++row) {
              const float* input = get_a_matrix(call, a, batch) + row * call.gemm_k;
              const auto compute_chunk = [&](float* acc, int64_t column, int count) {
                const MatrixView b =
                    get_b_block(call, {batch, row, 1, column, count}, 0, call.gemm_k);
                if (spec_.transpose_right) return kernels_.gemv(b, input, acc);
                std::fill_n(acc, count, 0.f);
                kernels_.gemv_transposed(b, input, acc);
              };
              compute_row_with_epilogue(kernels_, epilogue, batch * call.rows + row, first,
                                        std::min(first + width, call.columns), compute_chunk);
            }
          }
        });
  }

  void run_packed(const RunContext& context, const BatchedMatMulCall& call, const float* a,
                  const Epilogue& epilogue) const {
    const int64_t panel_count = ceil_div(call.columns, kPanelWidth);
    const int64_t block_k = get_block_k(call);
    const int64_t block_panels = std::clamp(std::min(kMaxPackedElements / (block_k * kPanelWidth),
                                                     call.batch * panel_count / kTargetBlockCount),
                                            kMinBlockPanels, kMaxBlockPanels);
    const EvenPartition n_blocks(panel_count, ceil_div(panel_count, block_panels));
    const int64_t blocks_for_threads = std::min(
        ceil_div(kTargetBlockCount, call.batch * n_blocks.part_count()), call.rows / kMinBlockM);
    const EvenPartition m_blocks(call.rows,
                                 std::max(ceil_div(call.rows, kMaxBlockM), blocks_for_threads));
    const int64_t block_count = call.batch * m_blocks.part_count() * n_blocks.part_count();
    const auto get_block = [&](int64_t index) {
      const int64_t row_block = index / n_blocks.part_count(),
                    n_block = index % n_blocks.part_count(),
                    m_block = row_block % m_blocks.part_count();
      const int64_t column = n_blocks.begin(n_block) * kPanelWidth;
      return Block{row_block / m_blocks.part_count(), m_blocks.begin(m_block),
                   m_blocks.size(m_block), column,
                   std::min(n_blocks.size(n_block) * kPanelWidth, call.columns - column)};
    };

    const int64_t width = n_blocks.size(0) * kPanelWidth;
    const int64_t packed_size = block_k * width;
    const int64_t acc_size = (block_k < call.gemm_k ? ceil_div(m_blocks.size(0), kGroupRows) : 1) *
                             get_acc_group_size(width);
    parallel_for_ranges(
        context, block_count, ceil_div(kMinTaskMacs, m_blocks.size(0) * width * call.gemm_k),
        [&](int64_t index, int64_t end) {
          const FloatWorkspace workspace(context, arena_, packed_size + acc_size);
          for (Block block = get_block(index), next; index < end; ++index, block = next) {
            next = get_block(std::min(index + 1, block_count - 1));
            compute_block(call, a, epilogue, block, next, workspace.data(),
                          workspace.data() + packed_size);
          }
        });
  }

  // With a small M, loading B dominates, and is faster in long contiguous segments.
  int64_t get_block_k(const BatchedMatMulCall& call) const {
    const bool is_b_bandwidth_bound = call.rows <= kGroupRows && !spec_.transpose_right;
    return ceil_div(call.gemm_k,
                    ceil_div(call.gemm_k, is_b_bandwidth_bound ? kMaxBlockK / 4 : kMaxBlockK));
  }

  static int64_t get_acc_group_size(int64_t width) { return kGroupRows * width + kEpiloguePadding; }

  // Whether microkernels can accumulate in the output itself, with no apply_epilogue pass.
  bool can_store_directly(const Block& block) const {
    return spec_.output_type == ElementType::kF32 && block.columns % kPanelWidth == 0 &&
           spec_.epilogue.size() == (output_scale_ ? 1 : 0);
  }

  void compute_block(const BatchedMatMulCall& call, const float* a, const Epilogue& epilogue,
                     const Block& block, const Block& next, float* packed, float* acc) const {
    const int64_t width = round_up_to_panel(block.columns), block_k = get_block_k(call);
    const EvenPartition row_groups(block.rows, ceil_div(block.rows, kGroupRows));
    const auto get_k_size = [&](int64_t k) { return std::min(block_k, call.gemm_k - k); };
    const auto pack = spec_.transpose_right ? kernels_.pack_transposed : kernels_.pack_rows;
    const OutputView& output = epilogue.output;
    const bool is_direct_store = can_store_directly(block);
    a = get_a_matrix(call, a, block.batch) + block.row * call.gemm_k;

    for (int64_t k = 0; k < call.gemm_k; k += block_k) {
      const int64_t k_size = get_k_size(k);
      const bool is_last = k + k_size == call.gemm_k;
      pack(get_b_block(call, block, k, k_size), packed);
      for (int64_t group = 0; group < row_groups.part_count(); ++group) {
        const int64_t row = row_groups.begin(group);
        const Region region{block.batch * call.rows + block.row + row, block.column,
                            int(row_groups.size(group)), int(block.columns)};
        void* result =
            get_element_ptr(output.data, output.type, region.row * output.stride + region.column);
        float* dst = is_direct_store
                         ? static_cast<float*>(result)
                         : acc + (block_k < call.gemm_k ? group * get_acc_group_size(width) : 0);

        Prefetcher prefetcher;
        // A single row group has too little compute to overlap with prefetches.
        if (row_groups.part_count() > 1) {
          if (is_direct_store ? k == 0 : is_last) {
            prefetcher.add({result, output.type, output.stride, region.rows, region.columns});
          }
          const int64_t next_k = is_last ? 0 : k + k_size;
          if (group + 1 == row_groups.part_count()) {
            prefetcher.add(get_b_block(call, is_last ? next : block, next_k, get_k_size(next_k)));
          }
          prefetcher.set_rate(region.rows * width * k_size);
        }
        run_small_gemm(kernels_,
                       {.a = a + row * call.gemm_k + k,
                        .lda = call.gemm_k,
                        .packed_b = packed,
                        .packed_k = k_size,
                        .c = dst,
                        .ldc = is_direct_store ? output.stride : width,
                        .m = region.rows,
                        .k = k_size,
                        .n = region.columns,
                        .should_accumulate = k > 0,
                        .output_scale = is_last ? output_scale_ : nullptr},
                       prefetcher);
        if (is_last && !is_direct_store) {
          kernels_.apply_epilogue(epilogue, output_scale_ ? 1 : 0, region, dst);
        }
      }
    }
  }

  BatchedMatMulSpec spec_;
  const BaseKernels& kernels_;
  Arena arena_;
  const float* output_scale_ = nullptr;  // a leading scalar Mul, applied in registers
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::BatchedMatMulSpec> onnxopt::make_cpu_kernel(
    const BatchedMatMulSpec& spec, const NodeInfo& node) {
  return std::make_unique<cpu::CpuBatchedMatMul>(spec, node);
}
