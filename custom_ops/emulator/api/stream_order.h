// Happens-before between graph launches on different streams.
#pragma once

#include <functional>
#include <set>
#include <vector>

#include "machine/global_memory.h"

namespace emulator {

// A graph launch is pending until the host synchronizes with it. Each maps its first launch ID to
// its last. Never destroyed: other libraries synchronize while the process exits.
inline auto& pending_graph_launches = *new std::map<uint32_t, uint32_t>;

// The pending graph launches that happen before the next operation of a stream, or before an event.
struct StreamClock {
  std::set<uint32_t> first_launch_ids;

  void join(const StreamClock& other) {
    first_launch_ids.insert(other.first_launch_ids.begin(), other.first_launch_ids.end());
    std::erase_if(first_launch_ids,
                  [](uint32_t id) { return !pending_graph_launches.contains(id); });
  }

  void synchronize_host() {
    for (uint32_t id : first_launch_ids) pending_graph_launches.erase(id);
    first_launch_ids.clear();
  }
};

// `run` receives the launches that nothing orders before this one. CUDA orders the launches of one
// executable graph, which `executable_clock` represents.
inline void run_graph_launch(StreamClock& stream_clock, StreamClock& executable_clock,
                             const std::function<void(const std::vector<LaunchIdRange>&)>& run) {
  stream_clock.join(executable_clock);
  std::vector<LaunchIdRange> concurrent;
  for (const auto [first, last] : pending_graph_launches) {
    if (!stream_clock.first_launch_ids.contains(first)) concurrent.push_back({first, last});
  }
  const uint32_t first = get_global_memory().last_launch_id() + 1;
  run(concurrent);
  if (const uint32_t last = get_global_memory().last_launch_id(); last >= first) {
    pending_graph_launches[first] = last;
    stream_clock.first_launch_ids.insert(first);
  }
  executable_clock = stream_clock;
}

}  // namespace emulator
