// The CUDA driver's functions, which are loaded on first use.
#pragma once

#include <string_view>

#include "cuda/launcher/driver_abi.h"

namespace onnxopt::cuda {

const abi::Functions& get_driver();

// Throws Error unless `result` is success. `action` completes "CUDA could not".
void check_result(abi::Result result, std::string_view action,
                  const char* hint = "run `onnxopt doctor`");

}  // namespace onnxopt::cuda
