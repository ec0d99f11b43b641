// RotaryTables on the CPU. It runs once per model, so libm's accuracy is worth its cost.
#include <cmath>
#include <cstring>

#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/operands.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kAnglesPerTask = 2048;

class CpuRotaryTables : public Kernel<RotaryTablesCall> {
 public:
  explicit CpuRotaryTables(const RotaryTablesSpec& spec)
      : spec_(spec), kernels_(select_base_kernels()) {}

  void run(const RunContext& context, const RotaryTablesCall& call) const override {
    const auto write_rows = [&](int64_t begin, int64_t end) {
      dispatch_index_type(spec_.position_type, call.positions, [&](const auto* positions) {
        for (int64_t row = begin; row < end; ++row) {
          if (spec_.source == TableSource::kLookup) {
            copy_row(call, positions[row], row);
          } else {
            compute_row(call, positions[row], row);
          }
        }
      });
    };
    parallel_for_ranges(context, call.position_count, ceil_div(kAnglesPerTask, spec_.width),
                        write_rows);
  }

 private:
  template <class Data>
  Data* get_row(Data* table, int64_t row, int64_t column = 0) const {
    return get_element_ptr(table, spec_.output_type, row * spec_.width + column);
  }

  void copy_row(const RotaryTablesCall& call, int64_t position, int64_t row) const {
    require(-call.table_rows <= position && position < call.table_rows, "position ", position,
            " is out of range for tables of ", call.table_rows, " rows");
    if (position < 0) position += call.table_rows;
    const size_t bytes = spec_.width * get_element_size(spec_.output_type);
    std::memcpy(get_row(call.cos, row), get_row(call.cos_table, position), bytes);
    std::memcpy(get_row(call.sin, row), get_row(call.sin_table, position), bytes);
  }

  void compute_row(const RotaryTablesCall& call, float position, int64_t row) const {
    constexpr int64_t kChunkSize = 64;
    for (int64_t first = 0; first < spec_.width; first += kChunkSize) {
      const int64_t count = std::min(kChunkSize, spec_.width - first);
      float cos[kChunkSize], sin[kChunkSize];
      for (int64_t i = 0; i < count; ++i) {
        const float angle = position * call.frequencies[first + i];
        cos[i] = std::cos(angle);
        sin[i] = std::sin(angle);
      }
      const ElementType type = spec_.output_type;
      kernels_.scale_and_downcast(type, cos, count, get_row(call.cos, row, first), spec_.scale);
      kernels_.scale_and_downcast(type, sin, count, get_row(call.sin, row, first), spec_.scale);
    }
  }

  const RotaryTablesSpec spec_;
  const BaseKernels& kernels_;
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::RotaryTablesSpec> onnxopt::make_cpu_kernel(const RotaryTablesSpec& spec,
                                                                       const NodeInfo&) {
  return std::make_unique<cpu::CpuRotaryTables>(spec);
}
