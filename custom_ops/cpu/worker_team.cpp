#include "cpu/worker_team.h"

#include "cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

// Half of a small L2, so that the prefetched lines are still there when they are read.
constexpr size_t kMaxPrefetchedBytes = 256 * 1024;
constexpr size_t kBytesPerPoll = 4 * kCacheLineBytes;
constexpr int kSpinsPerYield = 4096;

thread_local WorkerTeam* current_team = nullptr;

}  // namespace

WorkerTeam* WorkerTeam::find_current() { return current_team; }

// onnxruntime does not expose its thread count. Each thread takes one task and keeps it to the end,
// and the surplus tasks then find nothing to do.
int WorkerTeam::run(const RunContext& context, const std::function<void()>& body) {
  WorkerTeam team;
  cpu::parallel_for(context, kMaxMemberCount, [&](int64_t) {
    if (team.is_finished_) return;
    if (const int member = team.member_count_++) return team.serve(member);
    const auto finish = [](WorkerTeam* finished) {
      current_team = nullptr;
      finished->is_finished_ = true;
    };
    const std::unique_ptr<WorkerTeam, decltype(finish)> scope(current_team = &team);
    body();
  });
  return team.member_count_;
}

void WorkerTeam::parallel_for(int64_t count, Task* task, void* data,
                              std::span<const std::byte> next_weights) {
  const int owner_count = std::min<int64_t>(member_count_, count);
  if (owner_count == 0) return;
  const EvenPartition parts(count, owner_count);
  for (int member = owner_count - 1; member >= 0; --member) {
    Share& share = shares_[member];
    share.task = task;
    share.data = data;
    share.owner_count = owner_count;
    share.next_weights = next_weights;
    share.range.store({int32_t(parts.begin(member)), int32_t(parts.begin(member + 1))},
                      std::memory_order_release);
  }
  // The leader visits every share, so a member that is descheduled delays only its current task.
  run_tasks(0, owner_count);
  completed_count_.wait_until(issued_count_ += count);
}

std::span<const std::byte> WorkerTeam::run_tasks(int member, int owner_count) {
  std::span<const std::byte> next_weights;
  int64_t completed_count = 0;
  for (int step = 0; step < owner_count; ++step) {
    Share& share = shares_[(member + step) % owner_count];
    for (TaskRange range = share.range; range.begin < range.end;) {
      const TaskRange rest{range.begin + (step == 0), range.end - (step != 0)};
      if (!share.range.compare_exchange_weak(range, rest)) continue;
      owner_count = share.owner_count;
      next_weights = share.next_weights;
      share.task(share.data, step == 0 ? range.begin : rest.end);
      ++completed_count;
      range = rest;
    }
  }
  if (completed_count) completed_count_.value += completed_count;
  if (member == 0 || member >= owner_count) return {};
  const size_t part_bytes = next_weights.size() / (owner_count - 1);
  return next_weights.subspan((member - 1) * part_bytes, std::min(part_bytes, kMaxPrefetchedBytes));
}

void WorkerTeam::serve(int member) {
  std::span<const std::byte> weights;
  for (int spin_count = 0; !is_finished_;) {
    if (const TaskRange range = shares_[member].range; range.begin < range.end) {
      weights = run_tasks(member, member + 1);
    } else if (weights.size() >= kBytesPerPoll) {
      for (size_t byte = 0; byte < kBytesPerPoll; byte += kCacheLineBytes) {
        __builtin_prefetch(&weights[byte], 0, 2);
      }
      weights = weights.subspan(kBytesPerPoll);
    } else if (++spin_count % kSpinsPerYield) {
      SpinCounter::pause();
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace onnxopt::cpu
