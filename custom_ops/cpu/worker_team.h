// Holds onnxruntime's threads for a whole region whose parallel loops are short.
#pragma once

#include <functional>

#include "cpu/spin_counter.h"
#include "library/ort/api.h"

namespace onnxopt::cpu {

// The first thread to arrive leads: it runs the region, and hands its loops to the others. Those
// prefetch the next weight between loops, so that memory does not idle during serial work.
class WorkerTeam {
 public:
  using Task = void(void* data, int64_t index);

  // Returns the number of threads that took part.
  static int run(const RunContext& context, const std::function<void()>& body);
  // The team that this thread leads, or null.
  static WorkerTeam* find_current();

  // Tasks must not throw.
  void parallel_for(int64_t count, Task* task, void* data, std::span<const std::byte> next_weights);

 private:
  static constexpr int kMaxMemberCount = 64;

  struct TaskRange {
    int32_t begin, end;
  };
  // One member's consecutive tasks. It takes them from the front, and others from the back. The
  // other fields are valid for whoever has taken a task.
  struct alignas(2 * kCacheLineBytes) Share {
    std::atomic<TaskRange> range{};
    Task* task;
    void* data;
    int owner_count;
    std::span<const std::byte> next_weights;
  };

  void serve(int member);
  // Returns the member's part of the next weight.
  std::span<const std::byte> run_tasks(int member, int owner_count);

  Share shares_[kMaxMemberCount];
  SpinCounter completed_count_;
  alignas(2 * kCacheLineBytes) std::atomic<int> member_count_ = 0;
  std::atomic<bool> is_finished_ = false;
  alignas(2 * kCacheLineBytes) int64_t issued_count_ = 0;
};

}  // namespace onnxopt::cpu
