// Counts of driver API calls, by calling shared object and function name.
#include <dlfcn.h>

#include <map>
#include <string>

#include "api/entry_point.h"

namespace emulator {
namespace {

struct CallCounts {
  std::mutex mutex;
  std::map<std::pair<std::string, std::string>, uint64_t> by_library_and_name;
  std::map<std::pair<const void*, const char*>, uint64_t*> by_call_site;  // caches dladdr
};

CallCounts& get_call_counts() {
  static auto& counts = *new CallCounts;
  return counts;
}

thread_local int api_call_depth = 0;

void count_call(const ApiCall& call) {
  CallCounts& counts = get_call_counts();
  std::unique_lock lock(counts.mutex);
  uint64_t*& count = counts.by_call_site[{call.return_address, call.name}];
  if (!count) {
    // dladdr takes the loader's lock, under which a library's destructors call the driver.
    lock.unlock();
    Dl_info info;
    const char* library = dladdr(call.return_address, &info) ? info.dli_fname : "";
    lock.lock();
    count = &counts.by_library_and_name[{library, call.name}];
  }
  ++*count;
}

}  // namespace

ApiCallScope::ApiCallScope(ApiCall call) {
  if (api_call_depth++ == 0) count_call(call);
  get_driver_mutex().lock();
}

ApiCallScope::~ApiCallScope() {
  get_driver_mutex().unlock();
  --api_call_depth;
}

}  // namespace emulator

extern "C" void onnxoptEmulatorVisitCallCounts(void (*visit)(const char* library, const char* name,
                                                             uint64_t count)) {
  std::unique_lock lock(emulator::get_call_counts().mutex);
  const auto snapshot = emulator::get_call_counts().by_library_and_name;
  lock.unlock();
  for (const auto& [key, count] : snapshot) visit(key.first.c_str(), key.second.c_str(), count);
}
