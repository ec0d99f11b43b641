#include "cpu/lstm/layer_runner.h"

#include "cpu/gemm/quantized_operands.h"

namespace onnxopt::cpu {
namespace {

// `index` selects a quantized matrix, and `start` is the element offset of a float one.
LstmWeight get_weight(const LstmSpec& spec, int64_t index, int64_t start, int64_t k_size) {
  if (is_quantized(spec)) {
    return {get_packed_weight(spec.quantized_weight[index], spec.columns()),
            spec.quantized_weight[index].smoothing_scales};
  }
  const ElementType type = spec.weight_type;
  return {{get_element_ptr(spec.weight, type, start), type, k_size, spec.columns()}, nullptr};
}

LstmWeight get_input_weight(const LstmSpec& spec, int64_t layer, int direction) {
  return get_weight(spec, 2 * (layer * spec.direction_count() + direction),
                    spec.get_input_matrix_offset(layer, direction), spec.get_input_k(layer));
}

const float* get_bias(const LstmRunContext& run, int64_t layer, int direction) {
  return run.call.bias + (layer * run.spec.direction_count() + direction) * run.spec.bias_columns();
}

}  // namespace

LstmWeight get_recurrent_weight(const LstmSpec& spec, int64_t layer, int direction) {
  return get_weight(spec, 2 * (layer * spec.direction_count() + direction) + 1,
                    spec.get_hidden_matrix_offset(layer, direction), spec.hidden_size);
}

LayerRunner::LayerRunner(const LstmRunContext& run, const LayerBuffers& buffers,
                         EvenPartition chunks, Threading threading)
    : run_(run),
      buffers_(buffers),
      chunks_(chunks),
      threading_(threading),
      direction_stride_(count_elements({chunks.size(0), run.call.batch, run.spec.columns()})),
      projected_(run.context, run.arena, run.spec.direction_count() * direction_stride_),
      recurrence_(run, threading) {}

void LayerRunner::run_tasks(int64_t count, auto task) const {
  if (threading_ == Threading::kThreadPool) return parallel_for(run_.context, count, task);
  for (int64_t index = 0; index < count; ++index) task(index);
}

void LayerRunner::operator()(int64_t layer, int64_t chunk) {
  const LstmSpec& spec = run_.spec;
  const int64_t first = chunks_.begin(chunk), count = chunks_.size(chunk), batch = run_.call.batch;
  const float* input = layer == 0 ? buffers_.input : buffers_.get_output(layer - 1, spec.layers);
  DirectionInputs direction_inputs[2];
  for (int direction = 0; direction < spec.direction_count(); ++direction) {
    const int64_t time = spec.is_reverse(direction) ? run_.step_count - first - count : first;
    float* const projected = projected_.data() + direction * direction_stride_;
    project_input(layer, direction, input + time * batch * spec.get_input_k(layer), count * batch,
                  projected);
    direction_inputs[direction] = {get_recurrent_weight(spec, layer, direction), projected, time,
                                   get_bias(run_, layer, direction) + spec.columns()};
  }
  if (chunk == 0) recurrence_.load_states(layer);
  recurrence_.run_time_steps(first, count, direction_inputs,
                             buffers_.get_output(layer, spec.layers));
  if (chunk + 1 == chunks_.part_count()) recurrence_.store_states(layer);
}

void LayerRunner::project_input(int64_t layer, int direction, const float* input, int64_t rows,
                                float* projected) const {
  if (rows == 0) return;
  const LstmSpec& spec = run_.spec;
  const LstmWeight weight = get_input_weight(spec, layer, direction);
  const QuantizedKernels* quantized_kernels = weight.packed.scales.kernels;
  const int64_t k_size = spec.get_input_k(layer);
  const int64_t stride =
      quantized_kernels ? quantized_kernels->get_row_length(weight.packed.k_size) : 0;
  const FloatWorkspace quantized(run_.context, run_.arena, rows * stride);
  if (quantized_kernels) {
    const EvenPartition ranges(rows, std::min(rows, ceil_div(rows * k_size, kElementsPerTask)));
    run_tasks(ranges.part_count(), [&](int64_t range) {
      quantized_kernels->quantize_rows({input + ranges.begin(range) * k_size, k_size,
                                        ranges.size(range), k_size, weight.smoothing_scales,
                                        quantized.data() + ranges.begin(range) * stride, stride});
    });
  }

  static constexpr EpilogueOp kAddBias{Operation::kAdd, OperandKind::kColumn};
  const float* bias = get_bias(run_, layer, direction);
  const Epilogue epilogue{&kAddBias,
                          1,
                          {{bias, ElementType::kF32, 0, nullptr, false}},
                          {projected, spec.columns(), ElementType::kF32}};
  const Gemm gemm(run_.kernels, quantized_kernels ? quantized.data() : input, rows, weight.packed,
                  epilogue);
  const int64_t workspace_size = gemm.workspace_bytes() / sizeof(float);
  run_tasks(gemm.task_count(), [&](int64_t task) {
    gemm.run_task(task, FloatWorkspace(run_.context, run_.arena, workspace_size).data());
  });
}

}  // namespace onnxopt::cpu
