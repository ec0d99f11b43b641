// LSTM on the CPU: selects how threads share the layers, and converts the input and output.
#include "cpu/factories.h"
#include "cpu/lstm/layer_runner.h"
#include "cpu/lstm/wavefront.h"

namespace onnxopt::cpu {
namespace {

// When all threads share a layer, a chunk has this many rows or elements, whichever is more: enough
// to amortize swapping the weights in the caches, and still cached when the recurrence reads them.
constexpr int64_t kSharedChunkRows = 256, kSharedChunkElements = 128 * 1024;
// Wavefront layers wait for each other's chunks, so those are as short as an efficient GEMM allows.
constexpr int64_t kWavefrontChunkSteps = 12, kWavefrontChunkRows = 48;
// In a wavefront a layer runs on one core, whose cache must hold the recurrent weight.
constexpr int64_t kMaxWavefrontWeightBytes = 512 * 1024;
// The parallel efficiency with a barrier at every time step.
constexpr double kBarrierEfficiency = 0.85;

// With no steps there is still one chunk, which writes the final states.
EvenPartition split_steps(int64_t step_count, int64_t max_chunk_steps) {
  return {step_count, std::max<int64_t>(ceil_div(step_count, max_chunk_steps), 1)};
}

class CpuLstm : public Kernel<LstmCall> {
 public:
  CpuLstm(const LstmSpec& spec, const NodeInfo& node)
      : spec_(spec),
        kernels_(select_base_kernels()),
        lstm_kernels_(get_kernel_table<LstmKernels>()),
        arena_(node.get_arena()) {}

  void run(const RunContext& context, const LstmCall& call) const override {
    for (int64_t i = 0; call.lengths && i < call.batch; ++i) {
      require(call.lengths[i] >= 0 && call.lengths[i] <= call.steps, "lengths[", i,
              "]=", call.lengths[i], " is not between 0 and the input's ", call.steps, " steps");
    }
    const int64_t step_count =
        call.lengths ? *std::max_element(call.lengths, call.lengths + call.batch) : call.steps;
    const int64_t rows = step_count * call.batch, output_size = rows * spec_.out_features();
    const bool is_input_in_place = is_float_time_major(spec_.input_type, call.input_strides, call);
    const bool is_output_in_place =
        is_float_time_major(spec_.output_type, call.output_strides, call);

    const FloatWorkspace gathered(context, arena_,
                                  is_input_in_place ? 0 : rows * spec_.in_features);
    if (!is_input_in_place) gather_input(context, call, step_count, gathered.data());
    const FloatWorkspace last_output(context, arena_, is_output_in_place ? 0 : output_size);
    const FloatWorkspace intermediate(context, arena_, spec_.layers > 1 ? output_size : 0);
    const LayerBuffers buffers{
        is_input_in_place ? static_cast<const float*>(call.input) : gathered.data(),
        {is_output_in_place ? static_cast<float*>(call.output) : last_output.data(),
         intermediate.data()}};
    run_layers({context, arena_, kernels_, lstm_kernels_, spec_, call, step_count}, buffers);
    scatter_output(context, call, is_output_in_place ? step_count : 0, step_count,
                   buffers.outputs[0]);
  }

 private:
  // Both schedules give bit-identical results.
  void run_layers(const LstmRunContext& run, const LayerBuffers& buffers) const {
    const int64_t batch = run.call.batch;
    const EvenPartition wavefront_chunks = split_steps(
        run.step_count, std::min(kWavefrontChunkSteps, ceil_div(kWavefrontChunkRows, batch)));
    if (should_use_wavefront(batch, wavefront_chunks.part_count())) {
      const int64_t thread_count = run_wavefront(
          run.context, spec_.layers, wavefront_chunks.part_count(),
          [&] { return LayerRunner(run, buffers, wavefront_chunks, Threading::kCallingThread); });
      if (thread_count > observed_threads_) observed_threads_ = thread_count;
      return;
    }
    const int64_t rows = std::max(kSharedChunkRows, kSharedChunkElements / spec_.columns());
    const EvenPartition chunks = split_steps(run.step_count, ceil_div(rows, batch));
    LayerRunner runner(run, buffers, chunks, Threading::kThreadPool);
    for (int64_t layer = 0; layer < spec_.layers; ++layer) {
      for (int64_t chunk = 0; chunk < chunks.part_count(); ++chunk) runner(layer, chunk);
    }
  }

  bool should_use_wavefront(int64_t batch, int64_t chunk_count) const {
    const PackedWeight weight = get_recurrent_weight(spec_, 0, 0).packed;
    if (spec_.layers == 1 || spec_.direction_count() > 1 || chunk_count == 1 ||
        weight.panel_count() * weight.panel_bytes() > kMaxWavefrontWeightBytes) {
      return false;
    }
    const int64_t observed = observed_threads_,
                  thread_count = observed > spec_.layers ? kTargetTaskCount : observed;
    const int64_t threads_per_layer = std::min(
        thread_count, RecurrenceSchedule(spec_, batch, Threading::kThreadPool).max_threads());
    return estimate_wavefront_speedup(spec_.layers, chunk_count, thread_count) >=
           kBarrierEfficiency * threads_per_layer;
  }

  static bool is_float_time_major(ElementType type, RowStrides rows, const LstmCall& call) {
    return type == ElementType::kF32 && rows.step == call.batch &&
           (rows.sequence == 1 || call.batch == 1);
  }

  // Calls visit(row, tensor_row) for each time-major row of steps [first, end), where `tensor_row`
  // is its index under `strides`.
  static void for_each_row(const RunContext& context, int64_t first, int64_t end, int64_t batch,
                           RowStrides strides, int64_t width, auto visit) {
    if (first == end) return;
    parallel_for_ranges(context, (end - first) * batch, ceil_div(kElementsPerTask, width),
                        [&](int64_t begin, int64_t stop) {
                          for (int64_t row = first * batch + begin; row < first * batch + stop;
                               ++row) {
                            visit(row, row / batch * strides.step + row % batch * strides.sequence);
                          }
                        });
  }

  void gather_input(const RunContext& context, const LstmCall& call, int64_t step_count,
                    float* dst) const {
    const int64_t width = spec_.in_features;
    const ElementType type = spec_.input_type;
    for_each_row(context, 0, step_count, call.batch, call.input_strides, width,
                 [&](int64_t row, int64_t tensor_row) {
                   kernels_.upcast(type, get_element_ptr(call.input, type, tensor_row * width),
                                   width, dst + row * width);
                 });
  }

  // Writes the output from step `first` on, with zeros after the `step_count` steps that `src`
  // holds.
  void scatter_output(const RunContext& context, const LstmCall& call, int64_t first,
                      int64_t step_count, const float* src) const {
    const int64_t width = spec_.out_features();
    const ElementType type = spec_.output_type;
    for_each_row(context, first, call.steps, call.batch, call.output_strides, width,
                 [&](int64_t row, int64_t tensor_row) {
                   void* dst = get_element_ptr(call.output, type, tensor_row * width);
                   if (row < step_count * call.batch) {
                     kernels_.downcast(type, src + row * width, width, dst);
                   } else {
                     std::fill_n(static_cast<char*>(dst), width * get_element_size(type), 0);
                   }
                 });
  }

  LstmSpec spec_;
  const BaseKernels& kernels_;
  const LstmKernels& lstm_kernels_;
  Arena arena_;
  // onnxruntime does not expose its thread count, so wavefronts count the participating threads.
  // This affects only speed.
  mutable std::atomic<int64_t> observed_threads_ = 1;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::LstmSpec> onnxopt::make_cpu_kernel(const LstmSpec& spec,
                                                               const NodeInfo& node) {
  if (is_quantized(spec) && !cpu::has_integer_gemm(spec.format)) {
    return make_dequantized_kernel(spec, node, make_cpu_kernel);
  }
  return std::make_unique<cpu::CpuLstm>(spec, node);
}
