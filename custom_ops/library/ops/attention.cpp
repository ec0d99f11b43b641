#include "library/ops/attention.h"

#include <cmath>

namespace onnxopt {
namespace {

ScoreOperand broadcast_to_scores(const Tensor& tensor, const Shape& score_shape, const char* name) {
  constexpr char kExpected[] = "broadcastable to [batch, heads, queries, keys] = ";
  require_shape(tensor.shape.size() <= score_shape.size(), tensor, name, kExpected, score_shape);
  int64_t strides[4] = {}, dense_stride = 1;
  for (size_t from_end = 1; from_end <= tensor.shape.size(); ++from_end) {
    const int64_t size = tensor.shape[tensor.shape.size() - from_end];
    require_shape(size == 1 || size == score_shape[4 - from_end], tensor, name, kExpected,
                  score_shape);
    strides[4 - from_end] = size == 1 ? 0 : dense_stride;
    dense_stride *= size;
  }
  return {tensor.data, strides[0], strides[1], strides[2], strides[3]};
}

// `rows` is the query's batch size, which is positive.
int64_t get_key_mask_width(const Tensor& mask, MaskIndexing indexing, int64_t rows) {
  require_shape(mask.shape.size() == 2, mask, "the mask", "[batch, keys]");
  if (indexing != MaskIndexing::kReshaped) return mask.shape[1];
  const int64_t element_count = count_elements(mask.shape);
  require_shape(element_count % rows == 0, mask, "the mask", "divisible into ", rows, " rows");
  return element_count / rows;
}

ScoreOperand index_key_mask(const Tensor& mask, MaskIndexing indexing, int64_t query_batch,
                            int64_t keys) {
  const int64_t width = get_key_mask_width(mask, indexing, query_batch);
  const int64_t rows = indexing == MaskIndexing::kBroadcast ? mask.shape[0] : query_batch;
  const bool is_flat = indexing == MaskIndexing::kFlat;
  const int64_t key_stride = is_flat || width != 1, columns = key_stride ? keys : 1;
  const bool is_valid = (is_flat || columns <= width) &&
                        count_elements({rows - 1, width}) + columns <= count_elements(mask.shape);
  require_shape(is_valid || keys == 0, mask, "the mask", "[batch=", rows, ", keys=", keys, "]");
  return {mask.data, rows == 1 ? 0 : width, 0, 0, key_stride};
}

int64_t get_size_from_end(const Tensor& operand, size_t from_end) {
  return operand.shape.size() >= from_end ? operand.shape.end()[-from_end] : 1;
}

int64_t broadcast_sizes(std::initializer_list<int64_t> sizes) {
  Shape shape = {1};
  for (int64_t size : sizes) broadcast_with(shape, {size});
  return shape[0];
}

PositionTables read_position_tables(const AttentionSpec& spec, const RunContext& context) {
  const Tensor tables = context.get_input(spec.kTablesInput, spec.output_type, "the tables input");
  const Shape& shape = tables.shape;
  require_shape(shape.size() == 4 && shape[0] == 2 && shape[2] > 0 && shape[2] <= kMaxFeatures,
                tables, "the tables input", "[2, heads, rows, head_size], with 1 to ", kMaxFeatures,
                " rows");
  const Tensor indices =
      context.get_input(spec.kIndicesInput, IndexType::kI32, "the indices input");
  require_shape(indices.shape.size() == 2 && indices.shape[0] == 2 && indices.shape[1] % 2 == 1 &&
                    indices.shape[1] < kMaxFeatures,
                indices, "the indices input", "[2, 2 * max_distance + 1], with under ",
                kMaxFeatures, " columns");
  const HeadGeometry geometry{HeadLayout::kSplit, spec.heads, spec.head_size};
  return {geometry.make_input_view(tables, spec.output_type, "the tables input"), shape[2],
          static_cast<const int32_t*>(indices.data), indices.shape[1] / 2};
}

void require_aligned(const char* attribute, int64_t value) {
  require(value % kHeadAlignment == 0, attribute, "=", value, " is not a multiple of ",
          kHeadAlignment);
}

}  // namespace

HeadsView<const void> HeadGeometry::make_input_view(const Tensor& tensor, ElementType type,
                                                    const char* name) const {
  const Shape& shape = tensor.shape;
  if (is_merged()) {
    const int64_t min_width = offset + heads * head_size;
    require_shape(shape.size() == 3 && shape[2] >= min_width && shape[2] % kHeadAlignment == 0,
                  tensor, name, "[batch, length, width], where width is at least ", min_width,
                  " and a multiple of ", kHeadAlignment);
  } else {
    require_shape(shape.size() == 4 && shape[1] == heads && shape[3] == head_size, tensor, name,
                  "[batch, ", heads, ", length, ", head_size, "]");
  }
  const int64_t first = count_elements(shape) && is_merged() ? offset : 0;
  const void* data = static_cast<const char*>(tensor.data) + first * get_element_size(type);
  return make_view(data, shape);
}

void AttentionSpec::validate_attributes() const {
  require(heads % key_value_heads == 0, "heads=", heads,
          " is not divisible by key_value_heads=", key_value_heads);
  require(head_size <= kMaxHeadSize, "head_size=", head_size, " is over ", kMaxHeadSize);
  require_aligned("head_size", head_size);
  require_aligned("query_offset", query_offset);
  require_aligned("key_offset", key_offset);
  require_aligned("value_offset", value_offset);
  require(softcap >= 0 && std::isfinite(softcap), "softcap=", softcap,
          " is negative or not finite");
  require(!sliding_window || !causal_uses_mask_columns || causal == Causality::kNone,
          "with causal=", causal, ", sliding_window=", sliding_window,
          " excludes causal_uses_mask_columns");
  require(!is_disentangled || (heads == key_value_heads && !has_bias),
          "is_disentangled needs key_value_heads equal to heads, and excludes has_bias");
  require(
      !masks_queries || (mask == MaskKind::kKeys && fill_replaces && causal == Causality::kNone &&
                         !sliding_window),
      "masks_queries needs mask=keys and fill_replaces, and excludes causal and sliding_window");
  require(!keeps_query_batch || output_layout == HeadLayout::kMerged,
          "keeps_query_batch excludes output_layout=", output_layout);
}

void AttentionSpec::validate(const NodeInfo& node) {
  validate_attributes();
  node.require_input_count(mask_input() + (mask != MaskKind::kNone));
  node.resolve_input_type(kTypeInput, output_type);
}

void AttentionSpec::dispatch(const RunContext& context, const Kernel<Call>& kernel) const {
  const Tensor key = context.get_input(kKeyInput, output_type, "the key");
  const Tensor value = context.get_input(kValueInput, output_type, "the value");
  if (const std::optional<Call> call = make_call(context, key, value)) kernel.run(context, *call);
}

std::optional<AttentionCall> AttentionSpec::make_call(const RunContext& context, const Tensor& key,
                                                      const Tensor& value) const {
  const HeadGeometry query_geometry{query_layout, heads, head_size, query_offset};
  const HeadGeometry key_geometry{key_layout, key_value_heads, head_size, key_offset};
  const HeadGeometry value_geometry{value_layout, key_value_heads, head_size, value_offset};
  const HeadGeometry output_geometry{output_layout, heads, head_size};
  const Tensor query = context.get_input(kQueryInput, output_type, "the query");
  Call call{};
  call.query = query_geometry.make_input_view(query, output_type, "the query");
  call.key = key_geometry.make_input_view(key, output_type, "the key");
  call.value = value_geometry.make_input_view(value, output_type, "the value");

  const bool has_mask = mask != MaskKind::kNone, has_full_mask = mask == MaskKind::kFull;
  const Tensor bias = has_bias ? context.get_input(kBiasInput) : Tensor{};
  const Tensor mask_tensor = has_mask ? context.get_input(mask_input()) : Tensor{};
  const int64_t mask_batch = has_full_mask ? get_size_from_end(mask_tensor, 4)
                             : mask_indexing == MaskIndexing::kBroadcast
                                 ? get_size_from_end(mask_tensor, 2)
                                 : 1;
  call.batch = broadcast_sizes(
      {query.shape[0], key.shape[0], value.shape[0], get_size_from_end(bias, 4), mask_batch});
  call.query.batch_stride *= query.shape[0] == call.batch;
  call.key.batch_stride *= key.shape[0] == call.batch;
  call.value.batch_stride *= value.shape[0] == call.batch;

  const int64_t query_length = query_geometry.get_length(query.shape);
  const int64_t key_length = key_geometry.get_length(key.shape);
  call.queries = broadcast_sizes({query_length, get_size_from_end(bias, 2),
                                  has_full_mask ? get_size_from_end(mask_tensor, 2) : 1});
  call.keys = value_geometry.get_length(value.shape);
  require_shape(key_length == call.keys || key_length == 1, value, "the value",
                "of the key's length ", key_length);
  call.query.row_stride *= query_length == call.queries;
  call.key.row_stride *= key_length == call.keys;
  call.causal_shift = causal == Causality::kBottomRight ? call.keys - query_length : 0;
  call.sliding_window = sliding_window;

  const Shape shape = output_geometry.make_shape(call.batch, call.queries);
  void* const output =
      keeps_query_batch && query.shape[0] != call.batch
          ? context.allocate_output(0, {1, count_elements({call.batch, call.queries}), shape[2]})
          : context.allocate_output(0, shape);
  call.output = output_geometry.make_view(output, shape);
  if (call.batch == 0 || call.queries == 0) return std::nullopt;

  require(!(is_disentangled || masks_queries) || call.queries == call.keys,
          "is_disentangled and masks_queries need as many queries as keys, but got ", call.queries,
          " and ", call.keys);
  if (is_disentangled) call.position_tables = read_position_tables(*this, context);

  const Shape score_shape = {call.batch, heads, call.queries, call.keys};
  if (has_bias) {
    require_type(bias, output_type, "the bias");
    call.bias = broadcast_to_scores(bias, score_shape, "the bias");
  }
  if (has_mask) {
    require_type(mask_tensor, mask_type, "the mask");
    call.mask = has_full_mask
                    ? broadcast_to_scores(mask_tensor, score_shape, "the mask")
                    : index_key_mask(mask_tensor, mask_indexing, query.shape[0], call.keys);
    if (causal_uses_mask_columns && call.mask.key_stride == 0) {
      if (causal != Causality::kNone) call.causal_shift = call.keys - 1;
      if (sliding_window) call.sliding_window = std::max(call.keys, call.queries);
    }
  }
  // Kernels take a row's index as its position, which is harmless only if no key is masked.
  require(causal == Causality::kNone || query_length == call.queries ||
              call.causal_shift >= call.keys - 1,
          "causal=", causal, " cannot broadcast 1 query to ", call.queries, " rows over ",
          call.keys, " keys");
  require(!sliding_window || query_length == call.queries, "sliding_window=", sliding_window,
          " cannot broadcast 1 query to ", call.queries, " rows");
  if ((call.row_map = context.get_row_map())) {
    for (const HeadLayout layout : {query_layout, key_layout, value_layout, output_layout}) {
      require(layout == HeadLayout::kMerged, "a packed tensor cannot have the layout ", layout);
    }
    for (const Shape* sizes : {&query.shape, &key.shape, &value.shape, &shape}) {
      call.row_map->require_sizes((*sizes)[0], (*sizes)[1]);
    }
  }
  return call;
}

}  // namespace onnxopt
