// The ops that only copy bytes, on the CPU.
#include <cstring>

#include "cpu/factories.h"
#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr int64_t kBytesPerTask = 1 << 17;

// Copies bytes [begin, end), counted along the rows.
void copy_range(const RowCopy& copy, int64_t begin, int64_t end) {
  int64_t row = begin / copy.row_bytes, offset = begin % copy.row_bytes;
  for (int64_t count; begin < end; begin += count, ++row, offset = 0) {
    count = std::min(end - begin, copy.row_bytes - offset);
    std::memcpy(static_cast<char*>(copy.destination) + row * copy.destination_pitch + offset,
                static_cast<const char*>(copy.source) + row * copy.source_pitch + offset, count);
  }
}

// A task takes the same share of every copy, so it writes whole rows of a Concat's output.
class CpuCopy : public Kernel<CopyCall> {
 public:
  void run(const RunContext& context, const CopyCall& call) const override {
    int64_t total_bytes = 0;
    for (const RowCopy& copy : call.copies) total_bytes += copy.rows * copy.row_bytes;
    const int64_t task_count = partition_evenly(total_bytes, kBytesPerTask).part_count();
    parallel_for(context, task_count, [&](int64_t task) {
      for (const RowCopy& copy : call.copies) {
        const EvenPartition bytes(copy.rows * copy.row_bytes, task_count);
        copy_range(copy, bytes.begin(task), bytes.begin(task + 1));
      }
    });
  }
};

}  // namespace
}  // namespace onnxopt::cpu

namespace onnxopt {

#define ONNXOPT_DEFINE_COPY(Spec)                                 \
  KernelPtr<Spec> make_cpu_kernel(const Spec&, const NodeInfo&) { \
    return std::make_unique<cpu::CpuCopy>();                      \
  }
ONNXOPT_FOR_EACH_COPY_SPEC(ONNXOPT_DEFINE_COPY)

}  // namespace onnxopt
