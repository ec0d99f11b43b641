// Attention on CUDA: one launch, plus one that combines the partials under split-KV, and one that
// computes the bias of disentangled attention.
#pragma once

#include <array>

#include "cuda/kernels/attention/arguments.h"
#include "cuda/launcher/program.h"
#include "library/ops/attention.h"

namespace onnxopt::cuda {

// On rows, keys and blocks, with headroom for int32 sums.
inline constexpr int64_t kAttentionIndexLimit = 1 << 30;

class AttentionLauncher {
 public:
  struct TileConfig {
    int64_t rows, keys;
    int64_t partial_bytes;  // zero unless the kernel supports split-KV
  };

  // A kernel on no route.
  struct HelperKernel {
    size_t index;
    TileConfig config;
  };
  using HelperKernels = std::array<HelperKernel, 2>;  // indexed by `uses_3xtf32`

  // `signature` names the plan: that of `spec`, or of a CachedAttention.
  AttentionLauncher(const AttentionSpec& spec, const std::string& signature, const NodeInfo& node);

  const Program& program() const { return program_; }
  HelperKernels find_helper_kernels(const std::string& name) const;
  bool uses_3xtf32(const KernelLauncher& launcher) const {
    return &launcher.routes() == &program_.plan().routes_3xtf32;
  }

  void launch(KernelLauncher& launcher, const AttentionCall& call,
              const CacheRows& cache_rows = {}) const;

  int64_t count_tiles(const AttentionCall& call, const TileConfig& config) const;
  // Stages the query and the output. The caller sets the key, the value and the splits.
  AttentionArguments make_arguments(Staging& staging, const AttentionCall& call,
                                    const TileConfig& config) const;
  void copy_output_back(const Staging& staging, const AttentionCall& call,
                        const AttentionArguments& arguments) const;

  // The memory span from the tensor's first element to its last, as one row.
  template <class Data>
  Matrix get_extent(const HeadsView<Data>& heads, int64_t batch, int64_t head_count,
                    int64_t length) const {
    const int64_t last_row = (batch - 1) * heads.batch_stride +
                             (head_count - 1) * heads.head_stride + (length - 1) * heads.row_stride;
    return {1, last_row + spec_.head_size, spec_.output_type};
  }

  template <class Byte, class Data>
  HeadTensor<Byte> make_head_tensor(Byte* data, const HeadsView<Data>& heads) const {
    const int64_t element_bytes = get_element_size(spec_.output_type);
    return {data, heads.batch_stride * element_bytes, heads.head_stride * element_bytes,
            heads.row_stride * element_bytes};
  }

  HeadTensor<const char> stage_heads(Staging& staging, const HeadsView<const void>& heads,
                                     int64_t batch, int64_t head_count, int64_t length) const;

 private:
  int64_t count_rows(const AttentionCall& call) const {
    return call.queries * static_arguments_.group_size;
  }
  TileConfig read_config(size_t kernel) const;
  ScoreTensor launch_disentangled_bias(KernelLauncher& launcher, const AttentionCall& call,
                                       const AttentionArguments& attention) const;
  void bind_row_map(const RowMap& map, AttentionArguments& arguments) const;
  size_t select_kernel(const KernelLauncher& launcher, const AttentionCall& call) const;
  int64_t estimate_visible_keys(const AttentionCall& call) const;
  int64_t get_blocks_per_split(int64_t tiles, int64_t blocks) const;

  const AttentionSpec spec_;
  const Program program_;
  const int mask_bytes_;
  std::vector<TileConfig> configs_;  // indexed like the plan's kernels; set for those on a route
  HelperKernels bias_kernels_{};
  AttentionArguments static_arguments_{};
};

}  // namespace onnxopt::cuda
