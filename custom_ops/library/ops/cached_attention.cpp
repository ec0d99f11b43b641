#include "library/ops/cached_attention.h"

namespace onnxopt {
namespace {

RotarySpec make_rotation(const CachedAttentionSpec& spec, int64_t heads, int64_t offset) {
  RotarySpec rotation{};
  rotation.input_type = rotation.output_type = spec.output_type;
  rotation.table_type = spec.table_type;
  rotation.heads = heads;
  rotation.head_size = spec.head_size;
  rotation.rotary_size = spec.rotary_size;
  rotation.offset = offset;
  rotation.is_interleaved = spec.is_interleaved;
  rotation.has_half_tables = spec.has_half_tables;
  rotation.has_norm = spec.has_norm;
  rotation.epsilon = spec.epsilon;
  rotation.validate_attributes();
  return rotation;
}

// Sets the sizes of a cache that grows by concatenation, and returns its number of keys.
int64_t plan_concat(const CachedAttentionSpec& spec, const RunContext& context,
                    CachedAttentionCall& call) {
  call.first_new_row = call.past_rows;
  call.present_rows = call.past_rows + call.length;
  if (spec.cache != CacheKind::kConcatOrShared) return call.present_rows;

  // Only a mask that the unfused graph rejects selects the shared buffer.
  const Shape mask = context.get_input(spec.past_key_input() - 1).shape;
  if (mask.size() != 2 || mask[0] != call.batch || call.batch == 0 || call.length == 0 ||
      mask[1] >= call.present_rows || (mask[1] == 1 && spec.mask_indexing != MaskIndexing::kFlat)) {
    return call.present_rows;
  }
  require(call.length <= mask[1] && mask[1] <= call.past_rows, "the mask has ", mask[1],
          " columns, but must have ", call.present_rows, " (", call.past_rows, " past and ",
          call.length, " new tokens), or between ", call.length, " and ", call.past_rows,
          " where past and present are one buffer");
  call.requires_in_place = true;
  call.first_new_row = mask[1] - call.length;
  call.present_rows = call.past_rows;
  return mask[1];
}

// The same for CacheKind::kLengths, where the result is an upper bound.
int64_t plan_lengths(const CachedAttentionSpec& spec, const RunContext& context,
                     CachedAttentionCall& call) {
  const Tensor last_indices =
      context.get_input(spec.past_key_input() + 2, IndexType::kI32, "the last indices");
  require_shape(count_elements(last_indices.shape) == call.batch, last_indices, "the last indices",
                "[batch=", call.batch, "]");
  const Tensor reference = context.get_input(spec.past_key_input() + 3);
  require_shape(!reference.shape.empty() && reference.shape.back() >= call.length, reference,
                "the reference", "[..., total], where total is at least length=", call.length);
  const int64_t total = reference.shape.back();
  call.last_indices = static_cast<const int32_t*>(last_indices.data);
  call.first_new_row = total - call.length;
  call.new_rows_end_at_last_index = total != call.length;
  call.present_rows = std::max(total, call.past_rows);
  return call.present_rows;
}

// Moves the diagonal by the difference of the two pasts. The unfused graph would broadcast one key.
void apply_past_reference(const CachedAttentionSpec& spec, const RunContext& context,
                          CachedAttentionCall& call) {
  const Tensor reference = context.get_input(spec.past_reference_input());
  require_shape(reference.shape.size() == 4, reference, "the reference",
                "[batch, heads, rows, head_size]");
  const int64_t surplus_rows = reference.shape[2] - call.past_rows;
  require(surplus_rows == 0 || std::min(reference.shape[2], call.past_rows) + call.length > 1,
          "the past has ", call.past_rows, " rows, but the past that sizes the mask has ",
          reference.shape[2], "; give every layer a cache of the same length");
  if (!call.attention || spec.causal != Causality::kBottomRight) return;
  const bool is_disabled = spec.causal_uses_mask_columns && call.attention->mask.key_stride == 0;
  if (!is_disabled) call.attention->causal_shift += surplus_rows;
}

void bind_rotation(const CachedAttentionSpec& spec, const RunContext& context,
                   CachedAttentionCall& call) {
  const int64_t width = spec.key_rotation.table_width();
  const auto bind_table = [&](size_t index, const char* name) -> RotaryOperand {
    const Tensor table = context.get_input(index, spec.table_type, name);
    const Shape& shape = table.shape;
    if (spec.cache == CacheKind::kLengths) {
      require_shape(
          shape.size() == 2 && shape[0] >= std::max<int64_t>(call.length, 1) && shape[1] == width,
          table, name, "[at least ", call.length, " positions, ", width, "]");
      return {table.data, 0, width, shape[0], width};
    }
    require_shape(shape.size() == 3 && (shape[0] == 1 || shape[0] == call.batch) &&
                      (shape[1] == 1 || shape[1] == call.length) && shape[2] == width,
                  table, name, "[", call.batch, " or 1, ", call.length, " or 1, ", width, "]");
    return make_rotary_operand(table);
  };
  call.cos = bind_table(spec.cos_input(), "cos");
  call.sin = bind_table(spec.cos_input() + 1, "sin");
  if (!spec.has_norm) return;
  const Tensor scale = context.get_input(spec.cos_input() + 2, ElementType::kF32, "the scale");
  const Shape expected{spec.heads + spec.key_value_heads, spec.head_size};
  require_shape(scale.shape == expected, scale, "the scale", expected);
  call.scale = static_cast<const float*>(scale.data);
}

}  // namespace

void CachedAttentionCall::require_valid_aliasing() const {
  if (batch == 0 || past_rows == 0) return;
  require(!requires_in_place || (key.is_in_place() && value.is_in_place()), "the mask has ",
          first_new_row + length, " columns, but must have ", past_rows + length, " (", past_rows,
          " past and ", length, " new tokens) unless past and present are bound to one buffer");
  require(past_rows == present_rows || !(key.is_in_place() || value.is_in_place()),
          "past and present are bound to one buffer, but have ", past_rows, " and ", present_rows,
          " rows; bind both with the buffer's capacity, or use two buffers");
}

size_t CachedAttentionSpec::get_cache_axis(size_t index) const {
  if (index == past_key_input() || index == past_key_input() + 1) return 2;
  if (has_past_reference && index == past_reference_input()) return 2;
  const bool is_reference = cache == CacheKind::kLengths && index == past_key_input() + 3;
  return is_reference || (kBiasInput <= index && index < past_key_input());
}

void CachedAttentionSpec::validate(const NodeInfo& node) {
  require(cache != CacheKind::kConcatOrShared || mask == MaskKind::kKeys ||
              mask == MaskKind::kKeyWeights,
          "cache=", cache, " needs a key mask, but mask=", mask);
  require(cache != CacheKind::kLengths ||
              (causal == Causality::kBottomRight && mask == MaskKind::kNone && !has_bias),
          "cache=", cache, " needs causal=", Causality::kBottomRight, ", with no mask or bias");
  require(rotary_size || !has_norm, "has_norm needs a rotary_size");
  require(cache != CacheKind::kLengths || !has_past_reference, "cache=", cache,
          " excludes has_past_reference");
  require(!is_disentangled && !masks_queries, "a cache excludes is_disentangled and masks_queries");
  node.require_input_count(past_reference_input() + has_past_reference);
  node.resolve_input_type(kTypeInput, output_type);

  attention.read_attributes(node);
  attention.validate_attributes();
  attention.output_type = output_type;
  attention.key_layout = attention.value_layout = HeadLayout::kSplit;
  if (!rotary_size) return;
  require(query_layout == HeadLayout::kMerged && key_layout == HeadLayout::kMerged,
          "rotary_size=", rotary_size, " needs merged queries and keys");
  node.resolve_input_type(cos_input(), table_type);
  query_rotation = make_rotation(*this, heads, query_offset);
  key_rotation = make_rotation(*this, key_value_heads, key_offset);
}

void CachedAttentionSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  Call call{};
  const HeadGeometry cache_geometry{HeadLayout::kSplit, key_value_heads, head_size};
  const auto bind = [&](size_t index, const HeadGeometry& geometry, const char* name,
                        HeadsView<const void>& view) {
    const Tensor tensor = context.get_input(index, output_type, name);
    view = geometry.make_input_view(tensor, output_type, name);
    return Shape{tensor.shape[0], geometry.get_length(tensor.shape)};
  };
  const Shape new_sizes = bind(kKeyInput, {key_layout, key_value_heads, head_size, key_offset},
                               "the key", call.key.new_rows);
  const Shape value_sizes =
      bind(kValueInput, {value_layout, key_value_heads, head_size, value_offset}, "the value",
           call.value.new_rows);
  const auto bind_past = [&](size_t index, const char* name, HeadsView<const void>& view) {
    // As in onnxruntime's Concat, the other sizes of a past without rows do not matter.
    const Shape shape = context.get_input(index, output_type, name).shape;
    const bool has_no_rows = shape.size() == 4 && shape[2] == 0;
    return has_no_rows ? Shape{new_sizes[0], 0} : bind(index, cache_geometry, name, view);
  };
  const Shape past_sizes = bind_past(past_key_input(), "the past key", call.key.past);
  const Shape past_value_sizes = bind_past(past_key_input() + 1, "the past value", call.value.past);
  require(
      value_sizes == new_sizes && past_value_sizes == past_sizes && past_sizes[0] == new_sizes[0],
      "the key, value, past key and past value have batch sizes and lengths ", new_sizes, ", ",
      value_sizes, ", ", past_sizes, " and ", past_value_sizes, ", which do not match");
  if (rotary_size || cache == CacheKind::kLengths) {
    HeadsView<const void> query;
    const Shape query_sizes =
        bind(kQueryInput, {query_layout, heads, head_size, query_offset}, "the query", query);
    require(query_sizes == new_sizes, "the query has batch size and length ", query_sizes,
            ", but the key has ", new_sizes);
  }
  call.batch = new_sizes[0];
  call.length = new_sizes[1];
  call.past_rows = past_sizes[1];
  const int64_t keys = cache == CacheKind::kLengths ? plan_lengths(*this, context, call)
                                                    : plan_concat(*this, context, call);
  if (rotary_size) bind_rotation(*this, context, call);

  const Shape present_shape = cache_geometry.make_shape(call.batch, call.present_rows);
  count_elements(present_shape);  // so that no stride overflows
  const Tensor visible{nullptr, get_onnx_type(output_type),
                       cache_geometry.make_shape(call.batch, keys)};
  call.attention = attention.make_call(context, visible, visible);
  if (has_past_reference && !call.requires_in_place) apply_past_reference(*this, context, call);
  size_t output_index = 1;
  for (CacheTensors* tensors : {&call.key, &call.value}) {
    void* present = context.allocate_output(output_index++, present_shape);
    tensors->present = cache_geometry.make_view(present, present_shape);
    if (!call.attention) continue;
    HeadsView<const void>& view =
        tensors == &call.key ? call.attention->key : call.attention->value;
    const bool is_broadcast = call.batch != call.attention->batch;
    view = cache_geometry.make_view<const void>(present, present_shape);
    view.batch_stride *= !is_broadcast;
  }
  require(!context.get_row_map(), "a cache cannot be packed");
  if (call.attention || count_elements(present_shape)) kernel.run(context, call);
}

}  // namespace onnxopt
