#include "cuda/launcher/staging.h"

#include <algorithm>
#include <bit>

namespace onnxopt::cuda {
namespace {

static_assert(IndexMap::kMaxRank == StridedLayout::kMaxRank,
              "IndexMap must hold every StridedLayout");

// onnxruntime's own tensors are always aligned, but one that the user binds may not be.
bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0; }

StridedLayout make_pitched_layout(const Matrix& matrix, int64_t pitch_bytes) {
  return {2, {matrix.rows, matrix.columns}, {pitch_bytes / get_element_size(matrix.type), 1}};
}

}  // namespace

// The multiplier is 2^(32 + shift) / value, rounded up, without its leading bit.
FastDivisor make_divisor(int64_t value) {
  const uint32_t shift = std::bit_width(uint64_t(value - 1));
  const uint64_t excess = (uint64_t{1} << shift) - value;
  return {uint32_t(value), uint32_t((excess << 32) / value + 1), shift};
}

IndexMap make_index_map(const std::optional<StridedLayout>& broadcast) {
  IndexMap map{};
  if (broadcast) {
    map.rank = broadcast->rank;
    std::ranges::copy(broadcast->sizes, map.sizes);
    std::ranges::copy(broadcast->strides, map.strides);
  }
  return map;
}

int64_t count_source_elements(const std::optional<StridedLayout>& broadcast,
                              int64_t element_count) {
  if (!broadcast) return element_count;
  int64_t last_offset = 0;
  for (int axis = 0; axis < broadcast->rank; ++axis) {
    last_offset += (broadcast->sizes[axis] - 1) * broadcast->strides[axis];
  }
  return last_offset + 1;
}

int select_access_bytes(std::initializer_list<const void*> pointers,
                        std::initializer_list<int64_t> byte_counts) {
  const bool is_vectorized =
      std::ranges::all_of(pointers, is_aligned) &&
      std::ranges::all_of(byte_counts, [](int64_t bytes) { return bytes % kVectorBytes == 0; });
  return is_vectorized ? kVectorBytes : sizeof(uint16_t);
}

const void* Staging::stage_input(const Operand& operand, const Matrix& matrix,
                                 int64_t pitch_bytes) {
  pitch_bytes = std::max(pitch_bytes, matrix.row_bytes());
  const bool is_usable = !operand.broadcast && !operand.row_stride && is_aligned(operand.data) &&
                         pitch_bytes == matrix.row_bytes();
  if (is_usable || matrix.rows * pitch_bytes == 0) return operand.data;
  void* copy = allocate_workspace(matrix.rows * pitch_bytes);
  const int64_t source_pitch =
      resolve_stride(operand.row_stride, matrix.columns) * get_element_size(matrix.type);
  gather(operand.data, operand.broadcast.value_or(make_pitched_layout(matrix, source_pitch)), copy,
         matrix, pitch_bytes);
  return copy;
}

void* Staging::stage_output(void* output, const Matrix& matrix, int64_t pitch_bytes) {
  pitch_bytes = std::max(pitch_bytes, matrix.row_bytes());
  const bool is_usable = is_aligned(output) && pitch_bytes == matrix.row_bytes();
  return is_usable ? output : allocate_workspace(matrix.rows * pitch_bytes);
}

void Staging::copy_back(const void* staged, void* output, const Matrix& matrix,
                        int64_t pitch_bytes) const {
  if (staged == output) return;
  const StridedLayout layout =
      make_pitched_layout(matrix, std::max(pitch_bytes, matrix.row_bytes()));
  gather(staged, layout, output, matrix, matrix.row_bytes());
}

// Gathers rows of no columns, which consist of padding alone.
const void* Staging::allocate_zeros(const Matrix& matrix) {
  void* zeros = allocate_workspace(matrix.rows * matrix.row_bytes());
  const Matrix empty{matrix.rows, 0, matrix.type};
  gather(nullptr, make_pitched_layout(empty, 0), zeros, empty, matrix.row_bytes());
  return zeros;
}

void Staging::gather(const void* source, const StridedLayout& layout, void* destination,
                     const Matrix& matrix, int64_t pitch_bytes) const {
  const int last_axis = layout.rank - 1, element_bytes = get_element_size(matrix.type);
  const auto is_vector_multiple = [&](int64_t elements) {
    return elements * element_bytes % kVectorBytes == 0;
  };
  const bool is_vectorized =
      layout.strides[last_axis] == 1 && is_vector_multiple(matrix.columns) &&
      std::all_of(layout.strides, layout.strides + last_axis, is_vector_multiple) &&
      pitch_bytes % kVectorBytes == 0 && is_aligned(source) && is_aligned(destination);

  GatherArguments arguments{};
  arguments.source = source;
  arguments.destination = destination;
  arguments.access_bytes = is_vectorized ? kVectorBytes : element_bytes;
  const int elements_per_access = arguments.access_bytes / element_bytes;
  arguments.rows = make_index_map(layout);
  arguments.rows.rank = last_axis;
  for (int64_t& stride : arguments.rows.strides) stride /= elements_per_access;
  arguments.columns = matrix.columns / elements_per_access;
  arguments.column_stride = layout.strides[last_axis];
  arguments.pitch = pitch_bytes / arguments.access_bytes;
  arguments.access_count = matrix.rows * arguments.pitch;

  LaunchParams kernel = gather_;
  kernel.blocks = std::min(kernel.blocks, ceil_div(arguments.access_count, kernel.threads));
  queue_.launch(kernel, &arguments);
}

}  // namespace onnxopt::cuda
