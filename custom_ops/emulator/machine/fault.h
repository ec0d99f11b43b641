// The emulator's only exception type. The driver API prints its message and returns its code.
#pragma once

#include <cuda.h>

#include <cstdarg>
#include <cstdio>
#include <string>

namespace emulator {

struct Fault {
  CUresult code;
  std::string message;
};

[[noreturn, gnu::cold, gnu::noinline, gnu::format(printf, 2, 3)]]
inline void fail(CUresult code, const char* format, ...) {
  char message[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  throw Fault{code, message};
}

// For violations that have no hardware error code: on a GPU the kernel would hang or be wrong.
constexpr CUresult kUndefinedBehaviorError = CUDA_ERROR_LAUNCH_FAILED;

// Throws a Fault with a printf-style message, whose arguments are evaluated only on failure.
#define ENFORCE(condition, code, ...)                      \
  do {                                                     \
    if (!(condition)) ::emulator::fail(code, __VA_ARGS__); \
  } while (false)

}  // namespace emulator
