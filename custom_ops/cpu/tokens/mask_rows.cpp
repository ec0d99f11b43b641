// MaskRows on the CPU.
#include <cstring>

#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;

// Negative for a position that a packed input does not hold.
int64_t find_input_row(const MaskRowsCall& call, int64_t sequence, int64_t position) {
  const auto& map = call.row_map;
  if (!map) return call.input_strides.get_row(sequence, position);
  const int64_t index = position - map->starts[sequence];
  return index >= 0 && index < map->count_kept_rows(sequence) ? map->offsets[sequence] + index : -1;
}

class CpuMaskRows : public Kernel<MaskRowsCall> {
 public:
  explicit CpuMaskRows(IndexType mask_type) : mask_type_(mask_type) {}

  void run(const RunContext& context, const MaskRowsCall& call) const override {
    const int64_t bytes = call.row_bytes, grain_size = ceil_div(kBytesPerTask, bytes);
    dispatch_index_type(mask_type_, call.mask, [&](const auto* mask) {
      const auto write_rows = [&](int64_t row, int64_t end) {
        for (; row < end; ++row) {
          const int64_t sequence = row / call.length, position = row % call.length;
          const int64_t input_row = find_input_row(call, sequence, position);
          char* output = static_cast<char*>(call.output) + row * bytes;
          if (input_row >= 0 && mask[call.mask_strides.get_row(sequence, position)] != 0) {
            std::memcpy(output, static_cast<const char*>(call.input) + input_row * bytes, bytes);
          } else {
            std::memset(output, 0, bytes);
          }
        }
      };
      parallel_for_ranges(context, call.batch * call.length, grain_size, write_rows);
    });
  }

 private:
  IndexType mask_type_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::MaskRowsSpec> onnxopt::make_cpu_kernel(const MaskRowsSpec& spec,
                                                                   const NodeInfo&) {
  return std::make_unique<cpu::CpuMaskRows>(spec.mask_type);
}
