// A parallel loop whose iterations are too short to dispatch to the thread pool one by one.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/spin_counter.h"

namespace onnxopt::cpu {

// Every iteration processes the same work items, and ends with a spin barrier.
//
// Each participating thread takes the same range of items in every iteration, so their data stays
// in its caches. It alternates direction, so that it starts with the most recently used data. Items
// are still claimed in each iteration and can be stolen, so the barrier never waits for a thread
// that starts late or not at all.
class BarrierLoop {
 public:
  struct Plan {
    int64_t item_count;
    int64_t max_claim_count;  // items that a thread claims at once
    int64_t max_threads;
  };

  // Runs iterations [begin, end). Each thread gets a worker from make_worker(), and calls
  // worker(iteration, first, count) on ranges of items. The worker must not throw.
  static void run(const RunContext& context, int64_t begin, int64_t end, const Plan& plan,
                  auto make_worker) {
    if (plan.max_threads > 1) {
      BarrierLoop loop(plan, begin);
      return parallel_for(context, plan.max_threads, [&](int64_t) {
        if (loop.get_current_iteration() < end) loop.participate(end, make_worker());
      });
    }
    auto worker = make_worker();
    for (int64_t iteration = begin; iteration < end; ++iteration) {
      for_each_batch(plan, iteration, 0, plan.item_count,
                     [&](int64_t first, int64_t n) { worker(iteration, first, n); });
    }
  }

  static bool is_reversed(int64_t iteration) { return iteration % 2; }

 private:
  // Polling another thread's items slows that thread down, so stealing waits a few microseconds.
  static constexpr int kSpinsBeforeStealing = 256;

  BarrierLoop(const Plan& plan, int64_t iteration) : plan_(plan), next_iteration_(plan.item_count) {
    for (SpinCounter& next : next_iteration_) next.value = iteration;
    finished_items_.value = iteration * plan.item_count;
  }

  static void for_each_batch(const Plan& plan, int64_t iteration, int64_t first, int64_t count,
                             auto visit) {
    for (int64_t offset = 0; offset < count; offset += plan.max_claim_count) {
      const int64_t size = std::min(plan.max_claim_count, count - offset);
      visit(first + (is_reversed(iteration) ? count - offset - size : offset), size);
    }
  }

  int64_t get_current_iteration() const { return finished_items_.value / plan_.item_count; }

  void participate(int64_t end, auto worker) {
    const int64_t thread_index = thread_count_.value++;
    bool has_stolen = false;
    for (int64_t iteration; (iteration = get_current_iteration()) < end;) {
      const EvenPartition partition(plan_.item_count, thread_count_.value);
      process_unclaimed(iteration, iteration, partition.begin(thread_index),
                        partition.size(thread_index), worker);
      const int64_t barrier_count = (iteration + 1) * plan_.item_count;
      // Steals in reverse order, starting with the items that their owners reach last.
      has_stolen =
          !finished_items_.spin_until(barrier_count, has_stolen ? 0 : kSpinsBeforeStealing) &&
          process_unclaimed(iteration, iteration + 1, 0, plan_.item_count, worker);
      finished_items_.wait_until(barrier_count);
    }
  }

  // Claims and processes the unclaimed items of the range, and returns whether there were any.
  bool process_unclaimed(int64_t iteration, int64_t order_parity, int64_t first, int64_t count,
                         auto& worker) {
    int64_t claimed_count = 0;
    for_each_batch(plan_, order_parity, first, count, [&](int64_t start, int64_t size) {
      for (int64_t end = start + size, next; start < end; start = next + 1) {
        for (next = start; next < end && try_claim(next, iteration);) ++next;
        if (next > start) worker(iteration, start, next - start);
        claimed_count += next - start;
      }
    });
    if (claimed_count) finished_items_.value += claimed_count;
    return claimed_count;
  }

  bool try_claim(int64_t item, int64_t iteration) {
    std::atomic<int64_t>& next = next_iteration_[item].value;
    return next == iteration && next.compare_exchange_strong(iteration, iteration + 1);
  }

  Plan plan_;
  std::vector<SpinCounter> next_iteration_;  // first unclaimed iteration of each item
  SpinCounter thread_count_, finished_items_;
};

}  // namespace onnxopt::cpu
