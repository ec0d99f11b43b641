#include "cpu/conv/band_chain.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

// The tensors between the nodes share L2 with their weights.
constexpr int64_t kStepBytes = 192 * 1024;
// With fewer pixels, a GEMM waits for its weights.
constexpr int64_t kMinStepPixels = 48;
// Adjacent bands both compute the rows that their windows share, and may differ by a row.
constexpr double kMaxWorkRatio = 1.2;

// The share of the work that more tasks than threads may add.
constexpr double kMaxRepeatedWork = 0.03;
constexpr int kTasksPerThread = 4, kMinSplitRows = 7;

// A band is one task, which goes through it in steps of a few rows.
class BandChain {
 public:
  BandChain(std::span<const std::unique_ptr<PreparedCall>> calls,
            std::span<const InnerRunContext> contexts, int thread_count)
      : calls_(calls), contexts_(contexts), last_(calls.size() - 1), thread_count_(thread_count) {
    for (int i = 0; i <= last_; ++i) stages_[i].traits = *calls[i]->describe_bands();
    const int depthwise = stages_[0].traits.kind == BandTraits::kDepthwise ? 0 : 1;
    const NhwcSizes& sizes = stages_[depthwise].traits.sizes;
    for (int i = 0; i <= last_; ++i) {
      stages_[i].height = i < depthwise ? sizes.height : sizes.out_height;
      stages_[i].width = i < depthwise ? sizes.width : sizes.out_width;
    }
    batch_ = sizes.batch;
    // A large batch balances without a multiple of the thread count.
    const int64_t band_count =
        batch_ >= 4 * thread_count ? 1 : thread_count / std::gcd(batch_, thread_count);
    bands_ = EvenPartition(sizes.out_height, std::min(band_count, sizes.out_height));
    // More tasks let the other threads make up for one that starts late or runs slowly.
    const double max_macs = (1 + kMaxRepeatedWork) * count_image_macs(bands_);
    while (task_count() < kTasksPerThread * thread_count && bands_.size(0) >= 2 * kMinSplitRows) {
      const EvenPartition halves(sizes.out_height, 2 * bands_.part_count());
      if (count_image_macs(halves) > max_macs) break;
      bands_ = halves;
    }
    plan_steps();
  }

  bool is_worthwhile() const {
    double max_macs = 0;
    for (int64_t band = 0; band < bands_.part_count(); ++band) {
      max_macs = std::max(max_macs, count_macs({bands_.begin(band), bands_.begin(band + 1)}));
    }
    const double macs_per_thread = count_macs({0, stages_[last_].height}) * batch_ / thread_count_;
    return bands_.size(0) * stages_[last_].width >= kMinStepPixels &&
           ceil_div(task_count(), thread_count_) * max_macs <= kMaxWorkRatio * macs_per_thread;
  }

  int64_t task_count() const { return batch_ * bands_.part_count(); }
  int64_t workspace_size() const { return workspace_bytes_ / sizeof(float); }

  void run_task(int64_t task, float* workspace) const {
    const int64_t image = task / bands_.part_count(), band = task % bands_.part_count();
    const EvenPartition steps(bands_.size(band), ceil_div(bands_.size(band), step_rows_));
    Task state{image, reinterpret_cast<std::byte*>(workspace)};
    for (int64_t step = 0, top = bands_.begin(band); step < steps.part_count(); ++step) {
      compute_rows(state, last_, {top + steps.begin(step), top + steps.begin(step + 1)}, nullptr);
    }
  }

 private:
  struct Stage {
    BandTraits traits;
    int64_t height, width;  // of its output
    int64_t buffer_offset;  // in the workspace, unless it is the last

    int64_t row_bytes() const { return width * traits.output_pixel_bytes; }
  };

  struct Task {
    int64_t image;
    std::byte* workspace;
    RowRange buffered_rows[kMaxBandChainLength] = {};
  };

  void plan_steps() {
    int64_t bytes_per_row = 0;
    for (int64_t i = last_, row_count = 1; i > 0; --i) {
      row_count *= stages_[i].traits.height_axis.stride;
      bytes_per_row += row_count * stages_[i - 1].row_bytes();
    }
    step_rows_ =
        std::max(kStepBytes / bytes_per_row, ceil_div(kMinStepPixels, stages_[last_].width));
    step_rows_ = std::min(step_rows_, bands_.size(0));
    for (int64_t i = last_, row_count = step_rows_; i > 0; --i) {
      const WindowAxis& axis = stages_[i].traits.height_axis;
      row_count =
          std::min((row_count - 1) * axis.stride + axis.dilated_size(), stages_[i - 1].height);
      stages_[i - 1].buffer_offset = workspace_bytes_;
      workspace_bytes_ += align_to_workspace(row_count * stages_[i - 1].row_bytes());
    }
  }

  double count_macs(RowRange rows) const {
    double macs = 0;
    for (int i = last_; i >= 0; rows = stages_[i--].traits.get_input_rows(rows)) {
      macs += double(rows.size()) * stages_[i].width * stages_[i].traits.macs_per_pixel;
    }
    return macs;
  }

  double count_image_macs(const EvenPartition& bands) const {
    double macs = 0;
    for (int64_t band = 0; band < bands.part_count(); ++band) {
      macs += count_macs({bands.begin(band), bands.begin(band + 1)});
    }
    return macs;
  }

  // A null `output` stands for the node's own.
  void compute_rows(Task& task, int index, RowRange rows, void* output) const {
    const Stage& stage = stages_[index];
    const void* input =
        index ? fill_buffer(task, index - 1, stage.traits.get_input_rows(rows)) : nullptr;
    calls_[index]->run_band(contexts_[index],
                            {(task.image * stage.height + rows.begin) * stage.width,
                             rows.size() * stage.width, input, output});
  }

  // Keeps the rows that the previous step has computed.
  const void* fill_buffer(Task& task, int index, RowRange rows) const {
    std::byte* const buffer = task.workspace + stages_[index].buffer_offset;
    const int64_t row_bytes = stages_[index].row_bytes();
    const RowRange previous = std::exchange(task.buffered_rows[index], rows);
    const int64_t kept_count = std::max<int64_t>(previous.end - rows.begin, 0);
    std::memmove(buffer, buffer + (previous.size() - kept_count) * row_bytes,
                 kept_count * row_bytes);
    if (kept_count < rows.size()) {
      compute_rows(task, index, {rows.begin + kept_count, rows.end},
                   buffer + kept_count * row_bytes);
    }
    return buffer;
  }

  std::span<const std::unique_ptr<PreparedCall>> calls_;
  std::span<const InnerRunContext> contexts_;
  int last_, thread_count_;
  Stage stages_[kMaxBandChainLength] = {};
  int64_t batch_, step_rows_, workspace_bytes_ = 0;
  EvenPartition bands_;  // partitions the rows of one output image
};

}  // namespace

bool try_run_in_bands(std::span<const std::unique_ptr<PreparedCall>> calls,
                      std::span<const InnerRunContext> contexts, const Arena& arena,
                      int thread_count) {
  const BandChain chain(calls, contexts, thread_count);
  if (!chain.is_worthwhile()) return false;
  parallel_for(contexts[0], chain.task_count(), [&](int64_t task) {
    const SerialScope serial;
    chain.run_task(task, TaskWorkspace(contexts[0], arena, chain.workspace_size()).data());
  });
  return true;
}

}  // namespace onnxopt::cpu
