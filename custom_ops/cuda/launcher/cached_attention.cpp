// CachedAttention on CUDA: one decode kernel for a few tokens, or else an append and Attention.
#include <algorithm>
#include <random>

#include "cuda/launcher/attention.h"
#include "cuda/launcher/factories.h"
#include "cuda/launcher/rotary.h"

namespace onnxopt::cuda {
namespace {

constexpr int64_t kMaxDecodeSplits = 64;  // SplitCounter counts to 255
constexpr int64_t kCopiedVectorsPerThread = 4, kMaxCopyBlocksPerSm = 16;

// See kernels/attention/split_counter.cuh.
uint64_t get_counter_tag() {
  static const uint64_t tag = [] {
    std::random_device device;
    return std::uniform_int_distribution<uint64_t>()(device) << 8;
  }();
  return tag;
}

class CudaCachedAttention : public Kernel<CachedAttentionCall> {
 public:
  CudaCachedAttention(const CachedAttentionSpec& spec, const NodeInfo& node)
      : spec_(spec),
        attention_(spec.attention, spec.signature, node),
        plan_(attention_.program().plan()),
        append_kernel_(require_kernel(plan_, "onnxopt_cache_append")),
        decode_kernels_(attention_.find_helper_kernels("onnxopt_attention_decode")),
        vector_length_(plan_.settings.get("vector_length", 2, kHeadAlignment)),
        max_decode_tokens_(plan_.settings.get("max_decode_tokens", 1, 16)),
        counter_tag_(get_counter_tag()) {}

  void run(const RunContext& context, const CachedAttentionCall& call) const override {
    call.require_valid_aliasing();
    require(call.present_rows <= kAttentionIndexLimit, "the present has ", call.present_rows,
            " rows, but must have at most ", kAttentionIndexLimit, " on CUDA");
    KernelLauncher launcher(attention_.program(), context);
    CachedAttentionArguments arguments = stage_cache(launcher.staging(), call);

    std::optional<AttentionCall> attention = call.attention;
    if (attention && spec_.cache == CacheKind::kLengths) {
      // These are estimates, which select the splits and the prefetches.
      attention->keys = call.first_new_row + call.length;
      attention->causal_shift = call.first_new_row;
    }
    if (attention && attention->batch == call.batch && attention->queries == call.length &&
        call.length <= max_decode_tokens_) {
      launch_decode(launcher, *attention, arguments);
    } else {
      launch_prefill(launcher, call, attention, arguments);
    }
    launcher.staging().copy_back(arguments.caches[0].present.data, call.key.present.data,
                                 get_present_extent(call));
    launcher.staging().copy_back(arguments.caches[1].present.data, call.value.present.data,
                                 get_present_extent(call));
  }

 private:
  Matrix get_present_extent(const CachedAttentionCall& call) const {
    return {1, call.batch * call.key.present.batch_stride, spec_.output_type};
  }

  CacheOperands stage_operands(Staging& staging, const CachedAttentionCall& call,
                               const CacheTensors& tensors) const {
    const auto stage = [&](const HeadsView<const void>& view, int64_t rows) {
      return attention_.stage_heads(staging, view, call.batch, spec_.key_value_heads, rows);
    };
    CacheOperands operands{.new_rows = stage(tensors.new_rows, call.length),
                           .past = stage(tensors.past, call.past_rows),
                           .present = {},
                           .is_in_place = call.past_rows > 0 && tensors.is_in_place()};
    void* const present =
        operands.is_in_place ? const_cast<char*>(operands.past.data)
                             : staging.stage_output(tensors.present.data, get_present_extent(call));
    operands.present = attention_.make_head_tensor(static_cast<char*>(present), tensors.present);
    return operands;
  }

  // Sets the arguments that both the decode and the append kernel read, except the query.
  CachedAttentionArguments stage_cache(Staging& staging, const CachedAttentionCall& call) const {
    CachedAttentionArguments arguments{};
    arguments.caches[0] = stage_operands(staging, call, call.key);
    arguments.caches[1] = stage_operands(staging, call, call.value);
    arguments.past_rows = call.past_rows;
    int64_t end_row = call.present_rows;
    if (spec_.rotary_size) {
      arguments.cos = stage_rotary_operand(staging, call.cos, spec_.table_type);
      arguments.sin = stage_rotary_operand(staging, call.sin, spec_.table_type);
      if (call.last_indices) end_row = std::min({end_row, call.cos.row_count, call.sin.row_count});
    }
    if (call.scale) {
      const Matrix scale{spec_.heads + spec_.key_value_heads, spec_.head_size, ElementType::kF32};
      arguments.norm_scale =
          static_cast<const float*>(staging.stage_input({call.scale, std::nullopt}, scale));
      arguments.epsilon = spec_.epsilon;
    }
    arguments.cache_rows = {
        .last_indices = call.last_indices,
        .length = int32_t(call.length),
        .first_new_row = int32_t(call.first_new_row),
        .present_rows = int32_t(call.present_rows),
        .max_first_new_row = int32_t(std::min(call.past_rows, end_row - call.length)),
        .new_rows_end_at_last_index = call.new_rows_end_at_last_index};
    return arguments;
  }

  // Only the arguments depend on the key count, so one CUDA graph serves a whole generation.
  void launch_decode(KernelLauncher& launcher, const AttentionCall& call,
                     CachedAttentionArguments& arguments) const {
    const auto& [kernel, config] = decode_kernels_[attention_.uses_3xtf32(launcher)];
    Staging& staging = launcher.staging();
    const CacheRows cache_rows = arguments.cache_rows;
    static_cast<AttentionArguments&>(arguments) = attention_.make_arguments(staging, call, config);
    arguments.cache_rows = cache_rows;
    arguments.key = arguments.caches[0].past;
    arguments.value = arguments.caches[1].past;
    arguments.can_skip_blocks &= arguments.caches[0].is_in_place && arguments.caches[1].is_in_place;

    const int64_t tiles = attention_.count_tiles(call, config);
    arguments.split_count =
        std::min(kMaxDecodeSplits, ceil_div(attention_.program().device().sm_count(), tiles));
    if (arguments.split_count > 1) {
      const int64_t partial_bytes = tiles * arguments.split_count * config.partial_bytes;
      auto* const workspace =
          static_cast<char*>(staging.allocate_workspace(partial_bytes + tiles * sizeof(uint64_t)));
      arguments.partials = workspace;
      arguments.counters = reinterpret_cast<uint64_t*>(workspace + partial_bytes);
      arguments.counter_tag = counter_tag_;
    }
    launcher.launch(kernel, tiles * arguments.split_count, &arguments);
    attention_.copy_output_back(staging, call, arguments);
  }

  void launch_prefill(KernelLauncher& launcher, const CachedAttentionCall& call,
                      std::optional<AttentionCall> attention,
                      CachedAttentionArguments& arguments) const {
    const bool rotates_queries = attention && spec_.rotary_size;
    if (rotates_queries) redirect_query(launcher.staging(), call, attention->query, arguments);
    arguments.key_value_heads = spec_.key_value_heads;
    arguments.group_size = spec_.heads / spec_.key_value_heads;

    const int64_t rows = call.length * (2 * spec_.key_value_heads + rotates_queries * spec_.heads);
    const int64_t vector_count = rows * (spec_.head_size / vector_length_);
    require(vector_count <= INT32_MAX, "length=", call.length, " gives ", vector_count,
            " vectors in each sequence, but CUDA allows at most ", INT32_MAX);
    arguments.token_blocks = ceil_div(vector_count, plan_.kernels[append_kernel_].threads);
    arguments.blocks_per_sequence = arguments.token_blocks + count_copy_blocks(call, arguments);
    if (arguments.blocks_per_sequence) {
      launcher.launch(append_kernel_, call.batch * arguments.blocks_per_sequence, &arguments);
    }
    if (!attention) return;
    attention->key.data = arguments.caches[0].present.data;
    attention->value.data = arguments.caches[1].present.data;
    attention_.launch(launcher, *attention, arguments.cache_rows);
  }

  // Makes the append kernel read `query`, and points `query` to its result.
  void redirect_query(Staging& staging, const CachedAttentionCall& call,
                      HeadsView<const void>& query, CachedAttentionArguments& arguments) const {
    const int64_t width = spec_.heads * spec_.head_size;
    arguments.query = attention_.stage_heads(staging, query, call.batch, spec_.heads, call.length);
    void* const rotated = staging.allocate_workspace(call.batch * call.length * width *
                                                     get_element_size(spec_.output_type));
    query = {rotated, query.batch_stride ? call.length * width : 0, spec_.head_size,
             query.row_stride ? width : 0};
    arguments.rotated_query = attention_.make_head_tensor(static_cast<char*>(rotated), query);
  }

  // For one sequence: a multiple of the key-value heads.
  int64_t count_copy_blocks(const CachedAttentionCall& call,
                            const CachedAttentionArguments& arguments) const {
    if (arguments.caches[0].is_in_place && arguments.caches[1].is_in_place) return 0;
    // A sequence whose last index is invalid has no new rows.
    const int64_t rows = call.last_indices ? call.present_rows : call.past_rows;
    const int64_t bytes = rows * spec_.head_size * get_element_size(spec_.output_type);
    const int64_t block_bytes =
        plan_.kernels[append_kernel_].threads * kCopiedVectorsPerThread * kVectorBytes;
    const int64_t max_blocks =
        ceil_div(attention_.program().device().sm_count() * kMaxCopyBlocksPerSm,
                 call.batch * spec_.key_value_heads);
    return spec_.key_value_heads * std::min(ceil_div(bytes, block_bytes), max_blocks);
  }

  const CachedAttentionSpec spec_;
  const AttentionLauncher attention_;
  const Plan& plan_;
  const size_t append_kernel_;
  const AttentionLauncher::HelperKernels decode_kernels_;
  const int64_t vector_length_, max_decode_tokens_;
  const uint64_t counter_tag_;
};

}  // namespace
}  // namespace onnxopt::cuda

onnxopt::KernelPtr<onnxopt::CachedAttentionSpec> onnxopt::make_cuda_kernel(
    const CachedAttentionSpec& spec, const NodeInfo& node) {
  return std::make_unique<cuda::CudaCachedAttention>(spec, node);
}
