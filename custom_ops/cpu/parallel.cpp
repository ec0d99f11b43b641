#include "cpu/parallel.h"

#include <utility>

namespace onnxopt::cpu {
namespace {

// A larger workspace does not stay in a core's caches anyway.
constexpr int64_t kThreadMemorySize = (2 << 20) / sizeof(float);

struct alignas(kCacheLineBytes) ThreadMemory {
  float values[kThreadMemorySize];
};

thread_local bool is_thread_serial = false;
thread_local std::unique_ptr<ThreadMemory> thread_memory;
thread_local int64_t thread_used_count = 0;

}  // namespace

SerialScope::SerialScope() : was_serial_(std::exchange(is_thread_serial, true)) {}
SerialScope::~SerialScope() { is_thread_serial = was_serial_; }
bool SerialScope::is_active() { return is_thread_serial; }

TaskWorkspace::TaskWorkspace(const RunContext& context, const Arena& arena, int64_t count) {
  if (count == 0) return;
  if (count > kThreadMemorySize - thread_used_count) {
    buffer_ = context.allocate_workspace(arena, count * sizeof(float));
    data_ = static_cast<float*>(buffer_.get());
    return;
  }
  if (!thread_memory) thread_memory.reset(new ThreadMemory);  // its pages are touched on demand
  data_ = thread_memory->values + thread_used_count;
  thread_used_count += used_count_ = round_up_to_panel(count);
}

TaskWorkspace::~TaskWorkspace() {
  if (used_count_) thread_used_count -= used_count_;
}

}  // namespace onnxopt::cpu
