#include "cuda/launcher/driver.h"

#include <dlfcn.h>

#include "library/error.h"

namespace onnxopt::cuda {
namespace {

abi::Functions open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Error("cannot open libcuda.so.1; install NVIDIA's driver");
  abi::Functions functions;
#define ONNXOPT_FIND(name, ...)                                                       \
  functions.name = reinterpret_cast<decltype(functions.name)>(dlsym(library, #name)); \
  if (!functions.name) throw Error("NVIDIA's driver lacks " #name "; upgrade the driver");
  ONNXOPT_DRIVER_FUNCTIONS(ONNXOPT_FIND)
#undef ONNXOPT_FIND
  return functions;
}

}  // namespace

const abi::Functions& get_driver() {
  static const abi::Functions functions = open_driver();
  return functions;
}

void check_result(abi::Result result, std::string_view action, const char* hint) {
  if (result == 0) return;
  const char* text = nullptr;
  get_driver().cuGetErrorString(result, &text);
  throw Error("CUDA could not " + std::string(action) + ": " + (text ? text : "unknown error") +
              " (" + std::to_string(result) + "); " + hint);
}

}  // namespace onnxopt::cuda
