// LSTM on CUDA. The layers run in waves: as many at a time as are co-resident on the GPU.
#include <algorithm>
#include <utility>

#include "cuda/kernels/lstm/arguments.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/lstm_weights.h"
#include "cuda/launcher/program.h"

namespace onnxopt::cuda {
namespace {

static_assert(kLstmGates == 4 && kGruGates == 3 && kPanelWidth == 16,
              "kernels/lstm/cell.cuh assumes this bias layout");

constexpr int64_t kIndexLimit = 1 << 30;         // with headroom for int32 sums
constexpr int64_t kMaxHistoryBytes = 256 << 20;  // per wave, unless one layer needs more
constexpr int64_t kSetupVectorsPerBlock = 1024;

template <class Void>
Void* add_byte_offset(Void* data, int64_t bytes) {
  return data ? const_cast<char*>(static_cast<const char*>(data)) + bytes : nullptr;
}

class CudaLstm : public Kernel<LstmCall> {
 public:
  CudaLstm(const LstmSpec& spec, const NodeInfo& node)
      : spec_(spec),
        program_(spec.signature, node, spec.weight_type == ElementType::kF32),
        weights_(spec, program_.plan().settings.get("fused_bytes", 0, 1 << 20)),
        setup_kernel_(program_.plan().kernels.size() - 1) {
    if (std::max(weights_.input_pitch(0), weights_.history_pitch * 2 * kLstmGates) > kIndexLimit) {
      throw Error("in_features=" + std::to_string(spec.in_features) + " or hidden_size=" +
                  std::to_string(spec.hidden_size) + " is too large for the CUDA kernel");
    }
    for (const KernelPlan& kernel : program_.plan().kernels) {
      if (block_units_.size() < setup_kernel_) {
        block_units_.push_back(kernel.settings.get("units", 1, 64));
      }
    }
    packed_weights_ = program_.upload(weights_.pack(spec.weight));
    for (int64_t layer = 0; layer < spec.layers; ++layer) {
      projections_.push_back(weights_.is_projected(layer) ? make_projection(layer, node) : nullptr);
    }
  }

  void run(const RunContext& context, const LstmCall& call) const override {
    if (call.steps + 2 > kIndexLimit / call.batch) {
      throw Error("(steps + 2) * batch must be at most " + std::to_string(kIndexLimit) +
                  " on CUDA, but steps=" + std::to_string(call.steps) +
                  " and batch=" + std::to_string(call.batch));
    }
    WaveScheduler(*this, context, call).run();
  }

 private:
  // Schedules one run, from the first layer to the last.
  class WaveScheduler {
   public:
    WaveScheduler(const CudaLstm& op, const RunContext& context, const LstmCall& call)
        : op_(op),
          spec_(op.spec_),
          weights_(op.weights_),
          context_(context),
          call_(call),
          launcher_(op.program_, context),
          kernel_(launcher_.select_kernel(call.batch)),
          unit_splits_(ceil_div(weights_.units, op.block_units_[kernel_])),
          rows_(call.steps * call.batch),
          history_bytes_((call.steps + 2) * call.batch * weights_.history_pitch),
          max_wave_layers_(select_wave_layers(spec_.layers, get_max_wavefront_layers())) {
      allocate_buffers();
    }

    void run() {
      while (layer_ < spec_.layers) {
        const int64_t layers = select_wave_layers(spec_.layers - layer_, max_wave_layers_);
        if (!run_wave(layers)) continue;  // retry with fewer blocks
        input_ = histories_ + (layers - 1) * history_bytes_ + call_.batch * weights_.history_pitch;
        std::swap(histories_, other_histories_);
        layer_ += layers;
      }
    }

   private:
    int64_t layer_blocks() const { return unit_splits_ * spec_.direction_count(); }

    // A layer must wait for the one below to finish if it needs both directions, or all steps.
    int64_t get_max_wavefront_layers() const {
      if (spec_.direction_count() == 2 || weights_.is_projected(1)) return 1;
      return std::max<int64_t>(1, kMaxHistoryBytes / history_bytes_);
    }

    // Waves of equal size leave the most blocks for splitting the batch.
    int64_t select_wave_layers(int64_t remaining, int64_t max_layers) const {
      const int64_t resident_layers = op_.program_.max_cooperative_blocks(kernel_) / layer_blocks();
      return ceil_div(remaining,
                      ceil_div(remaining, resident_layers ? std::min(resident_layers, max_layers)
                                                          : max_layers));
    }

    void allocate_buffers() {
      const int64_t state_count = call_.batch * spec_.direction_count() * weights_.units;
      const bool has_projection = op_.projections_.front() || op_.projections_.back();
      const int64_t sizes[] = {
          rows_ * weights_.input_pitch(0), max_wave_layers_ * history_bytes_,
          max_wave_layers_ * state_count * 2 * int64_t{sizeof(float)},
          has_projection * call_.steps * state_count * kLstmGates * int64_t{sizeof(float)}};
      char** const buffers[] = {&input_, &histories_, &states_, &projected_};
      int64_t total = 0;
      for (const int64_t size : sizes) total += align_to_cache_line(size);
      char* next = static_cast<char*>(launcher_.staging().allocate_workspace(total));
      for (size_t i = 0; i < std::size(buffers); ++i) {
        *buffers[i] = std::exchange(next, next + align_to_cache_line(sizes[i]));
      }
    }

    static int64_t align_to_cache_line(int64_t bytes) {
      return ceil_div(bytes, kBlockKBytes) * kBlockKBytes;
    }

    // Returns false if the driver rejected the cooperative launch as too large.
    bool run_wave(int64_t layers) {
      if (!histories_) {
        histories_ = static_cast<char*>(
            launcher_.staging().allocate_workspace(max_wave_layers_ * history_bytes_));
      }
      initialize_workspace(layers);
      LstmArguments arguments = make_arguments(layers);
      if (const auto& projection = op_.projections_[layer_]; projection && rows_ > 0) {
        projection->run(context_, {rows_, {input_, std::nullopt}, {}, projected_});
        arguments.projected = projected_;
        arguments.input_pitch = 0;
      }

      const int64_t blocks_per_batch_split = layers * layer_blocks();
      const int64_t max_blocks = op_.program_.max_cooperative_blocks(kernel_);
      const bool is_persistent = blocks_per_batch_split <= max_blocks;
      const int64_t block_budget =
          is_persistent ? max_blocks : op_.program_.resident_blocks(kernel_);
      const int64_t tiles = ceil_div(call_.batch, kLstmBatchTile);
      arguments.batch_splits = ceil_div(
          tiles, ceil_div(tiles, std::max<int64_t>(1, block_budget / blocks_per_batch_split)));

      const int64_t blocks = blocks_per_batch_split * arguments.batch_splits,
                    diagonals = call_.steps + layers;
      if (is_persistent) {
        arguments.end_diagonal = diagonals;
        return launcher_.try_cooperative_launch(kernel_, blocks, &arguments);
      }
      while (arguments.end_diagonal < diagonals) {
        arguments.first_diagonal = arguments.end_diagonal++;
        launcher_.launch(kernel_, blocks, &arguments);
      }
      return true;
    }

    void initialize_workspace(int64_t layers) const {
      LstmSetupArguments arguments{
          .histories = histories_,
          .history_vectors = layers * history_bytes_ / kVectorBytes,
          .input = call_.input,
          .packed_input = reinterpret_cast<uint32_t*>(input_),
          .input_step_stride = call_.input_strides.step * spec_.in_features,
          .input_batch_stride = call_.input_strides.sequence * spec_.in_features,
          .rows = layer_ == 0 ? rows_ : 0,
          .words_per_row = weights_.input_pitch(0) / 4,
          .batch = int32_t(call_.batch),
          .features = int32_t(spec_.in_features)};
      const int64_t work = arguments.history_vectors + 4 * arguments.rows * arguments.words_per_row;
      launcher_.launch(op_.setup_kernel_,
                       std::min(ceil_div(work, kSetupVectorsPerBlock),
                                op_.program_.resident_blocks(op_.setup_kernel_)),
                       &arguments);
    }

    LstmArguments make_arguments(int64_t layers) const {
      const int64_t layer_direction = layer_ * spec_.direction_count();
      const int64_t state_offset =
          layer_direction * call_.batch * spec_.hidden_size * get_element_size(spec_.output_type);
      LstmArguments arguments{};
      arguments.weights =
          static_cast<char*>(op_.packed_weights_.get()) + layer_ * weights_.layer_bytes();
      arguments.bias = call_.bias + layer_direction * spec_.bias_columns();
      arguments.input = input_;
      arguments.histories = histories_;
      arguments.states = states_;
      arguments.lengths = call_.lengths;
      arguments.initial_hidden = add_byte_offset(call_.initial_hidden, state_offset);
      arguments.initial_cell = add_byte_offset(call_.initial_cell, state_offset);
      arguments.final_hidden = add_byte_offset(call_.final_hidden, state_offset);
      arguments.final_cell = add_byte_offset(call_.final_cell, state_offset);
      arguments.output =
          layer_ + layers == spec_.layers ? static_cast<char*>(call_.output) : nullptr;
      arguments.output_step_stride = call_.output_strides.step;
      arguments.output_batch_stride = call_.output_strides.sequence;
      arguments.history_bytes = history_bytes_;
      arguments.input_pitch = weights_.input_pitch(layer_);
      arguments.history_pitch = weights_.history_pitch;
      arguments.steps = call_.steps;
      arguments.batch = call_.batch;
      arguments.layers = layers;
      arguments.directions = spec_.direction_count();
      arguments.hidden_size = spec_.hidden_size;
      arguments.units = weights_.units;
      arguments.bias_columns = spec_.bias_columns();
      arguments.hidden_chunks = weights_.hidden_chunks;
      arguments.input_chunks = weights_.input_chunks;
      arguments.unit_splits = unit_splits_;
      arguments.is_reverse = spec_.is_reverse(0);
      return arguments;
    }

    const CudaLstm& op_;
    const LstmSpec& spec_;
    const LstmWeights& weights_;
    const RunContext& context_;
    const LstmCall& call_;
    KernelLauncher launcher_;
    const size_t kernel_;
    const int64_t unit_splits_, rows_, history_bytes_;
    const int64_t max_wave_layers_;  // the layers that the workspace is sized for
    int64_t layer_ = 0;              // the next to run
    char *input_, *histories_, *states_, *projected_;
    char* other_histories_ = nullptr;  // double-buffered: each wave reads the previous one's
  };

  // Must match the Linear for which planners/lstm.py writes a plan.
  std::unique_ptr<Kernel<LinearCall>> make_projection(int64_t layer, const NodeInfo& node) const {
    const std::vector<std::byte> weight = weights_.pack_projection(spec_.weight, layer);
    LinearSpec linear{};
    linear.in_features = weights_.input_pitch(layer) / get_element_size(spec_.weight_type);
    linear.out_features = spec_.direction_count() * weights_.units * kLstmGates;
    linear.input_type = linear.weight_type = spec_.weight_type;
    linear.output_type = ElementType::kF32;
    linear.weight_layout = WeightLayout::kNk;
    linear.weight = weight.data();
    const std::string type = to_text(spec_.weight_type);
    linear.signature = "linear-" + type + "-" + type + "-f32-k" +
                       std::to_string(linear.in_features) + "-n" +
                       std::to_string(linear.out_features) + "-";
    return make_cuda_kernel(linear, node);
  }

  const LstmSpec spec_;
  const Program program_;
  const LstmWeights weights_;
  const size_t setup_kernel_;     // the plan's last kernel
  std::vector<int> block_units_;  // indexed like the plan's other kernels
  Buffer packed_weights_;
  std::vector<std::unique_ptr<Kernel<LinearCall>>> projections_;  // null for a layer without one
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::LstmSpec> onnxopt::make_cuda_kernel(const LstmSpec& spec,
                                                                const NodeInfo& node) {
  if (is_quantized(spec)) return make_dequantized_kernel(spec, node, make_cuda_kernel);
  return std::make_unique<cuda::CudaLstm>(spec, node);
}
