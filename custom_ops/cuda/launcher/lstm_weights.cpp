#include "cuda/launcher/lstm_weights.h"

#include <algorithm>
#include <cstring>

#include "cuda/kernels/lstm/arguments.h"
#include "cuda/launcher/staging.h"

namespace onnxopt::cuda {
namespace {

constexpr int kWordBytes = 4;
constexpr int kFragmentBytes = kWeightTileBytes / 4;

template <int kElementBytes>
void copy_panel_column(std::byte* destination, const std::byte* source, int64_t count) {
  for (int64_t k = 0; k < count; ++k) {
    std::memcpy(destination + k * kElementBytes, source + k * kPanelWidth * kElementBytes,
                kElementBytes);
  }
}

void copy_column(std::byte* destination, const void* stored, int64_t first, int64_t count,
                 int element_bytes) {
  const auto copy = element_bytes == 4 ? copy_panel_column<4> : copy_panel_column<2>;
  copy(destination, static_cast<const std::byte*>(stored) + first * element_bytes, count);
}

// A lane loads four adjacent words of a sequence's chunk, two for each of two mma.sync
// instructions. Their rows are two gates of the group's units. `word` is an index within the chunk.
int get_offset_in_tile(int unit, int gate, int word) {
  const int lane = unit * 4 + word / 4, half = word % 4 / 2;
  return (half * 2 + gate / 2) * kFragmentBytes + lane * kVectorBytes +
         (word % 2 * 2 + gate % 2) * kWordBytes;
}

}  // namespace

LstmWeights::LstmWeights(const LstmSpec& spec, int64_t fused_bytes)
    : units(ceil_div(spec.hidden_size, kLstmGroupUnits) * kLstmGroupUnits),
      history_pitch(spec.direction_count() * units * get_element_size(spec.weight_type)),
      hidden_chunks(ceil_div(units * get_element_size(spec.weight_type), kLstmChunkBytes)),
      input_chunks(ceil_div(fused_bytes, kLstmChunkBytes)),
      spec_(spec),
      fused_bytes_(fused_bytes) {}

int64_t LstmWeights::input_pitch(int64_t layer) const {
  return layer ? history_pitch
               : align_to_vector(spec_.in_features * get_element_size(spec_.weight_type));
}

int64_t LstmWeights::layer_bytes() const {
  return spec_.direction_count() * units / kLstmGroupUnits * (hidden_chunks + input_chunks) *
         kWeightTileBytes;
}

std::vector<std::byte> LstmWeights::pack(const void* stored) const {
  const int64_t chunks = hidden_chunks + input_chunks, groups = units / kLstmGroupUnits;
  std::vector<std::byte> packed(spec_.layers * layer_bytes()), values(chunks * kLstmChunkBytes);
  for (int64_t layer_direction = 0; layer_direction < spec_.layers * spec_.direction_count();
       ++layer_direction) {
    std::ranges::fill(values, std::byte{});
    for (int64_t i = 0; i < spec_.hidden_size * kLstmGates; ++i) {
      const Row row{layer_direction / spec_.direction_count(),
                    int(layer_direction % spec_.direction_count()), i / kLstmGates,
                    int(i % kLstmGates)};
      if (row.gate >= spec_.gate_count()) continue;
      copy_hidden(values.data(), stored, row);
      if (!is_projected(row.layer))
        copy_input(&values[hidden_chunks * kLstmChunkBytes], stored, row);
      std::byte* tile = &packed[(layer_direction * groups + row.unit / kLstmGroupUnits) * chunks *
                                kWeightTileBytes];
      for (int64_t chunk = 0; chunk < chunks; ++chunk, tile += kWeightTileBytes) {
        for (int word = 0; word < kLstmChunkBytes / kWordBytes; ++word) {
          std::memcpy(tile + get_offset_in_tile(row.unit % kLstmGroupUnits, row.gate, word),
                      &values[chunk * kLstmChunkBytes + word * kWordBytes], kWordBytes);
        }
      }
    }
  }
  return packed;
}

std::vector<std::byte> LstmWeights::pack_projection(const void* stored, int64_t layer) const {
  std::vector<std::byte> rows(spec_.direction_count() * units * kLstmGates * input_pitch(layer));
  for (int direction = 0; direction < spec_.direction_count(); ++direction) {
    for (int64_t i = 0; i < spec_.hidden_size * kLstmGates; ++i) {
      if (i % kLstmGates >= spec_.gate_count()) continue;
      copy_input(&rows[(direction * units * kLstmGates + i) * input_pitch(layer)], stored,
                 {layer, direction, i / kLstmGates, int(i % kLstmGates)});
    }
  }
  return rows;
}

void LstmWeights::copy_hidden(std::byte* destination, const void* stored, const Row& row) const {
  const int64_t k_size = spec_.hidden_size, column = spec_.get_gate_column(row.gate, row.unit);
  const int64_t matrix = spec_.get_hidden_matrix_offset(row.layer, row.direction);
  copy_column(destination, stored, matrix + LstmSpec::get_matrix_index(k_size, 0, column), k_size,
              get_element_size(spec_.weight_type));
}

void LstmWeights::copy_input(std::byte* destination, const void* stored, const Row& row) const {
  const int64_t k_size = spec_.get_input_k(row.layer),
                column = spec_.get_gate_column(row.gate, row.unit);
  const int64_t matrix = spec_.get_input_matrix_offset(row.layer, row.direction);
  const int64_t segment_size = row.layer ? spec_.hidden_size : k_size;
  const int element_bytes = get_element_size(spec_.weight_type);
  for (int64_t k = 0; k < k_size; k += segment_size, destination += units * element_bytes) {
    copy_column(destination, stored, matrix + LstmSpec::get_matrix_index(k_size, k, column),
                segment_size, element_bytes);
  }
}

}  // namespace onnxopt::cuda
