// Stubs for the parts of the CUDA runtime, cuBLAS and cuDNN that onnxruntime's CUDA provider needs
// to start, copy tensors and capture graphs. The runtime's error codes equal the driver's.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>

extern "C" int onnxoptEmulatorReportUnsupported(const char* function, const char* reason);

namespace {

thread_local cudaError_t last_error = cudaSuccess;

cudaError_t record_error(int code) {
  if (code) last_error = static_cast<cudaError_t>(code);
  return static_cast<cudaError_t>(code);
}

// The runtime makes the primary context current in a thread that has none.
template <class... Parameters, class... Arguments>
cudaError_t forward_to_driver(CUresult (*function)(Parameters...), Arguments... arguments) {
  CUcontext context;
  cuCtxGetCurrent(&context);
  if (!context) {
    if (const cudaError_t error = cudaSetDevice(0)) return error;
  }
  return record_error(
      function((Parameters)arguments...));  // handles, enums and pointers convert one to one
}

cudaError_t reject_kernel_launch(const char* function = __builtin_FUNCTION()) {
  return record_error(onnxoptEmulatorReportUnsupported(
      function,
      "onnxruntime's own CUDA kernels cannot be emulated; onnxopt.session keeps them on the CPU"));
}

int get_device_attribute(CUdevice_attribute attribute) {
  int value = 0;
  cuDeviceGetAttribute(&value, attribute, 0);
  return value;
}

struct LibraryHandle {
  int math_mode = 0;
};

}  // namespace

extern "C" {

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorName(cudaError_t error) {
  const char* name;
  cuGetErrorName(static_cast<CUresult>(error), &name);
  return name;
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return text;
}

// The device

cudaError_t cudaSetDevice(int device) {
  CUcontext context;
  const CUresult error = cuDevicePrimaryCtxRetain(&context, device);
  return record_error(error ? error : cuCtxSetCurrent(context));
}

cudaError_t cudaGetDevice(int* device) { return forward_to_driver(cuCtxGetDevice, device); }
cudaError_t cudaGetDeviceCount(int* count) { return record_error(cuDeviceGetCount(count)); }
cudaError_t cudaDriverGetVersion(int* version) { return record_error(cuDriverGetVersion(version)); }
cudaError_t cudaRuntimeGetVersion(int* version) {
  return record_error(cuDriverGetVersion(version));
}
cudaError_t cudaDeviceSynchronize() { return forward_to_driver(cuCtxSynchronize); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return forward_to_driver(cuDeviceGetAttribute, value, attribute, device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  if (const CUresult error = cuDeviceGetName(properties->name, sizeof properties->name, device))
    return record_error(error);
  cuDeviceTotalMem(&properties->totalGlobalMem, device);
  properties->major = get_device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  properties->minor = get_device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  properties->multiProcessorCount = get_device_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties->warpSize = get_device_attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  properties->maxThreadsPerBlock = get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  properties->maxThreadsPerMultiProcessor =
      get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
  properties->sharedMemPerBlock =
      get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
  properties->sharedMemPerBlockOptin =
      get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  properties->sharedMemPerMultiprocessor =
      get_device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  properties->l2CacheSize = get_device_attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxThreadsDim[axis] =
        get_device_attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis));
    properties->maxGridSize[axis] =
        get_device_attribute(CUdevice_attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis));
  }
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return forward_to_driver(cuMemGetInfo, free_bytes, total_bytes);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = nullptr;
  return size ? forward_to_driver(cuMemAlloc, pointer, size) : cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = nullptr;
  return size ? forward_to_driver(cuMemHostAlloc, pointer, size, flags) : cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
cudaError_t cudaFree(void* pointer) { return forward_to_driver(cuMemFree, pointer); }
cudaError_t cudaFreeHost(void* pointer) { return forward_to_driver(cuMemFreeHost, pointer); }

cudaError_t cudaMemcpy(void* dst, const void* src, size_t size, cudaMemcpyKind) {
  return forward_to_driver(cuMemcpy, dst, src, size);
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return forward_to_driver(cuMemcpyAsync, dst, src, size, stream);
}

cudaError_t cudaMemset(void* dst, int value, size_t size) {
  return forward_to_driver(cuMemsetD8, dst, value, size);
}

cudaError_t cudaMemsetAsync(void* dst, int value, size_t size, cudaStream_t stream) {
  return forward_to_driver(cuMemsetD8Async, dst, value, size, stream);
}

// Streams, events and graphs

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return forward_to_driver(cuStreamCreate, stream, 0);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return forward_to_driver(cuStreamCreate, stream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return forward_to_driver(cuStreamDestroy, stream);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return forward_to_driver(cuStreamSynchronize, stream);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return forward_to_driver(cuStreamQuery, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return forward_to_driver(cuStreamWaitEvent, stream, event, flags);
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return forward_to_driver(cuEventCreate, event, 0);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return forward_to_driver(cuEventCreate, event, flags);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return forward_to_driver(cuEventDestroy, event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return forward_to_driver(cuEventSynchronize, event);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return forward_to_driver(cuEventQuery, event); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return forward_to_driver(cuEventRecord, event, stream);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return forward_to_driver(cuStreamBeginCapture, stream, mode);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return forward_to_driver(cuStreamIsCapturing, stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return forward_to_driver(cuStreamEndCapture, stream, graph);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return forward_to_driver(cuGraphInstantiate, executable, graph, 0);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return forward_to_driver(cuGraphLaunch, executable, stream);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return forward_to_driver(cuGraphDestroy, graph); }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return forward_to_driver(cuGraphExecDestroy, executable);
}

// The provider's kernels are SASS, so they can be registered but not launched. These functions
// ignore their arguments, which are therefore not declared.

void** __cudaRegisterFatBinary() {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
cudaError_t __cudaGetKernel() { return cudaSuccess; }
cudaError_t __cudaPushCallConfiguration() { return reject_kernel_launch(); }
cudaError_t __cudaLaunchKernel() { return reject_kernel_launch(); }

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return reject_kernel_launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return reject_kernel_launch();
}

// The provider creates these handles even if no node needs them. Status 0 is success.

int cublasCreate_v2(LibraryHandle** handle) {
  *handle = new LibraryHandle;
  return 0;
}

int cublasDestroy_v2(LibraryHandle* handle) {
  delete handle;
  return 0;
}

int cublasGetMathMode(LibraryHandle* handle, int* mode) {
  *mode = handle->math_mode;
  return 0;
}

int cublasSetMathMode(LibraryHandle* handle, int mode) {
  handle->math_mode = mode;
  return 0;
}

int cublasSetStream_v2(LibraryHandle*, cudaStream_t) { return 0; }
int cublasLtCreate(LibraryHandle** handle) { return cublasCreate_v2(handle); }
int cublasLtDestroy(LibraryHandle* handle) { return cublasDestroy_v2(handle); }
int cudnnCreate(LibraryHandle** handle) { return cublasCreate_v2(handle); }
int cudnnDestroy(LibraryHandle* handle) { return cublasDestroy_v2(handle); }
int cudnnSetStream(LibraryHandle*, cudaStream_t) { return 0; }

const char* cublasGetStatusName(int) { return "CUBLAS_STATUS_NOT_SUPPORTED"; }
const char* cublasGetStatusString(int) { return "the emulator has no cuBLAS"; }
const char* cudnnGetErrorString(int) { return "the emulator has no cuDNN"; }

}  // extern "C"
