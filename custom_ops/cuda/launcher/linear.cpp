// Linear on CUDA. The weight is packed and uploaded at session creation.
#include <algorithm>

#include "cuda/launcher/block_weight.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/gemm.h"
#include "cuda/launcher/input_norm.h"
#include "cuda/launcher/nhwc.h"
#include "cuda/launcher/quantized_weight.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

template <class Void>
Void* add_byte_offset(Void* data, int64_t bytes) {
  return static_cast<std::conditional_t<std::is_const_v<Void>, const char, char>*>(data) + bytes;
}

// A gated node's two weights are interleaved by column, so that one thread holds both results.
int64_t get_stored_column(const LinearSpec& spec, int64_t column) {
  if (!spec.is_gated) return column;
  const int64_t feature = column / 2;
  return (feature / kPanelWidth * 2 + column % 2) * kPanelWidth + feature % kPanelWidth;
}

GemmOperator make_gemm(const LinearSpec& spec, const Program& program) {
  const WeightShape shape{spec.in_features, spec.out_features * (spec.is_gated ? 2 : 1),
                          get_operand_bytes(spec)};
  const auto get_float_indexer = [&](int64_t column) {
    return [first = spec.get_weight_index(0, get_stored_column(spec, column)),
            stride = spec.get_weight_index(1, 0)](int64_t k) { return first + k * stride; };
  };
  const auto get_byte_indexer = [&](int64_t column) {
    return [layout = spec.quantized_weight.layout, stored = get_stored_column(spec, column)](
               int64_t k) { return get_byte_index(layout, 0, k, stored); };
  };
  const int vector_size = get_vector_size(program.plan());
  const auto to_stored_column = [&](int64_t column) { return get_stored_column(spec, column); };
  if (is_block_format(spec.format)) {
    return GemmOperator(program, shape,
                        pack_block_weight(shape, vector_size, spec.block_weight, to_stored_column),
                        spec.epilogue);
  }
  return GemmOperator(program, shape,
                      is_quantized(spec)
                          ? pack_byte_weight(shape, vector_size, spec.quantized_weight,
                                             get_byte_indexer, to_stored_column)
                          : pack_weight(shape, vector_size, spec.weight, get_float_indexer),
                      spec.epilogue);
}

// A block weight's host copy of its scales is needed only for packing.
LinearSpec release_host_weight(LinearSpec spec) {
  spec.block_weight = {};
  return spec;
}

class CudaLinear : public Kernel<LinearCall> {
 public:
  CudaLinear(const LinearSpec& spec, const NodeInfo& node)
      : spec_(release_host_weight(spec)),
        operand_bytes_(get_operand_bytes(spec)),
        pitch_(align_to_vector(spec.in_features * operand_bytes_)),
        program_(spec.signature, node, operand_bytes_ == 4),
        max_rows_per_launch_(
            program_.plan().settings.get("launch_rows", kLaunchRowAlignment, 1 << 30) /
            kLaunchRowAlignment * kLaunchRowAlignment),
        convert_(RowKernel::find(program_.plan(), kConvertKernel)),
        gemm_(make_gemm(spec, program_)),
        quantizer_(make_quantizer(program_, spec, spec.is_gated ? 2 : 1)) {
    if (spec.input_norm != InputNorm::kNone) norm_.emplace(program_, spec, node);
  }

  void run(const RunContext& context, const LinearCall& call) const override {
    if (spec_.format == Format::kAffine8 && !spec_.input_scale &&
        call.rows > max_rows_per_launch_) {
      throw Error("the input has " + std::to_string(call.rows) + " rows, above the CUDA limit of " +
                  std::to_string(max_rows_per_launch_) +
                  " for a dynamic input scale; use a smaller batch");
    }
    KernelLauncher launcher(program_, context);
    Staging& staging = launcher.staging();
    const size_t kernel = launcher.select_kernel(call.rows);
    const GemmOperator::Variant& variant = gemm_.variant(kernel);
    GemmArguments arguments = variant.arguments;

    const Matrix input{call.rows, spec_.in_features, spec_.input_type};
    const bool has_prologue = variant.staged_row_bytes > 0;
    const bool needs_dense_rows = has_prologue || is_input_copied();
    const int64_t staged_pitch = needs_dense_rows ? input.row_bytes() : pitch_;
    const void* const source = staging.stage_input(
        {call.input.data, call.input.broadcast, needs_dense_rows ? call.strides.input : 0}, input,
        staged_pitch);
    const Matrix output{call.rows, spec_.out_features, spec_.output_type};
    arguments.gaps.input = needs_dense_rows ? 0 : input.get_gap(call.strides.input);
    arguments.gaps.output = output.get_gap(call.strides.output);
    const int64_t gap_bytes = arguments.gaps.input * operand_bytes_;
    gemm_.bind(staging, call.operands, call.output, output, arguments);
    gemm_.bind_prefetch(context.get_next_weights(), input, output, arguments);
    if (norm_) norm_->bind(arguments);
    void* const staged_output = arguments.output;

    for (int64_t row = 0; row < call.rows; row += arguments.rows) {
      arguments.rows = std::min(call.rows - row, max_rows_per_launch_);
      arguments.row_limit = make_row_limit(context.get_row_map(), row);
      arguments.input = add_byte_offset(source, row * (staged_pitch + gap_bytes));
      if (!has_prologue) prepare_input(launcher, arguments);
      if (variant.tma_box_rows) {
        encode_tensor_map(arguments.input_map, operand_bytes_, arguments.input, arguments.rows,
                          spec_.in_features, pitch_ + gap_bytes, variant.tma_box_rows);
      }
      launcher.launch(kernel, variant.count_clusters(arguments.rows), &arguments,
                      variant.count_unused_shared_bytes(arguments.rows));
      advance_rows(arguments);
    }
    staging.copy_back(staged_output, call.output, output);
  }

  std::span<const std::byte> get_device_weights() const override { return gemm_.get_weights(); }

  StrideSupport get_stride_support() const override {
    return {.input = !is_input_copied(), .operands = true, .output = true};
  }

 private:
  bool is_input_copied() const { return norm_ || convert_ || quantizer_; }

  // Launches the kernels that replace the input with padded rows of the operand type.
  void prepare_input(KernelLauncher& launcher, GemmArguments& arguments) const {
    if (norm_) norm_->normalize_rows(launcher, quantizer_ ? 0 : pitch_, arguments);
    if (convert_) {
      arguments.input = convert_input(launcher, *convert_, arguments.input, 1, arguments.rows,
                                      pitch_, arguments.row_limit);
    }
    if (quantizer_) quantizer_->quantize_rows(launcher, arguments);
  }

  void advance_rows(GemmArguments& arguments) const {
    const auto count_bytes = [&](int gap, ElementType type) {
      return arguments.rows * (spec_.out_features + gap) * get_element_size(type);
    };
    arguments.output =
        add_byte_offset(arguments.output, count_bytes(arguments.gaps.output, spec_.output_type));
    for (size_t i = 0; i < spec_.epilogue.size(); ++i) {
      const EpilogueOp& op = spec_.epilogue[i];
      if (op.kind != OperandKind::kTensor) continue;
      arguments.operands[i] = add_byte_offset(
          arguments.operands[i], count_bytes(arguments.gaps.operands[i], op.operand_type));
    }
  }

  const LinearSpec spec_;
  const int operand_bytes_;
  const int64_t pitch_;  // of the input's rows, as the GEMM reads them
  const Program program_;
  const int64_t max_rows_per_launch_;
  const std::optional<RowKernel> convert_;
  const GemmOperator gemm_;
  const std::unique_ptr<Quantizer> quantizer_;
  std::optional<InputNormalizer> norm_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::LinearSpec> onnxopt::make_cuda_kernel(const LinearSpec& spec,
                                                                  const NodeInfo& node) {
  return cuda::make_gemm_kernel<cuda::CudaLinear>(spec, node);
}
