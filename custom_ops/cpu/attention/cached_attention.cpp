// CachedAttention on the CPU: writes the present, and then runs Attention on it.
#include <cstring>

#include "cpu/attention/attention.h"
#include "cpu/attention/row_rotator.h"
#include "cpu/factories.h"
#include "cpu/row_workspace.h"

namespace onnxopt::cpu {
namespace {

class CpuCachedAttention : public Kernel<CachedAttentionCall> {
 public:
  CpuCachedAttention(const CachedAttentionSpec& spec, const NodeInfo& node)
      : spec_(spec),
        attention_(spec.attention, node),
        kernels_(select_base_kernels()),
        arena_(node.get_arena()),
        row_bytes_(spec.head_size * get_element_size(spec.output_type)) {}

  void run(const RunContext& context, const CachedAttentionCall& call) const override {
    call.require_valid_aliasing();
    if (spec_.cache == CacheKind::kLengths) validate_last_indices(call);
    copy_past(context, call);
    const bool rotates_queries = spec_.rotary_size && call.attention;
    const int64_t token_count = call.batch * call.length, width = spec_.heads * spec_.head_size;
    RowWorkspace rotated(context, arena_, rotates_queries ? token_count * width : 0);
    parallel_for_ranges(
        context, token_count, ceil_div(kElementsPerTask, width), [&](int64_t begin, int64_t end) {
          append_tokens(context, call, begin, end, rotates_queries ? rotated.data() : nullptr);
        });
    if (!call.attention) return;

    AttentionCall attention = *call.attention;
    if (rotates_queries) {
      attention.query = {rotated.data(), attention.query.batch_stride ? call.length * width : 0,
                         spec_.head_size, attention.query.row_stride ? width : 0};
    }
    if (spec_.cache != CacheKind::kLengths) return attention_.run(context, attention);
    std::vector<AttentionCall> sequences;
    for (int64_t sequence = 0; sequence < call.batch; ++sequence) {
      AttentionCall& slice = sequences.emplace_back(attention);
      slice.batch = 1;
      slice.keys = std::min<int64_t>(call.last_indices[sequence] + int64_t{1},
                                     get_first_new_row(call, sequence) + call.length);
      slice.causal_shift = get_first_new_row(call, sequence);
      slice.clamps_diagonal = true;
      slice.query.data = get_row(attention.query, sequence, 0, 0);
      slice.key.data = get_row(attention.key, sequence, 0, 0);
      slice.value.data = get_row(attention.value, sequence, 0, 0);
      slice.output.data = get_row(attention.output, sequence, 0, 0);
    }
    attention_.run_calls(context, sequences);
  }

 private:
  static int64_t get_first_new_row(const CachedAttentionCall& call, int64_t sequence) {
    if (!call.new_rows_end_at_last_index) return call.first_new_row;
    return call.last_indices[sequence] + int64_t{1} - call.length;
  }

  template <class Data>
  Data* get_row(const HeadsView<Data>& heads, int64_t sequence, int64_t head, int64_t row) const {
    return get_element_ptr(
        heads.data, spec_.output_type,
        sequence * heads.batch_stride + head * heads.head_stride + row * heads.row_stride);
  }

  void validate_last_indices(const CachedAttentionCall& call) const {
    for (int64_t sequence = 0; sequence < call.batch; ++sequence) {
      const int64_t index = call.last_indices[sequence], first = get_first_new_row(call, sequence);
      require(0 <= index && index < call.present_rows && 0 <= first && first <= call.past_rows,
              "sequence ", sequence, " has ", index + 1, " tokens, which does not fit ",
              call.length, " new tokens, a past of ", call.past_rows, " rows and a present of ",
              call.present_rows);
      require(!spec_.rotary_size || first + call.length <= call.cos.row_count, "sequence ",
              sequence, " has ", first + call.length, " tokens, but cos and sin have only ",
              call.cos.row_count, " positions");
    }
  }

  // Also zeroes the rows after the new ones.
  void copy_past(const RunContext& context, const CachedAttentionCall& call) const {
    if (call.key.is_in_place() && call.value.is_in_place()) return;
    const int64_t heads = spec_.key_value_heads;
    const auto copy_heads = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const CacheTensors& cache = index % 2 ? call.value : call.key;
        if (cache.is_in_place()) continue;
        const int64_t sequence = index / 2 / heads, head = index / 2 % heads;
        const int64_t rows = get_first_new_row(call, sequence), used_rows = rows + call.length;
        if (rows) {
          std::memcpy(get_row(cache.present, sequence, head, 0),
                      get_row(cache.past, sequence, head, 0), rows * row_bytes_);
        }
        std::memset(get_row(cache.present, sequence, head, used_rows), 0,
                    (call.present_rows - used_rows) * row_bytes_);
      }
    };
    if (call.present_rows == 0) return;
    parallel_for_ranges(context, 2 * call.batch * heads,
                        ceil_div(kElementsPerTask, call.present_rows * spec_.head_size),
                        copy_heads);
  }

  void append_tokens(const RunContext& context, const CachedAttentionCall& call, int64_t begin,
                     int64_t end, void* rotated_queries) const {
    const int64_t width = spec_.heads * spec_.head_size;
    std::optional<RowRotator> query_rotator, key_rotator;
    if (spec_.rotary_size) {
      query_rotator.emplace(spec_.query_rotation, kernels_, call.scale, context, arena_);
      key_rotator.emplace(spec_.key_rotation, kernels_, call.scale ? call.scale + width : nullptr,
                          context, arena_);
    }
    for (int64_t token = begin; token < end; ++token) {
      const int64_t sequence = token / call.length, position = token % call.length;
      const int64_t row = get_first_new_row(call, sequence) + position;
      const auto copy_heads = [&](const CacheTensors& cache) {
        for (int64_t head = 0; head < spec_.key_value_heads; ++head) {
          std::memcpy(get_row(cache.present, sequence, head, row),
                      get_row(cache.new_rows, sequence, head, position), row_bytes_);
        }
      };
      copy_heads(call.value);
      if (!key_rotator) {
        copy_heads(call.key);
        continue;
      }
      const auto get_table_row = [&](const RotaryOperand& table) {
        const int64_t table_row = spec_.cache == CacheKind::kLengths ? row : position;
        return get_element_ptr(table.data, spec_.table_type, table.get_index(sequence, table_row));
      };
      const void *cos = get_table_row(call.cos), *sin = get_table_row(call.sin);
      key_rotator->rotate(get_row(call.key.new_rows, sequence, 0, position), cos, sin,
                          get_row(call.key.present, sequence, 0, row),
                          call.key.present.head_stride);
      if (!rotated_queries) continue;
      query_rotator->rotate(get_row(call.attention->query, sequence, 0, position), cos, sin,
                            get_element_ptr(rotated_queries, spec_.output_type, token * width),
                            spec_.head_size);
    }
  }

  const CachedAttentionSpec spec_;
  const CpuAttention attention_;
  const BaseKernels& kernels_;
  Arena arena_;
  const int64_t row_bytes_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::CachedAttentionSpec> onnxopt::make_cpu_kernel(
    const CachedAttentionSpec& spec, const NodeInfo& node) {
  return std::make_unique<cpu::CpuCachedAttention>(spec, node);
}
