// Pipelines the layers: each runs on one thread, one chunk of time steps behind the previous layer.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/spin_counter.h"

namespace onnxopt::cpu {

// Returns the speedup over one thread, assuming that all chunks take equally long.
inline double estimate_wavefront_speedup(int64_t layer_count, int64_t chunk_count,
                                         int64_t thread_count) {
  const int64_t parallel_duration =
      ceil_div(layer_count, thread_count) * chunk_count + (layer_count - 1) % thread_count;
  return double(layer_count * chunk_count) /
         std::max(parallel_duration, chunk_count + layer_count - 1);
}

// Each thread gets a worker from make_worker(), and calls worker(layer, chunk) for all chunks of a
// layer. Layers are claimed in order, so a thread only waits for a layer that has started. Returns
// the number of participating threads, up to layer_count + 1.
inline int64_t run_wavefront(const RunContext& context, int64_t layer_count, int64_t chunk_count,
                             auto make_worker) {
  std::vector<SpinCounter> finished_chunks(layer_count);
  std::atomic<int64_t> next_layer = 0, thread_count = 0;
  std::atomic<bool> has_any_task_ended = false;  // after that, a thread may be on its second task
  parallel_for(context, std::min(layer_count + 1, kTargetTaskCount), [&](int64_t) {
    thread_count += !has_any_task_ended;
    if (next_layer < layer_count) {
      auto worker = make_worker();
      for (int64_t layer; (layer = next_layer++) < layer_count;) {
        try {
          for (int64_t chunk = 0; chunk < chunk_count; finished_chunks[layer].value = ++chunk) {
            if (layer > 0) finished_chunks[layer - 1].wait_until(chunk + 1);
            worker(layer, chunk);
          }
        } catch (...) {
          // The run fails, but later layers must not hang.
          finished_chunks[layer].value = chunk_count;
          throw;
        }
      }
    }
    has_any_task_ended = true;
  });
  return thread_count;
}

}  // namespace onnxopt::cpu
