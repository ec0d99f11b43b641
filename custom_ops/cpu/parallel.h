// Parallel loops on onnxruntime's thread pool, and workspace memory for their tasks.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/partition.h"
#include "cpu/worker_team.h"

namespace onnxopt::cpu {

// While it exists, this thread runs all tasks of the loops that it starts.
class SerialScope {
 public:
  SerialScope();
  SerialScope(const SerialScope&) = delete;
  ~SerialScope();

  static bool is_active();

 private:
  bool was_serial_;
};

// Calls task(0) to task(count - 1), and rethrows the first exception that one of them throws.
template <class Task>
void parallel_for(const RunContext& context, int64_t count, Task task) {
  if (count == 1) return task(0);
  if (SerialScope::is_active()) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic_flag has_failed;
  std::exception_ptr first_exception;
  auto run_task = [&](int64_t index) {
    try {
      task(index);
    } catch (...) {
      if (!has_failed.test_and_set()) first_exception = std::current_exception();
    }
  };
  if (WorkerTeam* team = WorkerTeam::find_current()) {
    const auto call = [](void* data, int64_t index) {
      (*static_cast<decltype(run_task)*>(data))(index);
    };
    team->parallel_for(count, call, &run_task, context.get_next_weights());
  } else {
    context.parallel_for(count, run_task);
  }
  if (first_exception) std::rethrow_exception(first_exception);
}

// Calls body(begin, end) on ranges of [0, count) with at most `grain_size` items each.
template <class Body>
void parallel_for_ranges(const RunContext& context, int64_t count, int64_t grain_size, Body body) {
  parallel_for(context, ceil_div(count, grain_size), [&](int64_t task) {
    body(task * grain_size, std::min(count, (task + 1) * grain_size));
  });
}

// Like parallel_for_ranges, with an even number of equal ranges. Each thread then gets the same
// part of a tensor in consecutive nodes, and finds it in its own caches.
template <class Body>
void parallel_for_even_ranges(const RunContext& context, int64_t count, int64_t max_grain_size,
                              Body body) {
  const EvenPartition ranges = partition_evenly(count, max_grain_size);
  parallel_for(context, ranges.part_count(),
               [&](int64_t task) { body(ranges.begin(task), ranges.begin(task + 1)); });
}

// Uninitialized floats from the arena, for one run or one task. data() is null if `count` is 0.
class FloatWorkspace {
 public:
  FloatWorkspace(const RunContext& context, const Arena& arena, int64_t count)
      : buffer_(count ? context.allocate_workspace(arena, count * sizeof(float)) : Buffer{}) {}

  float* data() const { return static_cast<float*>(buffer_.get()); }

 private:
  Buffer buffer_;
};

// The same for a local variable of one task, from memory that its thread keeps. The arena would
// take a lock, and might return memory that is in another core's cache.
class TaskWorkspace {
 public:
  TaskWorkspace(const RunContext& context, const Arena& arena, int64_t count);
  TaskWorkspace(const TaskWorkspace&) = delete;
  ~TaskWorkspace();

  float* data() const { return data_; }

 private:
  Buffer buffer_;  // if the thread's memory is too small
  float* data_ = nullptr;
  int64_t used_count_ = 0;
};

}  // namespace onnxopt::cpu
