// The subset of the CUDA driver API that the launcher uses, so that the build needs no CUDA
// toolkit. A test compares it with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/kernels/common/arguments.h"

namespace onnxopt::cuda::abi {

using Result = int;
using Handle = void*;  // of a context, module, function, stream, event, graph or node

inline constexpr Result kNotReady = 600;
inline constexpr Result kCooperativeLaunchTooLarge = 720;

inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kL2CacheSize = 38;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;
inline constexpr int kCooperativeLaunch = 95;
inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kPreferredSharedPercent = 9;
inline constexpr int kStreamNonBlocking = 1;
inline constexpr int kEventDisableTiming = 2;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kPortProgrammatic = 1;
inline constexpr int kDependencyProgrammatic = 1;

inline constexpr int kLaunchCooperative = 2;
inline constexpr int kLaunchClusterDimension = 4;
inline constexpr int kLaunchProgrammaticSerialization = 6;

inline constexpr int kMapUint8 = 0;
inline constexpr int kMapUint16 = 1;
inline constexpr int kMapTf32 = 11;
inline constexpr int kMapNoInterleave = 0;
inline constexpr int kMapSwizzle128 = 3;
inline constexpr int kMapL2Promotion256 = 3;
inline constexpr int kMapFillZero = 0;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParams {
  Handle function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void** arguments;
  void** extra;
  Handle kernel;
  Handle context;
};

struct EdgeData {
  unsigned char from_port, to_port, type, reserved[5];
};

// clang-format off
#define ONNXOPT_DRIVER_FUNCTIONS(F)                                                          \
  F(cuInit, unsigned)                                                                        \
  F(cuGetErrorString, Result, const char**)                                                  \
  F(cuDeviceGet, int*, int)                                                                  \
  F(cuDeviceGetAttribute, int*, int, int)                                                    \
  F(cuDevicePrimaryCtxRetain, Handle*, int)                                                  \
  F(cuDevicePrimaryCtxRelease_v2, int)                                                       \
  F(cuCtxGetCurrent, Handle*)                                                                \
  F(cuCtxPushCurrent_v2, Handle)                                                             \
  F(cuCtxPopCurrent_v2, Handle*)                                                             \
  F(cuModuleLoadData, Handle*, const void*)                                                  \
  F(cuModuleUnload, Handle)                                                                  \
  F(cuModuleGetFunction, Handle*, Handle, const char*)                                       \
  F(cuFuncSetAttribute, Handle, int, int)                                                    \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int*, Handle, int, size_t)                  \
  F(cuStreamCreate, Handle*, unsigned)                                                       \
  F(cuStreamSynchronize, Handle)                                                             \
  F(cuStreamDestroy_v2, Handle)                                                              \
  F(cuStreamIsCapturing, Handle, int*)                                                       \
  F(cuStreamWaitEvent, Handle, Handle, unsigned)                                             \
  F(cuThreadExchangeStreamCaptureMode, int*)                                                 \
  F(cuEventCreate, Handle*, unsigned)                                                        \
  F(cuEventRecord, Handle, Handle)                                                           \
  F(cuEventQuery, Handle)                                                                    \
  F(cuEventSynchronize, Handle)                                                              \
  F(cuEventDestroy_v2, Handle)                                                               \
  F(cuGraphCreate, Handle*, unsigned)                                                        \
  F(cuGraphAddKernelNode_v2, Handle*, Handle, const Handle*, size_t,                         \
    const KernelNodeParams*)                                                                 \
  F(cuGraphKernelNodeSetAttribute, Handle, int, const void*)                                 \
  F(cuGraphAddDependencies_v2, Handle, const Handle*, const Handle*, const EdgeData*,        \
    size_t)                                                                                  \
  F(cuGraphInstantiateWithFlags, Handle*, Handle, unsigned long long)                        \
  F(cuGraphExecKernelNodeSetParams_v2, Handle, Handle, const KernelNodeParams*)              \
  F(cuGraphLaunch, Handle, Handle)                                                           \
  F(cuGraphExecDestroy, Handle)                                                              \
  F(cuGraphDestroy, Handle)                                                                  \
  F(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, Handle)                                \
  F(cuMemcpyHtoDAsync_v2, uint64_t, const void*, size_t, Handle)                             \
  F(cuMemcpyDtoH_v2, void*, uint64_t, size_t)                                                \
  F(cuTensorMapEncodeTiled, TensorMap*, int, uint32_t, void*, const uint64_t*,               \
    const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int)                   \
  F(cuTensorMapEncodeIm2col, TensorMap*, int, uint32_t, void*, const uint64_t*,              \
    const uint64_t*, const int*, const int*, uint32_t, uint32_t, const uint32_t*, int, int,  \
    int, int)                                                                                \
  F(cuLaunchKernelEx, const LaunchConfig*, Handle, void**, void**)
// clang-format on

struct Functions {
#define ONNXOPT_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  ONNXOPT_DRIVER_FUNCTIONS(ONNXOPT_DECLARE)
#undef ONNXOPT_DECLARE
};

}  // namespace onnxopt::cuda::abi
