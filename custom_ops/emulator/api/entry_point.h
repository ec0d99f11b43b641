// Locking and error handling common to all driver API entry points.
#pragma once

#include <mutex>
#include <new>

#include "machine/fault.h"
#include "machine/gpu_spec.h"

namespace emulator {

std::recursive_mutex& get_driver_mutex();
// Prints the fault, keeps its message for cuGetErrorString, and returns its code.
CUresult report_fault(const char* function_name, const Fault& fault);
int get_current_device();  // fails if no context is current

// A base class that counts the live instances of Derived, for leak tests.
template <class Derived>
struct InstanceCounter {
  static inline size_t live_count = 0;

  InstanceCounter() { ++live_count; }
  InstanceCounter(const InstanceCounter&) : InstanceCounter() {}
  ~InstanceCounter() { --live_count; }
};

// As a default argument, describes the entry point that makes the call.
struct ApiCall {
  ApiCall(const char* name = __builtin_FUNCTION(),
          const void* return_address = __builtin_return_address(0))
      : name(name), return_address(return_address) {}

  const char* name;
  const void* return_address;
};

// Holds the driver mutex, and counts the call unless another entry point made it.
struct ApiCallScope {
  explicit ApiCallScope(ApiCall call = {});
  ApiCallScope(const ApiCallScope&) = delete;
  ~ApiCallScope();
};

template <class F>
CUresult run_api_call(F body, ApiCall call = {}) {
  const ApiCallScope scope(call);
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    return report_fault(call.name, fault);
  } catch (const std::bad_alloc&) {
    return report_fault(call.name, {CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory"});
  }
}

template <class F>
CUresult run_context_api_call(F body, ApiCall call = {}) {
  return run_api_call(
      [&] {
        get_current_device();
        body();
      },
      call);
}

[[noreturn]] inline void fail_not_implemented(const char* parameter, int value) {
  fail(CUDA_ERROR_NOT_SUPPORTED, "%s %d is not implemented", parameter, value);
}

inline void require_hopper(const char* feature) {
  if (!get_gpu_spec().has_clusters())
    fail(CUDA_ERROR_NOT_SUPPORTED, "%s has no %s", get_gpu_spec().arch, feature);
}

}  // namespace emulator
