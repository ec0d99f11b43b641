#include "cuda/launcher/attention.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/launcher/factories.h"
#include "cuda/launcher/row_map.h"

namespace onnxopt::cuda {
namespace {

// Split-KV must save more than the second launch costs.
constexpr int64_t kMinBlocksPerSplit = 2, kMinSavedBlocks = 4, kMaxSplits = 32;
constexpr int kSplitsPerSm = 2;
constexpr float kUnderflowGap = 100;  // exp(-100) is below the smallest normal float32

ScoreTensor make_score_tensor(const ScoreOperand& operand, size_t value_bytes) {
  const bool has_aligned_pairs =
      operand.key_stride == 1 &&
      reinterpret_cast<uintptr_t>(operand.data) % (2 * value_bytes) == 0 &&
      (operand.batch_stride | operand.head_stride | operand.query_stride) % 2 == 0;
  return {operand.data,         operand.batch_stride,        operand.head_stride,
          operand.query_stride, int32_t(operand.key_stride), has_aligned_pairs};
}

class CudaAttention : public Kernel<AttentionCall> {
 public:
  CudaAttention(const AttentionSpec& spec, const NodeInfo& node)
      : attention_(spec, spec.signature, node) {}

  void run(const RunContext& context, const AttentionCall& call) const override {
    KernelLauncher launcher(attention_.program(), context);
    attention_.launch(launcher, call);
  }

 private:
  const AttentionLauncher attention_;
};

}  // namespace

AttentionLauncher::AttentionLauncher(const AttentionSpec& spec, const std::string& signature,
                                     const NodeInfo& node)
    : spec_(spec),
      program_(signature, node, spec.output_type == ElementType::kF32),
      mask_bytes_(program_.plan().settings.get("mask_bytes", 1, 8)),
      configs_(program_.plan().kernels.size()) {
  for (const auto* routes : {&program_.plan().routes, &program_.plan().routes_3xtf32}) {
    for (const Route& route : *routes) configs_[route.kernel] = read_config(route.kernel);
  }
  if (spec.is_disentangled) bias_kernels_ = find_helper_kernels("onnxopt_attention_bias");
  static_arguments_.key_value_heads = spec.key_value_heads;
  static_arguments_.group_size = spec.heads / spec.key_value_heads;
  static_arguments_.group_shift = std::bit_width(static_arguments_.group_size - 1u);
  static_arguments_.group_multiplier =
      ceil_div(int64_t{1} << (31 + static_arguments_.group_shift), static_arguments_.group_size);
  static_arguments_.scale = spec.softcap ? spec.softcap : spec.scale;
  static_arguments_.tanh_scale = spec.softcap ? spec.scale / spec.softcap : 0;
  static_arguments_.fill = spec.fill;
  static_arguments_.weight_fill = spec.weight_fill;
  static_arguments_.zeros_nan_rows = spec.zeros_nan_rows && !spec.zeros_only_masked_rows;

  // An assumed upper bound on the score of a skipped key.
  const bool uses_fill =
      spec.causal != Causality::kNone || spec.sliding_window || spec.mask == MaskKind::kKeys;
  float max_skipped_score = uses_fill ? std::max(spec.fill, spec.fill / 2) : kMaxSkippableFill / 2;
  if (spec.mask == MaskKind::kKeyWeights) {
    max_skipped_score = std::max(max_skipped_score, kMaxSkippableFill / 2);
  }
  static_arguments_.skip_threshold = max_skipped_score + kUnderflowGap;
  static_arguments_.can_skip_blocks = uses_fill
                                          ? spec.fill_replaces || spec.fill <= kMaxSkippableFill
                                          : spec.weight_fill <= kMaxSkippableFill;
}

AttentionLauncher::TileConfig AttentionLauncher::read_config(size_t kernel) const {
  const Settings& settings = program_.plan().kernels[kernel].settings;
  return {settings.get("rows", 1, 1024), settings.get("keys", 1, 1024),
          settings.get("partial_bytes", 0, 1 << 20)};
}

AttentionLauncher::HelperKernels AttentionLauncher::find_helper_kernels(
    const std::string& name) const {
  const Plan& plan = program_.plan();
  const size_t index = require_kernel(plan, name);
  const size_t index_3xtf32 =
      plan.routes_3xtf32.empty() ? index : require_kernel(plan, name + "_exact");
  return {{{index, read_config(index)}, {index_3xtf32, read_config(index_3xtf32)}}};
}

void AttentionLauncher::launch(KernelLauncher& launcher, const AttentionCall& call,
                               const CacheRows& cache_rows) const {
  const size_t kernel = select_kernel(launcher, call);
  const TileConfig& config = configs_[kernel];
  Staging& staging = launcher.staging();
  AttentionArguments arguments = make_arguments(staging, call, config);
  arguments.key = stage_heads(staging, call.key, call.batch, spec_.key_value_heads, call.keys);
  arguments.value = stage_heads(staging, call.value, call.batch, spec_.key_value_heads, call.keys);
  arguments.cache_rows = cache_rows;
  if (call.row_map) bind_row_map(*call.row_map, arguments);
  if (spec_.is_disentangled) arguments.bias = launch_disentangled_bias(launcher, call, arguments);

  const int64_t tiles = count_tiles(call, config);
  const int64_t blocks = std::max<int64_t>(1, ceil_div(estimate_visible_keys(call), config.keys));
  arguments.blocks_per_split = config.partial_bytes ? get_blocks_per_split(tiles, blocks) : blocks;
  arguments.split_count = ceil_div(blocks, arguments.blocks_per_split);
  if (arguments.split_count > 1) {
    arguments.partials =
        staging.allocate_workspace(tiles * arguments.split_count * config.partial_bytes);
  }

  launcher.launch(kernel, tiles * arguments.split_count, &arguments);
  if (arguments.split_count > 1) {
    arguments.splits_to_combine = std::exchange(arguments.split_count, 1);
    arguments.blocks_per_split = 0;
    launcher.launch(kernel, tiles, &arguments);
  }
  copy_output_back(staging, call, arguments);
}

ScoreTensor AttentionLauncher::launch_disentangled_bias(KernelLauncher& launcher,
                                                        const AttentionCall& call,
                                                        const AttentionArguments& attention) const {
  const auto& [kernel, config] = bias_kernels_[uses_3xtf32(launcher)];
  const PositionTables& tables = call.position_tables;
  const int64_t side_tiles = ceil_div(call.keys, config.rows), side = side_tiles * config.rows;
  const int element_bytes = get_element_size(spec_.output_type);
  const void* const bias = launcher.staging().allocate_workspace(
      count_bytes({call.batch, spec_.heads, side, side}, element_bytes));
  DisentangledBiasArguments arguments{};
  static_cast<AttentionArguments&>(arguments) = attention;
  arguments.bias =
      make_score_tensor({bias, spec_.heads * side * side, side * side, side, 1}, element_bytes);
  arguments.row_tiles = side_tiles;
  arguments.tables = stage_heads(launcher.staging(), tables.rows, 2, spec_.heads, tables.row_count);
  arguments.indices = tables.indices;
  arguments.table_rows = tables.row_count;
  arguments.max_distance = tables.max_distance;
  arguments.position_scale = spec_.scale;
  launcher.launch(kernel, call.batch * spec_.heads * side_tiles * side_tiles, &arguments);
  return arguments.bias;
}

int64_t AttentionLauncher::count_tiles(const AttentionCall& call, const TileConfig& config) const {
  return call.batch * spec_.key_value_heads * ceil_div(count_rows(call), config.rows);
}

AttentionArguments AttentionLauncher::make_arguments(Staging& staging, const AttentionCall& call,
                                                     const TileConfig& config) const {
  const int64_t rows = count_rows(call), tiles = count_tiles(call, config);
  require(std::max({rows, call.keys, tiles}) <= kAttentionIndexLimit, "query rows=", rows,
          ", keys=", call.keys, " and tiles=", tiles, " must each be at most ",
          kAttentionIndexLimit, " on CUDA; use a smaller batch");
  AttentionArguments arguments = static_arguments_;
  arguments.rows = rows;
  arguments.row_tiles = ceil_div(rows, config.rows);
  arguments.keys = call.keys;
  arguments.causal_shift = call.causal_shift;
  arguments.sliding_window = call.sliding_window;
  arguments.zeros_masked_rows = spec_.zeros_nan_rows || call.keys == 0;
  arguments.query = stage_heads(staging, call.query, call.batch, spec_.heads, call.queries);
  const Matrix output = get_extent(call.output, call.batch, spec_.heads, call.queries);
  arguments.output = make_head_tensor(
      static_cast<char*>(staging.stage_output(call.output.data, output)), call.output);
  arguments.bias = make_score_tensor(call.bias, get_element_size(spec_.output_type));
  arguments.mask = make_score_tensor(call.mask, mask_bytes_);
  return arguments;
}

void AttentionLauncher::copy_output_back(const Staging& staging, const AttentionCall& call,
                                         const AttentionArguments& arguments) const {
  staging.copy_back(arguments.output.data, call.output.data,
                    get_extent(call.output, call.batch, spec_.heads, call.queries));
}

void AttentionLauncher::bind_row_map(const RowMap& map, AttentionArguments& arguments) const {
  require(spec_.mask == MaskKind::kKeys || spec_.mask == MaskKind::kKeyWeights,
          "a packed node needs a key mask, but has mask=", spec_.mask);
  arguments.row_map = get_pointers(map);
  arguments.query.batch_stride = arguments.key.batch_stride = 0;
  arguments.value.batch_stride = arguments.output.batch_stride = 0;
}

// Returns the route for the query count, unless a head's rows fit in a smaller tile.
size_t AttentionLauncher::select_kernel(const KernelLauncher& launcher,
                                        const AttentionCall& call) const {
  size_t selected = launcher.select_kernel(call.batch * spec_.heads * call.queries);
  for (const Route& route : launcher.routes()) {
    const int64_t block_m = configs_[route.kernel].rows;
    if (count_rows(call) <= block_m && block_m < configs_[selected].rows) selected = route.kernel;
  }
  return selected;
}

// Exact without a sliding window. With one, it decides only the number of splits.
int64_t AttentionLauncher::estimate_visible_keys(const AttentionCall& call) const {
  if (!spec_.sliding_window) return call.keys;
  const int side_count = spec_.causal == Causality::kNone ? 2 : 1;
  return std::min(call.keys, call.queries + side_count * call.sliding_window);
}

int64_t AttentionLauncher::get_blocks_per_split(int64_t tiles, int64_t blocks) const {
  const int64_t max_splits = program_.device().sm_count() * kSplitsPerSm / tiles;
  const int64_t blocks_per_split = std::max(
      kMinBlocksPerSplit, ceil_div(blocks, std::clamp<int64_t>(max_splits, 1, kMaxSplits)));
  return blocks - blocks_per_split >= kMinSavedBlocks ? blocks_per_split : blocks;
}

HeadTensor<const char> AttentionLauncher::stage_heads(Staging& staging,
                                                      const HeadsView<const void>& heads,
                                                      int64_t batch, int64_t head_count,
                                                      int64_t length) const {
  if (length == 0) return {};
  const void* data =
      staging.stage_input({heads.data, std::nullopt}, get_extent(heads, batch, head_count, length));
  return make_head_tensor(static_cast<const char*>(data), heads);
}

}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::AttentionSpec> onnxopt::make_cuda_kernel(const AttentionSpec& spec,
                                                                     const NodeInfo& node) {
  return std::make_unique<cuda::CudaAttention>(spec, node);
}
