// What the launchers of the NHWC ops share with each other and with GEMM input conversion.
#pragma once

#include "cuda/kernels/common/nhwc_arguments.h"
#include "cuda/launcher/program.h"
#include "library/ops/window.h"

namespace onnxopt::cuda {

// Both throw if the batch has more than kMaxPixels pixels.
int32_t check_pixel_count(int64_t pixels);
Geometry make_geometry(const NhwcSizes& sizes);

// A kernel with one thread per vector of channels of each row.
class RowKernel {
 public:
  RowKernel(const Plan& plan, size_t kernel);
  // Returns the plan's auxiliary kernel `name`, if it has one.
  static std::optional<RowKernel> find(const Plan& plan, const std::string& name);

  int64_t vectors_per_row() const { return vectors_per_row_; }
  void launch(const KernelLauncher& launcher, int64_t rows, KernelArguments arguments) const;

 private:
  size_t kernel_;
  int threads_;
  int64_t vectors_per_row_;
  bool is_transpose_;
};

// Copies a GEMM's input to the workspace: NHWC, in the operand type, with rows `pitch_bytes` apart.
const void* convert_input(KernelLauncher& launcher, const RowKernel& kernel, const void* input,
                          int64_t batch, int64_t pixels, int64_t pitch_bytes,
                          RowLimit row_limit = {});

inline constexpr char kConvertKernel[] = "onnxopt_convert";

}  // namespace onnxopt::cuda
