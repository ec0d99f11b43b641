#include "cuda/launcher/nhwc.h"

namespace onnxopt::cuda {

int32_t check_pixel_count(int64_t pixels) {
  if (pixels > kMaxPixels) {
    throw Error("the batch has " + std::to_string(pixels) + " pixels, above the CUDA limit of " +
                std::to_string(kMaxPixels) + "; use a smaller batch");
  }
  return pixels;
}

Geometry make_geometry(const NhwcSizes& sizes) {
  check_pixel_count(sizes.batch * sizes.height * sizes.width);
  check_pixel_count(sizes.batch * check_pixel_count(sizes.out_height * sizes.out_width));
  return {int32_t(sizes.height),
          int32_t(sizes.width),
          make_divisor(sizes.out_height),
          make_divisor(sizes.out_width),
          sizes.pad_top,
          sizes.pad_left,
          sizes.pad_bottom,
          sizes.pad_right};
}

RowKernel::RowKernel(const Plan& plan, size_t kernel)
    : kernel_(kernel),
      threads_(plan.kernels[kernel].threads),
      vectors_per_row_(plan.kernels[kernel].settings.get("runs", 1, kMaxFeatures)),
      is_transpose_(plan.kernels[kernel].settings.get("moves_channels", 0, 1)) {}

std::optional<RowKernel> RowKernel::find(const Plan& plan, const std::string& name) {
  const auto kernel = find_kernel(plan, name);
  return kernel ? std::optional(RowKernel(plan, *kernel)) : std::nullopt;
}

void RowKernel::launch(const KernelLauncher& launcher, int64_t rows,
                       KernelArguments arguments) const {
  const int64_t blocks = is_transpose_ ? ceil_div(rows, kTransposePixels) *
                                             ceil_div(vectors_per_row_ * kTransposePixels, threads_)
                                       : ceil_div(rows * vectors_per_row_, threads_);
  launcher.launch(kernel_, blocks, arguments);
}

const void* convert_input(KernelLauncher& launcher, const RowKernel& kernel, const void* input,
                          int64_t batch, int64_t pixels, int64_t pitch_bytes, RowLimit row_limit) {
  PointwiseArguments arguments{};
  arguments.rows = check_pixel_count(batch * pixels);
  arguments.pixels = make_divisor(pixels);
  arguments.row_limit = row_limit;
  arguments.input = input;
  arguments.output = launcher.staging().allocate_workspace(arguments.rows * pitch_bytes);
  kernel.launch(launcher, arguments.rows, &arguments);
  return arguments.output;
}

}  // namespace onnxopt::cuda
