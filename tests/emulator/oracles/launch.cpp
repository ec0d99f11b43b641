// The subset of the CUDA runtime that CUTLASS's host code needs to launch kernels via the driver.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>

namespace {

struct FatbinWrapper {
  int magic, version;
  const void* image;
};

struct CallConfiguration {
  dim3 grid, block;
  size_t shared_bytes;
};

const void* image;
CallConfiguration call_configuration;
CUresult last_error;

std::map<const void*, const char*>& get_kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

cudaError_t record_error(CUresult error) {
  if (error && !last_error) last_error = error;
  return static_cast<cudaError_t>(error);
}

CUfunction get_function(const void* stub) {
  static CUmodule module;
  if (!module) record_error(cuModuleLoadData(&module, image));
  CUfunction function = nullptr;
  if (module) record_error(cuModuleGetFunction(&function, module, get_kernel_names().at(stub)));
  return function;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(FatbinWrapper* wrapper) {
  image = wrapper->image;
  return const_cast<void**>(&image);
}

void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  get_kernel_names()[stub] = name;
}

void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes) {
  call_configuration = {grid, block, shared_bytes};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes) {
  *grid = call_configuration.grid, *block = call_configuration.block,
  *shared_bytes = call_configuration.shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  // The runtime's configuration has the driver's layout, except for a 64-bit shared memory size.
  const auto [x, y, z] = config->gridDim;
  const auto [block_x, block_y, block_z] = config->blockDim;
  const CUlaunchConfig converted{x,
                                 y,
                                 z,
                                 block_x,
                                 block_y,
                                 block_z,
                                 static_cast<unsigned>(config->dynamicSmemBytes),
                                 nullptr,
                                 reinterpret_cast<CUlaunchAttribute*>(config->attrs),
                                 config->numAttrs};
  return record_error(cuLaunchKernelEx(&converted, get_function(stub), arguments, nullptr));
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  const cudaLaunchConfig_t config{grid, block, shared_bytes};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes) {
  return cudaLaunchKernel(stub, grid, block, arguments, shared_bytes, nullptr);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  return record_error(
      cuFuncSetAttribute(get_function(stub), CUfunction_attribute(attribute), value));
}

cudaError_t cudaGetDevice(int* device) { return record_error(cuCtxGetDevice(device)); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return record_error(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

cudaError_t cudaGetLastError() {
  const CUresult error = last_error;
  last_error = CUDA_SUCCESS;
  return static_cast<cudaError_t>(error);
}

}  // extern "C"
