// GatherRows on the CPU.
#include <cstring>

#include "cpu/factories.h"
#include "cpu/index_types.h"
#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kMaxBytesPerTask = 1 << 17;

class CpuGatherRows : public Kernel<GatherRowsCall> {
 public:
  void run(const RunContext& context, const GatherRowsCall& call) const override {
    parallel_for_even_ranges(context, call.batch * call.index_count,
                             ceil_div(kMaxBytesPerTask, call.row_bytes),
                             [&](int64_t begin, int64_t end) { copy_rows(call, begin, end); });
  }

 private:
  static void copy_rows(const GatherRowsCall& call, int64_t row, int64_t end) {
    int64_t item = row / call.index_count, position = row % call.index_count;
    for (; row < end; ++row) {
      const int64_t source_row =
          item * call.row_count +
          read_table_index(IndexType::kI32, call.indices, position, call.row_count);
      std::memcpy(static_cast<char*>(call.output) + row * call.row_bytes,
                  static_cast<const char*>(call.input) + source_row * call.row_bytes,
                  call.row_bytes);
      if (++position == call.index_count) position = 0, ++item;
    }
  }
};

}  // namespace
}  // namespace onnxopt::cpu

onnxopt::KernelPtr<onnxopt::GatherRowsSpec> onnxopt::make_cpu_kernel(const GatherRowsSpec&,
                                                                     const NodeInfo&) {
  return std::make_unique<cpu::CpuGatherRows>();
}
