// Quantizes the input of a GEMM whose operands are bytes, and holds its weight's scales.
#pragma once

#include "cuda/launcher/program.h"
#include "library/ops/formats.h"
#include "library/ops/window.h"

namespace onnxopt::cuda {

inline constexpr char kQuantizeKernel[] = "onnxopt_quantize", kMeasureKernel[] = "onnxopt_measure";

inline bool has_byte_operands(Format format) {
  return format == Format::kFp8 || format == Format::kInt8 || format == Format::kAffine8;
}

bool has_quantize_kernel(const std::string& signature, const NodeInfo& node);

class Quantizer {
 public:
  virtual ~Quantizer() = default;

  // Both replace the dense input of `gemm` with a quantized copy, and set all of its scales. If the
  // copy of an image includes its padding, `sizes` changes to match.
  virtual void quantize_rows(KernelLauncher& launcher, GemmArguments& gemm) const = 0;
  virtual void quantize_images(KernelLauncher& launcher, NhwcSizes& sizes,
                               GemmArguments& gemm) const = 0;
};

// Arrays with a 32-bit element for each column, which the epilogue reads as operands.
class ColumnOperands {
 public:
  // `panels` is in stored order, in which a gated weight's panels alternate between its GEMMs.
  void upload(const Program& program, int operand_index, const void* panels, int64_t panel_count,
              int gemm_count);
  void bind(GemmArguments& gemm) const;

 private:
  std::vector<std::pair<int, Buffer>> buffers_;
};

// For e4m3 and int8.
std::unique_ptr<Quantizer> make_absmax_quantizer(const Program& program,
                                                 const QuantizedWeight& weight, int gemm_count);
// A scale of 0 in `quantization` makes it dynamic.
std::unique_ptr<Quantizer> make_affine_quantizer(const Program& program,
                                                 const QuantizedWeight& weight, int gemm_count,
                                                 InputQuantization quantization);

// Returns null unless the operands are bytes.
template <class Spec>
std::unique_ptr<Quantizer> make_quantizer(const Program& program, const Spec& spec,
                                          int gemm_count) {
  if (spec.format == Format::kAffine8) {
    return make_affine_quantizer(program, spec.quantized_weight, gemm_count,
                                 {spec.input_scale, int32_t(spec.input_zero_point)});
  }
  if (!has_byte_operands(spec.format)) return nullptr;
  return make_absmax_quantizer(program, spec.quantized_weight, gemm_count);
}

}  // namespace onnxopt::cuda
