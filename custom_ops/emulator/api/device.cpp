// Device enumeration, attributes and contexts. All devices are identical.
#include <dlfcn.h>

#include <string>
#include <vector>

#include "api/entry_point.h"
#include "api/streams.h"
#include "machine/kernel.h"

// The contexts of a device share its memory and modules.
struct CUctx_st {
  int device;
  bool is_primary = false;
};

namespace emulator {
namespace {

constexpr size_t kDeviceBytes = size_t{16} << 30;

CUctx_st primary_contexts[kMaxDevices];
constexpr int kMaxContextDepth = 64;
// Trivially destructible, since libraries make calls after thread-local destructors have run.
thread_local CUcontext context_stack[kMaxContextDepth];
thread_local int context_depth = 0;

void check_device(CUdevice device) {
  ENFORCE(device >= 0 && device < int(get_gpu_spec().device_count), CUDA_ERROR_INVALID_DEVICE,
          "invalid device=%d: ONNXOPT_EMULATED_DEVICES is %u", device, get_gpu_spec().device_count);
}

void push_context(CUcontext context) {
  ENFORCE(context && context_depth < kMaxContextDepth, CUDA_ERROR_INVALID_CONTEXT,
          "cannot push context=%p at stack depth %d of %d", static_cast<void*>(context),
          context_depth, kMaxContextDepth);
  context_stack[context_depth++] = context;
}

CUcontext get_current_context() {
  return context_depth ? context_stack[context_depth - 1] : nullptr;
}

int get_device_attribute(CUdevice_attribute attribute) {
  const GpuSpec& gpu = get_gpu_spec();
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return gpu.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return gpu.capability % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return gpu.multiprocessor_count;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return kWarpSize;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMaxThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return kMaxBlock[attribute - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return kMaxGrid[attribute - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return gpu.threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return gpu.blocks_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return kRegistersPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return kDefaultSharedBytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return gpu.shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return gpu.shared_bytes_per_multiprocessor();
    case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK:
      return gpu.reserved_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return gpu.l2_bytes;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1000000;  // nominal: the emulator has no notion of time
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED:
      return gpu.has_clusters();
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
      return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
      return 0;
    default:
      fail_not_implemented("device attribute", attribute);
  }
}

}  // namespace

int get_current_device() {
  ENFORCE(get_current_context(), CUDA_ERROR_INVALID_CONTEXT,
          "no context is current in this thread");
  return get_current_context()->device;
}

}  // namespace emulator

using namespace emulator;

CUresult cuInit(unsigned) {
  return run_api_call([] { get_gpu_spec(); });
}

CUresult cuDriverGetVersion(int* version) {
  return run_api_call([&] { *version = CUDA_VERSION; });
}

// Only the newest version of each function exists here.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  return run_api_call([&] {
    void* driver_library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = nullptr;
    for (const char* suffix : {"", "_v2", "_v3", "_v4"}) {
      if (!*function) *function = dlsym(driver_library, (std::string(name) + suffix).c_str());
    }
    if (status)
      *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return run_api_call([&] { *count = get_gpu_spec().device_count; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return run_api_call([&] { check_device(*device = ordinal); });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return run_api_call([&] {
    check_device(device);
    std::snprintf(name, size, "Emulated %s", get_gpu_spec().arch);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return run_api_call([&] {
    check_device(device);
    *value = get_device_attribute(attribute);
  });
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  return run_api_call([&] {
    check_device(device);
    *major = get_gpu_spec().capability / 10;
    *minor = get_gpu_spec().capability % 10;
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return run_api_call([&] {
    check_device(device);
    *bytes = kDeviceBytes;
  });
}

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return run_context_api_call([&] { *free_bytes = *total_bytes = kDeviceBytes; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return run_api_call([&] {
    check_device(device);
    primary_contexts[device] = {device, true};
    *context = &primary_contexts[device];
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return run_api_call([&] { check_device(device); });
}

#if CUDA_VERSION >= 13000
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
#else
CUresult cuCtxCreate(CUcontext* context, unsigned, CUdevice device) {
#endif
  return run_api_call([&] {
    check_device(device);
    push_context(*context = new CUctx_st{device});
  });
}

CUresult cuCtxDestroy(CUcontext context) {
  return run_api_call([&] {
    ENFORCE(context && !context->is_primary, CUDA_ERROR_INVALID_CONTEXT,
            "cannot destroy context=%p, which is null or primary", static_cast<void*>(context));
    if (get_current_context() == context) --context_depth;
    delete context;
  });
}

CUresult cuCtxDetach(CUcontext context) {
  const ApiCallScope scope;
  return cuCtxDestroy(context);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return run_api_call([&] { push_context(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return run_context_api_call([&] {
    if (context) *context = get_current_context();
    --context_depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return run_api_call([&] {
    if (context_depth) --context_depth;
    if (context) push_context(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return run_api_call([&] { *context = get_current_context(); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return run_context_api_call([&] { *device = get_current_device(); });
}

CUresult cuCtxSynchronize() {
  return run_context_api_call([] { synchronize_device(); });
}
