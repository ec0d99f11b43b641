#include "cpu/conv/winograd_tiles.h"

#include "cpu/operands.h"
#include "cpu/prefetch.h"

namespace onnxopt::cpu {
namespace {

// The tiles of a block share each load of the weights, which are too large for a core's caches.
constexpr int64_t kBlockTiles = 30;
// The output-channel panels that are accumulated before each output transform.
constexpr int64_t kBlockPanels = kMaxNrPanels;
// From this many output panels per task on, repeating the input transform is faster than reading
// its result from another core's cache.
constexpr int64_t kMinPanelsForPrivateInput = 8;
// The largest transformed input block that stays in L2.
constexpr int64_t kMaxCachedBytes = 300 * 1024;

// For each block of tiles: the input transform, one GEMM per point for a few panels of output
// channels, and the output transform while the accumulators are still in L2.
class WinogradRunner {
 public:
  WinogradRunner(const ConvResources& resources, const Window& window, const WinogradWeight& weight,
                 const NhwcTensor& input, const float* zeros, const Epilogue& epilogue)
      : resources_(resources),
        variant_(weight.variant),
        point_count_(get_point_count(variant_)),
        tiling_(window, input.sizes, variant_),
        weight_(weight.packed),
        quantized_kernels_(weight_.scales.kernels),
        integer_gemms_(weight.affine_kernels ? weight.affine_kernels : quantized_kernels_),
        transforms_(weight.affine_kernels ? weight.affine_kernels->transforms[variant_]
                                          : resources.conv_kernels.winograd[variant_]),
        smoothing_scales_(weight.smoothing_scales),
        output_scales_(weight.output_scales),
        k_size_(weight_.k_size / point_count_),
        row_length_(quantized_kernels_ ? quantized_kernels_->get_row_length(k_size_)
                                       : input.channels),
        panels_per_group_(weight_.panel_count() / weight.group_count),
        input_(input),
        zeros_(zeros),
        epilogue_(epilogue),
        register_epilogue_(extract_register_epilogue(epilogue)) {
    plan_tasks();
  }

  bool run(const RunContext& context) const {
    const int64_t transformed_size = point_count_ * transformed_point_stride(),
                  acc_size = point_count_ * acc_point_stride();
    std::atomic<bool> is_finite = true;
    const auto convolve = [&](int64_t block, int64_t n_block, const float* transformed,
                              float* acc) {
      run_gemms(block, n_block * block_panels_, transformed, acc);
      if (!transform_output_block(block, n_block * block_panels_, acc)) is_finite = false;
    };

    if (!is_input_shared_) {
      parallel_for(context, tile_blocks_.part_count() * n_ranges_.part_count(), [&](int64_t task) {
        const int64_t block = task / n_ranges_.part_count(), range = task % n_ranges_.part_count();
        const TaskWorkspace workspace(context, resources_.arena,
                                      transformed_size + std::max(acc_size, staging_size()));
        float *const transformed = workspace.data(), *const acc = transformed + transformed_size;
        for (int64_t i = 0; i < tile_blocks_.size(block); ++i) {
          transform_input_tile(block, i, transformed, acc);
        }
        for (int64_t n_block = n_ranges_.begin(range); n_block < n_ranges_.begin(range + 1);
             ++n_block) {
          convolve(block, n_block, transformed, acc);
        }
      });
      return is_finite;
    }

    const FloatWorkspace transformed(context, resources_.arena,
                                     tile_blocks_.part_count() * transformed_size);
    const int64_t slots_per_block = tile_blocks_.size(0),
                  grain_size = ceil_div(2 * kElementsPerTask, point_count_ * input_.channels);
    parallel_for_even_ranges(
        context, tile_blocks_.part_count() * slots_per_block, grain_size,
        [&](int64_t slot, int64_t end) {
          const TaskWorkspace staging(context, resources_.arena, staging_size());
          for (; slot < end; ++slot) {
            const int64_t block = slot / slots_per_block, i = slot % slots_per_block;
            if (i < tile_blocks_.size(block)) {
              transform_input_tile(block, i, transformed.data() + block * transformed_size,
                                   staging.data());
            }
          }
        });
    parallel_for(context, tile_blocks_.part_count() * n_block_count(), [&](int64_t task) {
      const int64_t block = task % tile_blocks_.part_count();
      convolve(block, task / tile_blocks_.part_count(),
               transformed.data() + block * transformed_size,
               TaskWorkspace(context, resources_.arena, acc_size).data());
    });
    return is_finite;
  }

 private:
  void plan_tasks() {
    int64_t blocks = ceil_div(tiling_.count, kBlockTiles);
    if (blocks > 2) blocks += blocks % 2;  // an odd count would not balance on two threads
    tile_blocks_ = EvenPartition(tiling_.count, blocks);

    const int64_t tasks_per_block = ceil_div(resources_.max_threads, blocks);
    const int64_t nr_panels = resources_.kernels.nr_panels[resources_.kernels.mr];
    block_panels_ = std::clamp(weight_.panel_count() / tasks_per_block / nr_panels, int64_t{1},
                               kBlockPanels / nr_panels) *
                    nr_panels;
    n_ranges_ = EvenPartition(n_block_count(), std::min(tasks_per_block, n_block_count()));
    is_input_shared_ = n_ranges_.part_count() > 1 &&
                       weight_.panel_count() < n_ranges_.part_count() * kMinPanelsForPrivateInput;
    should_prefetch_input_ =
        is_input_shared_ ||
        point_count_ * transformed_point_stride() * int{sizeof(float)} > kMaxCachedBytes;
  }

  int64_t n_block_count() const { return ceil_div(weight_.panel_count(), block_panels_); }
  // Pads to an odd number of cache lines, so that consecutive points map to different cache sets.
  static int64_t pad_point_stride(int64_t size) { return round_up_to_panel(size) | kPanelWidth; }
  int64_t transformed_point_stride() const {
    return pad_point_stride(tile_blocks_.size(0) * row_length_);
  }
  int64_t acc_row_stride() const { return block_panels_ * kPanelWidth; }
  int64_t acc_point_stride() const {
    return pad_point_stride(tile_blocks_.size(0) * acc_row_stride());
  }
  // One transformed tile, before quantization.
  int64_t staging_size() const {
    return quantized_kernels_ ? point_count_ * pad_point_stride(input_.channels) : 0;
  }

  void transform_input_tile(int64_t block, int64_t index, float* transformed,
                            float* staging) const {
    const NhwcSizes& sizes = input_.sizes;
    const auto origin = tiling_.get_origin(tile_blocks_.begin(block) + index);
    const int input_tile_size = kWinogradTileSizes[variant_] + 2;
    WinogradInputArgs args;
    for (int i = 0; i < input_tile_size; ++i) {
      const int64_t y = origin.y + i * tiling_.height_axis.dilation - sizes.pad_top;
      for (int j = 0; j < input_tile_size; ++j) {
        const int64_t x = origin.x + j * tiling_.width_axis.dilation - sizes.pad_left;
        const bool is_inside = y >= 0 && y < sizes.height && x >= 0 && x < sizes.width;
        args.pixels[i * input_tile_size + j] =
            is_inside ? input_.get_row(origin.batch_index, y) + x * input_.pixel_stride : zeros_;
      }
    }
    float* const dst = transformed + index * row_length_;
    args.channels = input_.channels;
    args.transformed = quantized_kernels_ ? staging : dst;
    args.point_stride =
        quantized_kernels_ ? pad_point_stride(args.channels) : transformed_point_stride();
    transforms_.transform_input(args);
    if (quantized_kernels_) {
      quantized_kernels_->quantize_rows({staging, args.point_stride, point_count_, args.channels,
                                         smoothing_scales_, dst, transformed_point_stride()});
    }
  }

  // The weights of consecutive panels at one point.
  struct WeightBlock {
    int64_t panel, point;
  };
  const char* get_weight_ptr(WeightBlock weight_block) const {
    return static_cast<const char*>(weight_.data) + weight_block.panel * weight_.panel_bytes() +
           weight_block.point * k_size_ * weight_.k_stride_bytes();
  }
  const float* get_scales_ptr(WeightBlock weight_block) const {
    return weight_.scales.data + weight_block.panel * weight_.scale_stride() +
           weight_block.point * quantized_kernels_->count_blocks(k_size_) * kPanelWidth;
  }

  void run_gemms(int64_t block, int64_t first, const float* transformed, float* acc) const {
    const BaseKernels& kernels = resources_.kernels;
    const EvenPartition m_tiles(tile_blocks_.size(block),
                                ceil_div(tile_blocks_.size(block), kernels.mr));
    const int64_t end = std::min(first + block_panels_, weight_.panel_count());
    const int nr_panels = kernels.nr_panels[m_tiles.size(0)];
    const int64_t prefetch_count =
        should_prefetch_input_
            ? round_up_to_panel(ceil_div(transformed_point_stride(),
                                         m_tiles.part_count() * ceil_div(end - first, nr_panels)))
            : 0;
    GemmArgs args{};
    args.lda = row_length_;
    args.segment_count = 1;
    args.k_size = k_size_;
    args.panel_bytes = weight_.panel_bytes();
    args.b_scale_stride = weight_.scale_stride();
    args.ldc = acc_row_stride();
    args.prefetch = plan_shared_prefetch(weight_, nullptr, k_size_, m_tiles.part_count());
    for (int point = 0; point < point_count_; ++point) {
      const float* next_input =
          transformed + (point + 1) % point_count_ * transformed_point_stride();
      for (int64_t panel = first, panels; panel < end; panel += panels) {
        const int64_t group = panel / panels_per_group_;
        panels =
            std::min<int64_t>(nr_panels, std::min(end, (group + 1) * panels_per_group_) - panel);
        const WeightBlock next = panel + panels < end ? WeightBlock{panel + panels, point}
                                 : point + 1 < point_count_
                                     ? WeightBlock{first, point + 1}
                                     : WeightBlock{end % weight_.panel_count(), 0};
        args.prefetch.address = reinterpret_cast<uintptr_t>(get_weight_ptr(next));
        args.b = get_weight_ptr({panel, point});
        if (quantized_kernels_) {
          args.b_scales = get_scales_ptr({panel, point});
          prefetch_floats(get_scales_ptr(next),
                          quantized_kernels_->count_blocks(k_size_) * kPanelWidth);
        }
        args.a = transformed + point * transformed_point_stride() + group * k_size_;
        args.c = acc + point * acc_point_stride() + (panel - first) * kPanelWidth;
        for (int64_t tile = 0; tile < m_tiles.part_count(); ++tile, next_input += prefetch_count) {
          const int rows = m_tiles.size(tile);
          prefetch_floats(next_input, prefetch_count);
          (integer_gemms_ ? integer_gemms_->gemm[rows][panels]
                          : kernels.gemm[rows][panels][int(ElementType::kF32)])(args);
          advance_prefetch(args);
          args.a += rows * args.lda;
          args.c += rows * args.ldc;
        }
      }
    }
  }

  bool transform_output_block(int64_t block, int64_t panel, const float* acc) const {
    const NhwcSizes& sizes = input_.sizes;
    const int64_t column = panel * kPanelWidth, stride = epilogue_.output.stride;
    const int columns = std::min(acc_row_stride(), weight_.columns - column);
    const RegisterEpilogue register_epilogue =
        columns % kPanelWidth ? RegisterEpilogue{} : register_epilogue_;
    constexpr int64_t kStagingRowStride =
        kMaxWinogradTileSize * (kBlockPanels * kPanelWidth + kEpiloguePadding);
    alignas(kCacheLineBytes) float staging[kMaxWinogradTileSize * kStagingRowStride];

    WinogradOutputArgs args;
    args.point_stride = acc_point_stride();
    args.channels = round_up_to_panel(columns);
    args.scales = output_scales_ ? output_scales_ + column : nullptr;
    args.m_stride_x = tiling_.width_axis.dilation;
    args.m_stride_y = tiling_.height_axis.dilation * sizes.out_width;
    // apply_epilogue takes contiguous pixels, and overwrites the memory after them.
    const bool is_contiguous = args.m_stride_x == 1;
    args.dst_stride_x = register_epilogue.is_complete
                            ? args.m_stride_x * stride
                            : args.channels + (is_contiguous ? 0 : kEpiloguePadding);
    args.dst_stride_y =
        register_epilogue.is_complete ? args.m_stride_y * stride : kStagingRowStride;
    bool is_finite = true;
    for (int64_t index = 0; index < tile_blocks_.size(block); ++index) {
      const auto origin = tiling_.get_origin(tile_blocks_.begin(block) + index);
      const int64_t row =
          (origin.batch_index * sizes.out_height + origin.y) * sizes.out_width + origin.x;
      args.transformed = acc + index * acc_row_stride();
      args.valid_height = tiling_.height_axis.get_valid_size(origin.y);
      args.valid_width = tiling_.width_axis.get_valid_size(origin.x);
      args.epilogue = offset_addends(register_epilogue, row, column);
      args.dst = register_epilogue.is_complete
                     ? static_cast<float*>(epilogue_.output.data) + row * stride + column
                     : staging;
      is_finite &= transforms_.transform_output(args);
      if (register_epilogue.is_complete) continue;
      const int span = is_contiguous ? args.valid_width : 1;
      for (int y = 0; y < args.valid_height; ++y) {
        for (int x = 0; x < args.valid_width; x += span) {
          const Region region{row + y * args.m_stride_y + x * args.m_stride_x, column, span,
                              columns};
          resources_.kernels.apply_epilogue(
              epilogue_, register_epilogue.op_count, region,
              staging + y * args.dst_stride_y + x * args.dst_stride_x);
        }
      }
    }
    return is_finite;
  }

  const ConvResources& resources_;
  int variant_, point_count_;
  WinogradTiling tiling_;
  PackedWeight weight_;
  const QuantizedKernels* quantized_kernels_;  // if transformed inputs must be quantized
  const QuantizedKernels* integer_gemms_;      // null for float32
  const WinogradTransformKernels& transforms_;
  const float *smoothing_scales_, *output_scales_;
  int64_t k_size_, row_length_, panels_per_group_;
  const NhwcTensor& input_;
  const float* zeros_;
  const Epilogue& epilogue_;
  RegisterEpilogue register_epilogue_;
  EvenPartition tile_blocks_;  // partitions the tiles
  int64_t block_panels_;
  EvenPartition n_ranges_;      // partitions the N blocks, unless is_input_shared_
  bool is_input_shared_;        // all input transforms run first, then one task per N block
  bool should_prefetch_input_;  // the transformed input is not in this core's cache
};

}  // namespace

bool run_winograd_tiles(const RunContext& context, const ConvResources& resources,
                        const Window& window, const WinogradWeight& weight, const NhwcTensor& input,
                        const float* zeros, const Epilogue& epilogue) {
  return WinogradRunner(resources, window, weight, input, zeros, epilogue).run(context);
}

}  // namespace onnxopt::cpu
