// RowMap and PackRows on the CPU.
#include <cstring>

#include "common/kept_rows.h"
#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kBytesPerTask = 1 << 18;

class CpuRowMap : public Kernel<RowMapCall> {
 public:
  explicit CpuRowMap(const RowMapSpec& spec)
      : mask_type_(spec.mask_type),
        head_rows_{int32_t(spec.leading_count), int32_t(spec.trailing_count)} {}

  void run(const RunContext&, const RowMapCall& call) const override {
    dispatch_index_type(mask_type_, call.mask, [&](const auto* mask) {
      call.offsets[0] = 0;
      for (int64_t sequence = 0; sequence < call.batch; ++sequence) {
        MaskSummary summary;
        for (int32_t position = 0; position < call.length; ++position) {
          summary.add(position, *mask++);
        }
        const int64_t* index = call.index ? call.index + sequence : nullptr;
        const KeptRows rows = summary.select_rows(call.length, head_rows_, index);
        call.starts[sequence] = rows.begin;
        call.offsets[sequence + 1] = call.offsets[sequence] + rows.end - rows.begin;
      }
    });
  }

 private:
  IndexType mask_type_;
  HeadRows head_rows_;
};

class CpuPackRows : public Kernel<PackRowsCall> {
 public:
  void run(const RunContext& context, const PackRowsCall& call) const override {
    const RowMap& map = call.map;
    const int64_t grain_size = ceil_div(kBytesPerTask, map.length * call.row_bytes);
    parallel_for_ranges(context, map.batch, grain_size, [&](int64_t sequence, int64_t end) {
      for (; sequence < end; ++sequence) {
        const int64_t source_row = sequence * map.length + map.starts[sequence];
        std::memcpy(static_cast<char*>(call.output) + map.offsets[sequence] * call.row_bytes,
                    static_cast<const char*>(call.input) + source_row * call.row_bytes,
                    map.count_kept_rows(sequence) * call.row_bytes);
      }
    });
  }
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::RowMapSpec> onnxopt::make_cpu_kernel(const RowMapSpec& spec,
                                                                 const NodeInfo&) {
  return std::make_unique<cpu::CpuRowMap>(spec);
}

onnxopt::KernelPtr<onnxopt::PackRowsSpec> onnxopt::make_cpu_kernel(const PackRowsSpec&,
                                                                   const NodeInfo&) {
  return std::make_unique<cpu::CpuPackRows>();
}
