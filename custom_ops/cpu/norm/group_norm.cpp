// GroupNorm on the CPU: moments per block of pixels, their merge per group, and the normalization.
#include <cmath>

#include "cpu/factories.h"
#include "cpu/microkernels/group_norm_table.h"
#include "cpu/pixel_blocks.h"

namespace onnxopt::cpu {
namespace {

// Fewer pixels in a block would make the merge costly, and more would lengthen the float32 sums.
constexpr int64_t kMinBlockPixels = 32, kMaxBlockPixels = 256;

// `count` items, each of three float arrays with an element per channel.
template <class Item>
class ChannelArrays {
 public:
  ChannelArrays(const RunContext& context, const Arena& arena, int64_t count, int64_t channels)
      : width_(round_up_to_panel(channels)), workspace_(context, arena, 3 * count * width_) {}

  Item get(int64_t index, int64_t first_channel = 0) const {
    float* data = workspace_.data() + 3 * index * width_ + first_channel;
    return {data, data + width_, data + 2 * width_};
  }

 private:
  int64_t width_;
  FloatWorkspace workspace_;
};

class CpuGroupNorm : public Kernel<GroupNormCall> {
 public:
  CpuGroupNorm(const GroupNormSpec& spec, const NodeInfo& node)
      : spec_(spec), arena_(node.get_arena()) {}

  void run(const RunContext& context, const GroupNormCall& call) const override {
    const int64_t channels = spec_.channels;
    const EvenPartition blocks = partition_evenly(
        call.pixels, std::clamp(kElementsPerTask / channels, kMinBlockPixels, kMaxBlockPixels));
    const int64_t block_count = blocks.part_count();
    const ChannelArrays<ColumnMoments> moments(context, arena_, call.batch * block_count, channels);
    parallel_for_even_ranges(
        context, call.batch * block_count, ceil_div(kElementsPerTask, blocks.size(0) * channels),
        [&](int64_t index, int64_t end) {
          for (; index < end; ++index) {
            const int64_t block = index % block_count;
            const Region region{index / block_count * call.pixels + blocks.begin(block), 0,
                                int(blocks.size(block)), int(channels)};
            norm_kernels_.compute_moments(get_input(call, region), moments.get(index));
          }
        });

    const ChannelArrays<ColumnTransform> transforms(context, arena_, call.batch, channels);
    parallel_for_ranges(context, call.batch, ceil_div(kElementsPerTask / 4, block_count * channels),
                        [&](int64_t sample, int64_t end) {
                          for (; sample < end; ++sample) {
                            merge_moments(call, sample, blocks, moments, transforms.get(sample));
                          }
                        });

    const BoundEpilogue epilogue(context, arena_, spec_.epilogue, call.operands,
                                 {call.output, channels, spec_.output_type},
                                 call.batch * call.pixels, call.strides.output);
    compute_pixel_blocks(context, kernels_, epilogue, call.batch, call.pixels, channels,
                         [&](const Region& region, float* acc) {
                           norm_kernels_.transform_columns(
                               get_input(call, region),
                               transforms.get(region.row / call.pixels, region.column), acc);
                         });
  }

  StrideSupport get_stride_support() const override {
    return {.input = true, .operands = true, .output = true};
  }

 private:
  MatrixView get_input(const GroupNormCall& call, const Region& region) const {
    const int64_t stride = resolve_stride(call.strides.input, spec_.channels);
    const int64_t first = region.row * stride + region.column;
    return {get_element_ptr(call.input, spec_.input_type, first), spec_.input_type, stride,
            region.rows, region.columns};
  }

  // Works in float64 on one sample. The addend only shifts a channel's moments and its transform.
  void merge_moments(const GroupNormCall& call, int64_t sample, const EvenPartition& blocks,
                     const ChannelArrays<ColumnMoments>& moments,
                     const ColumnTransform& transform) const {
    const int64_t channels = spec_.channels, group_size = channels / spec_.groups;
    const int64_t first_block = sample * blocks.part_count();
    // Per channel: the sums of the deviations from the first block's center, and of their squares.
    const float* pivots = moments.get(first_block).centers;
    std::vector<double> sums(channels), square_sums(channels);
    for (int64_t block = 0; block < blocks.part_count(); ++block) {
      const ColumnMoments part = moments.get(first_block + block);
      const double count = blocks.size(block);
      for (int64_t i = 0; i < channels; ++i) {
        const double shift = double{part.centers[i]} - pivots[i];
        sums[i] += part.sums[i] + count * shift;
        square_sums[i] += part.square_sums[i] + shift * (2. * part.sums[i] + count * shift);
      }
    }

    for (float* array : {transform.centers, transform.scales, transform.biases}) {
      std::fill_n(array, round_up_to_panel(channels), 0.f);
    }
    float* const addends = transform.centers;  // until each is replaced below
    if (call.addend) {
      kernels_.upcast(spec_.addend_type,
                      get_element_ptr(call.addend, spec_.addend_type, sample * call.addend_stride),
                      channels, addends);
    }
    const double pixels = call.pixels, inverse_count = 1 / (pixels * group_size);
    for (int64_t first = 0; first < channels; first += group_size) {
      double total = 0, square_total = 0;
      for (int64_t i = first; i < first + group_size; ++i) {
        total += sums[i] + pixels * (double{pivots[i]} + addends[i]);
      }
      const double mean = total * inverse_count;
      for (int64_t i = first; i < first + group_size; ++i) {
        const double shift = double{pivots[i]} + addends[i] - mean;
        square_total += square_sums[i] + shift * (2 * sums[i] + pixels * shift);
      }
      const double factor =
          1 / std::sqrt(std::max(square_total * inverse_count, 0.) + spec_.epsilon);
      for (int64_t i = first; i < first + group_size; ++i) {
        const double center = mean - addends[i], scale = factor * call.parameters[i];
        transform.centers[i] = center;
        transform.scales[i] = scale;
        // The bias corrects the center's rounding error.
        transform.biases[i] =
            call.parameters[channels + i] + (transform.centers[i] - center) * scale;
      }
    }
  }

  GroupNormSpec spec_;
  Arena arena_;
  const BaseKernels& kernels_ = select_base_kernels();
  const GroupNormKernels& norm_kernels_ = get_kernel_table<GroupNormKernels>(kernels_.isa);
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::GroupNormSpec> onnxopt::make_cpu_kernel(const GroupNormSpec& spec,
                                                                    const NodeInfo& node) {
  return std::make_unique<cpu::CpuGroupNorm>(spec, node);
}
