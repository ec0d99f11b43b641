// BatchedMatMul on CUDA. All of its sizes are run-time values.
#include <algorithm>

#include "cuda/launcher/factories.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

class CudaBatchedMatMul : public Kernel<BatchedMatMulCall> {
 public:
  CudaBatchedMatMul(const BatchedMatMulSpec& spec, const NodeInfo& node)
      : spec_(spec), program_(spec.signature, node, spec.input_type == ElementType::kF32) {
    for (const KernelPlan& kernel : program_.plan().kernels) {
      tiles_.push_back({kernel.settings.get("tile_rows", 1, 4096),
                        kernel.settings.get("tile_columns", 1, 4096),
                        int(kernel.settings.get("input_box", 0, 256))});
    }
    const Settings& settings = program_.plan().settings;
    const auto make_key = [&](const char* field) {
      return "tuned_" + std::to_string(tuned_.size()) + field;
    };
    while (settings.values.contains(make_key("_first"))) {
      tuned_.push_back({settings.get(make_key("_first"), 1, INT64_MAX),
                        settings.get(make_key("_last"), 1, INT64_MAX),
                        size_t(settings.get(make_key("_kernel"), 0, tiles_.size() - 1))});
    }
  }

  void run(const RunContext& context, const BatchedMatMulCall& call) const override {
    const int64_t total_rows = call.batch * call.rows;
    if (std::max({total_rows, call.columns, call.gemm_k}) > kMaxFeatures) {
      throw Error("batch * M=" + std::to_string(total_rows) +
                  ", N=" + std::to_string(call.columns) + " and K=" + std::to_string(call.gemm_k) +
                  " must each be at most " + std::to_string(kMaxFeatures) +
                  " on CUDA; use a smaller batch");
    }
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    BatchedGemmArguments arguments{};
    GemmArguments& gemm = arguments.gemm;
    const size_t kernel = select_kernel(launcher, call);
    const Tile& tile = tiles_[kernel];

    const auto stage_operand = [&](const BatchedMatrix& matrices, int64_t rows, int64_t columns,
                                   TensorMap& map, int box_rows) {
      const int64_t matrix_count = count_source_elements(matrices.batch_broadcast, call.batch);
      const Matrix matrix{matrix_count * rows, columns, spec_.input_type};
      const int64_t pitch = align_to_vector(matrix.row_bytes());
      const void* data = staging.stage_input({matrices.data, std::nullopt}, matrix, pitch);
      if (tile.uses_tma()) {
        encode_tensor_map(map, get_element_size(matrix.type), data, rows, columns, pitch, box_rows,
                          matrix_count);
      }
      return BatchedOperand{data, pitch, int32_t(rows), make_index_map(matrices.batch_broadcast)};
    };
    const bool is_b_transposed = spec_.transpose_right;
    arguments.batch = call.batch;
    arguments.a =
        stage_operand(call.left, call.rows, call.gemm_k, gemm.input_map, tile.tma_box_rows);
    arguments.b =
        stage_operand(call.right, is_b_transposed ? call.columns : call.gemm_k,
                      is_b_transposed ? call.gemm_k : call.columns, gemm.weight_map, kPanelN);

    // The kernel stores pairs of columns.
    gemm.rows = total_rows;
    gemm.columns = ceil_div(call.columns, 2) * 2;
    const auto get_pitch = [&](ElementType type) {
      return int64_t{gemm.columns} * get_element_size(type);
    };
    for (size_t i = 0; i < spec_.epilogue.size(); ++i) {
      const EpilogueOp& op = spec_.epilogue[i];
      std::ranges::copy(op.parameters, gemm.parameters[i]);
      if (!op.reads_input()) continue;
      gemm.operands[i] =
          staging.stage_input(call.operands[i], {total_rows, call.columns, op.operand_type},
                              get_pitch(op.operand_type));
    }
    const Matrix output{total_rows, call.columns, spec_.output_type};
    gemm.output = staging.stage_output(call.output, output, get_pitch(output.type));

    launcher.launch(
        kernel, call.batch * ceil_div(call.rows, tile.rows) * ceil_div(gemm.columns, tile.columns),
        &arguments);
    staging.copy_back(gemm.output, call.output, output, get_pitch(output.type));
  }

 private:
  struct Tile {
    int64_t rows, columns;  // of a cluster
    int tma_box_rows;       // 0 for a kernel without TMA

    bool uses_tma() const { return tma_box_rows > 0; }
  };

  struct TunedRange {
    int64_t first, last;  // inclusive range of output counts
    size_t kernel;
  };

  // Routes are keyed by the output count, but more than half of a tile must also be used. TMA
  // kernels are preferred where they apply: they store four columns at a time, and a tensor map
  // cannot be empty.
  size_t select_kernel(const KernelLauncher& launcher, const BatchedMatMulCall& call) const {
    const bool supports_tma = call.columns % 4 == 0 && call.gemm_k > 0;
    const int64_t outputs = call.batch * call.rows * call.columns;
    const bool is_3xtf32 = &launcher.routes() != &program_.plan().routes;
    for (const auto& [first, last, kernel] : tuned_) {
      const bool is_supported = !is_3xtf32 && (supports_tma || !tiles_[kernel].uses_tma());
      if (is_supported && first <= outputs && outputs <= last) return kernel;
    }
    std::optional<size_t> selected;
    for (const Route& route : launcher.routes()) {
      const Tile& tile = tiles_[route.kernel];
      if (tile.uses_tma() ? !supports_tma : selected && tiles_[*selected].uses_tma()) continue;
      const bool fills_tile = route.first_size <= outputs && tile.rows < 2 * call.rows &&
                              tile.columns < 2 * call.columns;
      if (fills_tile || !selected) selected = route.kernel;
    }
    if (!selected) {
      throw Error("the launch plan has no route for N=" + std::to_string(call.columns) +
                  " and K=" + std::to_string(call.gemm_k) + "; " + kCompileHint);
    }
    return *selected;
  }

  const BatchedMatMulSpec spec_;
  const Program program_;
  std::vector<Tile> tiles_;  // indexed like the plan's kernels
  std::vector<TunedRange> tuned_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::BatchedMatMulSpec> onnxopt::make_cuda_kernel(
    const BatchedMatMulSpec& spec, const NodeInfo& node) {
  return std::make_unique<cuda::CudaBatchedMatMul>(spec, node);
}
