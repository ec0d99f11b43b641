// Registers the op library at ONNXOPT_LIBRARY with an API table in which streams have no resources,
// as in the CUDA plugin provider. MOCK_STREAM_RESOURCES=1 restores them, except that
// the stream resource stays null, as it is when the user's compute stream is the default stream.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "library/ort/abi.h"

namespace {

using namespace onnxopt::abi;

constexpr int kStreamResource = 10000;

#define DECLARE_INDEX(name, index, ...) k##name = index,
enum FunctionIndex { ONNXOPT_ORT_FUNCTIONS(DECLARE_INDEX) kFunctionCount };

void (*mock_functions[kFunctionCount])();

Status* get_resource(const KernelContext* context, int version, int id, void** resource) {
  const char* has_resources = std::getenv("MOCK_STREAM_RESOURCES");
  if (has_resources && std::string_view(has_resources) == "1" && id != kStreamResource) {
    return KernelContext_GetResource(context, version, id, resource);
  }
  *resource = nullptr;
  return nullptr;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(SessionOptions* options,
                                                                            const ApiBase* base) {
  functions = base->GetApi(kApiVersion);
  std::copy_n(functions, kFunctionCount, mock_functions);
  mock_functions[kKernelContext_GetResource] = reinterpret_cast<void (*)()>(get_resource);
  const ApiBase mock_base{[](uint32_t) -> FunctionTable { return mock_functions; },
                          base->GetVersionString};
  void* register_ops = dlsym(dlopen(ONNXOPT_LIBRARY, RTLD_NOW), "RegisterCustomOps");
  return reinterpret_cast<decltype(&RegisterCustomOps)>(register_ops)(options, &mock_base);
}
