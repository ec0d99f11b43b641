// Conv on CUDA. The weight is packed and uploaded at session creation.
#include "cuda/launcher/conv_weight.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/gemm.h"
#include "cuda/launcher/nhwc.h"
#include "cuda/launcher/quantized_weight.h"

namespace onnxopt::cuda {
namespace {

class CudaConv : public Kernel<ConvCall> {
 public:
  CudaConv(const ConvSpec& spec, const NodeInfo& node)
      : spec_(spec),
        program_(spec.signature, node, get_operand_bytes(spec) == 4 && !is_depthwise(spec)),
        algorithm_(get_conv_algorithm(program_.plan())),
        convert_(RowKernel::find(program_.plan(), kConvertKernel)),
        unfold_(RowKernel::find(program_.plan(), "onnxopt_unfold")),
        gemm_(make_gemm(pack_conv_weight(spec, program_.plan()))),
        quantizer_(make_quantizer(program_, spec, 1)) {}

  void run(const RunContext& context, const ConvCall& call) const override {
    const NhwcSizes& sizes = call.sizes;
    const Geometry geometry = make_geometry(sizes);
    const Matrix output{sizes.out_pixels(), spec_.out_channels, spec_.output_type};
    KernelLauncher launcher(program_, context);
    const size_t kernel = launcher.select_kernel(output.rows);
    const GemmOperator::Variant& variant = gemm_.variant(kernel);
    ConvArguments arguments{variant.arguments, geometry, {}};
    GemmArguments& gemm = arguments.gemm;
    gemm.rows = output.rows;
    gemm_.bind(launcher.staging(), call.operands, call.output, output, gemm);

    int64_t clusters = variant.count_clusters(output.rows);
    const Matrix input{sizes.batch * sizes.height * sizes.width, spec_.in_channels,
                       spec_.input_type};
    gemm_.bind_prefetch(context.get_next_weights(), input, output, gemm);
    gemm.gaps.input = call.input ? input.get_gap(call.strides.input) : 0;
    gemm.gaps.output = output.get_gap(call.strides.output);
    gemm.input = call.input ? call.input : launcher.staging().allocate_zeros(input);
    if (unfold_) {
      prepare_explicit_im2col(launcher, arguments, variant.tma_box_rows);
    } else if (algorithm_ == ConvAlgorithm::kImplicitGemm) {
      prepare_implicit_gemm(launcher, sizes, arguments, variant.tma_box_rows);
    } else if (algorithm_ == ConvAlgorithm::kDepthwise) {
      gemm.input = stage_nhwc_input(launcher, sizes, gemm.input, dense_pitch());
      // Here a variant's tile belongs to one thread, not to a cluster.
      arguments.tiles_per_row = make_divisor(ceil_div(sizes.out_width, variant.cluster_rows));
      const int64_t tile_count = sizes.batch * sizes.out_height * arguments.tiles_per_row.value;
      clusters =
          ceil_div(tile_count * variant.column_tiles, program_.plan().kernels[kernel].threads);
    }
    launcher.launch(kernel, clusters, &arguments);
    launcher.staging().copy_back(gemm.output, call.output, output);
  }

  std::span<const std::byte> get_device_weights() const override { return gemm_.get_weights(); }

  StrideSupport get_stride_support() const override {
    const bool has_strided_loader =
        algorithm_ == ConvAlgorithm::kImplicitGemm || algorithm_ == ConvAlgorithm::kDepthwise;
    const bool is_input_copied = convert_ || unfold_ || quantizer_;
    return {.input = has_strided_loader && !is_input_copied, .operands = true, .output = true};
  }

 private:
  static bool is_depthwise(const ConvSpec& spec) {
    return spec.groups > 1 && spec.groups == spec.in_channels && spec.groups == spec.out_channels;
  }

  GemmOperator make_gemm(const ConvWeight& weight) const {
    return GemmOperator(program_, weight.shape, weight.bytes, spec_.epilogue);
  }

  int64_t dense_pitch() const { return spec_.in_channels * get_element_size(spec_.input_type); }

  const void* stage_nhwc_input(KernelLauncher& launcher, const NhwcSizes& sizes, const void* input,
                               int64_t pitch_bytes) const {
    const int64_t pixels = sizes.height * sizes.width;
    const Matrix matrix{sizes.batch * pixels, spec_.in_channels, spec_.input_type};
    input =
        launcher.staging().stage_input({input, std::nullopt}, matrix, convert_ ? 0 : pitch_bytes);
    return convert_ ? convert_input(launcher, *convert_, input, sizes.batch, pixels, pitch_bytes)
                    : input;
  }

  void prepare_implicit_gemm(KernelLauncher& launcher, NhwcSizes sizes, ConvArguments& arguments,
                             int tma_box_rows) const {
    GemmArguments& gemm = arguments.gemm;
    const int element_bytes = get_operand_bytes(spec_);
    const int64_t pitch = align_to_vector(spec_.in_channels * element_bytes);
    gemm.input = stage_nhwc_input(launcher, sizes, gemm.input, quantizer_ ? dense_pitch() : pitch);
    if (quantizer_) {
      quantizer_->quantize_images(launcher, sizes, gemm);
      arguments.geometry = make_geometry(sizes);
    }
    if (tma_box_rows) {
      encode_im2col_map(gemm.input_map, element_bytes, gemm.input, spec_.in_channels,
                        pitch + gemm.gaps.input * element_bytes, spec_.window, sizes, tma_box_rows);
    }
  }

  void prepare_explicit_im2col(KernelLauncher& launcher, ConvArguments& arguments,
                               int tma_box_rows) const {
    GemmArguments& gemm = arguments.gemm;
    const int element_bytes = get_operand_bytes(spec_);
    const int64_t pitch = unfold_->vectors_per_row() * kVectorBytes;
    SpatialArguments unfold_arguments{gemm.input,
                                      launcher.staging().allocate_workspace(gemm.rows * pitch),
                                      arguments.geometry, gemm.rows};
    unfold_->launch(launcher, gemm.rows, &unfold_arguments);
    gemm.input = unfold_arguments.output;
    if (tma_box_rows) {
      encode_tensor_map(gemm.input_map, element_bytes, gemm.input, gemm.rows, pitch / element_bytes,
                        pitch, tma_box_rows);
    }
  }

  const ConvSpec spec_;
  const Program program_;
  const ConvAlgorithm algorithm_;
  const std::optional<RowKernel> convert_, unfold_;
  const GemmOperator gemm_;
  const std::unique_ptr<Quantizer> quantizer_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::ConvSpec> onnxopt::make_cuda_kernel(const ConvSpec& spec,
                                                                const NodeInfo& node) {
  return cuda::make_gemm_kernel<cuda::CudaConv>(spec, node);
}
