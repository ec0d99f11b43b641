// A counter that threads spin on, for waits that are shorter than a sleep and wake-up.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "cpu/microkernels/base_table.h"

namespace onnxopt::cpu {

struct alignas(2 * kCacheLineBytes) SpinCounter {  // some CPUs prefetch cache lines in pairs
  std::atomic<int64_t> value = 0;

  bool spin_until(int64_t threshold, int max_spins) const {
    for (; value < threshold; pause()) {
      if (max_spins-- == 0) return false;
    }
    return true;
  }

  // The thread that increments the counter must already be running. After about a millisecond it
  // has probably been descheduled, so this thread gives up its core.
  void wait_until(int64_t threshold) const {
    constexpr int kSpinCount = 1024, kMaxYields = 32;
    for (int yield_count = 0; !spin_until(threshold, kSpinCount); ++yield_count) {
      if (yield_count < kMaxYields) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
};

}  // namespace onnxopt::cpu
