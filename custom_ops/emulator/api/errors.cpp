#include "api/entry_point.h"

namespace emulator {
namespace {

// Trivially destructible, since libraries make calls after thread-local destructors have run.
thread_local CUresult last_code = CUDA_SUCCESS;
thread_local char last_message[4096] = "no error";

const char* get_error_name(CUresult code) {
#define NAME(code) \
  case code:       \
    return #code
  switch (code) {
    NAME(CUDA_SUCCESS);
    NAME(CUDA_ERROR_INVALID_VALUE);
    NAME(CUDA_ERROR_OUT_OF_MEMORY);
    NAME(CUDA_ERROR_NO_DEVICE);
    NAME(CUDA_ERROR_INVALID_DEVICE);
    NAME(CUDA_ERROR_INVALID_IMAGE);
    NAME(CUDA_ERROR_INVALID_CONTEXT);
    NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    NAME(CUDA_ERROR_INVALID_PTX);
    NAME(CUDA_ERROR_INVALID_HANDLE);
    NAME(CUDA_ERROR_ILLEGAL_STATE);
    NAME(CUDA_ERROR_NOT_FOUND);
    NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_TIMEOUT);
    NAME(CUDA_ERROR_ILLEGAL_INSTRUCTION);
    NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
    NAME(CUDA_ERROR_LAUNCH_FAILED);
    NAME(CUDA_ERROR_NOT_SUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    NAME(CUDA_ERROR_INVALID_CLUSTER_SIZE);
    NAME(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    default:
      return "CUDA_ERROR_UNKNOWN";
  }
#undef NAME
}

}  // namespace

std::recursive_mutex& get_driver_mutex() {
  static std::recursive_mutex mutex;
  return mutex;
}

CUresult report_fault(const char* function_name, const Fault& fault) {
  std::fprintf(stderr, "onnxopt emulator: %s: %s\n", function_name, fault.message.c_str());
  std::snprintf(last_message, sizeof last_message, "%s", fault.message.c_str());
  return last_code = fault.code;
}

}  // namespace emulator

using namespace emulator;

// For the generated and handwritten stubs. The code also means "not supported" to the runtime.
extern "C" int onnxoptEmulatorReportUnsupported(const char* function_name, const char* reason) {
  return report_fault(function_name, {CUDA_ERROR_NOT_SUPPORTED, reason});
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  const ApiCallScope scope;
  *name = get_error_name(code);
  return CUDA_SUCCESS;
}

// Unlike the real driver's string, this one describes the most recent failure.
CUresult cuGetErrorString(CUresult code, const char** text) {
  const ApiCallScope scope;
  *text = code == last_code ? last_message : get_error_name(code);
  return CUDA_SUCCESS;
}
