// Col2Im on the CPU: each block of an output row sums the patch rows that overlap it.
#include "cpu/factories.h"
#include "cpu/pixel_blocks.h"

namespace onnxopt::cpu {
namespace {

class CpuCol2Im : public Kernel<Col2ImCall> {
 public:
  CpuCol2Im(const Col2ImSpec& spec, const NodeInfo& node) : spec_(spec), arena_(node.get_arena()) {}

  void run(const RunContext& context, const Col2ImCall& call) const override {
    const NhwcSizes& sizes = call.sizes;
    const BoundEpilogue epilogue(context, arena_, spec_.epilogue, call.operands,
                                 {call.output, spec_.channels, spec_.output_type},
                                 sizes.out_pixels(), call.strides.output);
    compute_pixel_blocks(context, kernels_, epilogue, sizes.batch * sizes.out_height,
                         sizes.out_width, spec_.channels,
                         [&](const Region& region, float* acc) { sum_block(call, region, acc); });
  }

  StrideSupport get_stride_support() const override { return {.operands = true, .output = true}; }

 private:
  // Sums in dense rows, so that adjacent taps are one run, and then pads the rows to whole panels.
  void sum_block(const Col2ImCall& call, const Region& region, float* acc) const {
    const NhwcSizes& sizes = call.sizes;
    const auto& [axis_y, axis_x] = spec_.window.axes;
    const int64_t output_row = region.row / sizes.out_width,
                  width = round_up_to_panel(region.columns);
    const int64_t sample = output_row / sizes.out_height;
    std::fill_n(acc, region.rows * width, 0.f);
    for (int64_t tap = 0; tap < axis_y.size; ++tap) {
      const int64_t offset = output_row % sizes.out_height + sizes.pad_top - tap * axis_y.dilation;
      const int64_t y = offset / axis_y.stride;
      if (offset < 0 || offset % axis_y.stride || y >= sizes.height) continue;
      const int64_t first = (sample * sizes.height + y) * sizes.width * spec_.patch_size() +
                            tap * axis_x.size * spec_.channels + region.column;
      add_patch_rows(get_element_ptr(call.input, spec_.input_type, first), sizes, region, acc);
    }
    for (int64_t row = region.rows - 1; row > 0 && width > region.columns; --row) {
      for (int64_t i = region.columns - 1; i >= 0; --i) {
        acc[row * width + i] = acc[row * region.columns + i];
      }
    }
  }

  // `input` points at one window row of the first patch of an input row.
  void add_patch_rows(const void* input, const NhwcSizes& sizes, const Region& region,
                      float* acc) const {
    const WindowAxis& axis = spec_.window.axes[1];
    const int64_t begin = region.row % sizes.out_width + sizes.pad_left, end = begin + region.rows;
    const bool are_taps_adjacent = axis.dilation == 1 && region.columns == spec_.channels;
    const int64_t first_x = ceil_div(begin - axis.dilated_size() + 1, axis.stride);
    const int64_t end_x = std::min(ceil_div(end, axis.stride), sizes.width);
    for (int64_t x = first_x; x < end_x; ++x) {
      const int64_t origin = x * axis.stride;
      const int64_t first_tap = ceil_div(begin - origin, axis.dilation);
      const int64_t end_tap =
          end - origin >= axis.dilated_size() ? axis.size : ceil_div(end - origin, axis.dilation);
      const int64_t run_taps = are_taps_adjacent ? end_tap - first_tap : 1;
      for (int64_t tap = first_tap; tap < end_tap; tap += run_taps) {
        const int64_t index = x * spec_.patch_size() + tap * spec_.channels;
        kernels_.accumulate(spec_.input_type, get_element_ptr(input, spec_.input_type, index),
                            run_taps * region.columns,
                            acc + (origin + tap * axis.dilation - begin) * region.columns);
      }
    }
  }

  Col2ImSpec spec_;
  Arena arena_;
  const BaseKernels& kernels_ = select_base_kernels();
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::Col2ImSpec> onnxopt::make_cpu_kernel(const Col2ImSpec& spec,
                                                                 const NodeInfo& node) {
  return std::make_unique<cpu::CpuCol2Im>(spec, node);
}
