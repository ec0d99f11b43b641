// Compiles only if the launcher's declarations agree with NVIDIA's.
#include <cuda.h>

#include <type_traits>

#include "cuda/launcher/driver_abi.h"

using namespace onnxopt::cuda;

#define ASSERT_SAME_VALUE(declared, expected) \
  static_assert(abi::declared == expected, #declared " differs from " #expected)
ASSERT_SAME_VALUE(kMultiprocessorCount, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
ASSERT_SAME_VALUE(kL2CacheSize, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
ASSERT_SAME_VALUE(kComputeCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
ASSERT_SAME_VALUE(kComputeCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
ASSERT_SAME_VALUE(kCooperativeLaunch, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
ASSERT_SAME_VALUE(kCooperativeLaunchTooLarge, CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
ASSERT_SAME_VALUE(kLaunchCooperative, CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
ASSERT_SAME_VALUE(kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
ASSERT_SAME_VALUE(kPreferredSharedPercent, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
ASSERT_SAME_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
ASSERT_SAME_VALUE(kNotReady, CUDA_ERROR_NOT_READY);
ASSERT_SAME_VALUE(kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
ASSERT_SAME_VALUE(kCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE);
ASSERT_SAME_VALUE(kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
ASSERT_SAME_VALUE(kPortProgrammatic, CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC);
ASSERT_SAME_VALUE(kDependencyProgrammatic, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC);
ASSERT_SAME_VALUE(kLaunchClusterDimension, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
ASSERT_SAME_VALUE(kLaunchProgrammaticSerialization,
                  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
ASSERT_SAME_VALUE(kMapUint8, CU_TENSOR_MAP_DATA_TYPE_UINT8);
ASSERT_SAME_VALUE(kMapUint16, CU_TENSOR_MAP_DATA_TYPE_UINT16);
ASSERT_SAME_VALUE(kMapTf32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32);
ASSERT_SAME_VALUE(kMapNoInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE);
ASSERT_SAME_VALUE(kMapSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B);
ASSERT_SAME_VALUE(kMapL2Promotion256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
ASSERT_SAME_VALUE(kMapFillZero, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);

static_assert(alignof(TensorMap) >= alignof(CUtensorMap),
              "TensorMap is less aligned than CUtensorMap");
static_assert(offsetof(abi::LaunchAttribute, value) == offsetof(CUlaunchAttribute, value),
              "LaunchAttribute::value has a different offset in cuda.h");

#define ASSERT_SAME_OFFSET(Declared, declared, Expected, expected)                 \
  static_assert(offsetof(abi::Declared, declared) == offsetof(Expected, expected), \
                #Declared "::" #declared " has a different offset from " #expected)
ASSERT_SAME_OFFSET(LaunchConfig, grid, CUlaunchConfig, gridDimX);
ASSERT_SAME_OFFSET(LaunchConfig, block, CUlaunchConfig, blockDimX);
ASSERT_SAME_OFFSET(LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
ASSERT_SAME_OFFSET(LaunchConfig, stream, CUlaunchConfig, hStream);
ASSERT_SAME_OFFSET(LaunchConfig, attributes, CUlaunchConfig, attrs);
ASSERT_SAME_OFFSET(LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);
ASSERT_SAME_OFFSET(KernelNodeParams, grid, CUDA_KERNEL_NODE_PARAMS, gridDimX);
ASSERT_SAME_OFFSET(KernelNodeParams, block, CUDA_KERNEL_NODE_PARAMS, blockDimX);
ASSERT_SAME_OFFSET(KernelNodeParams, shared_bytes, CUDA_KERNEL_NODE_PARAMS, sharedMemBytes);
ASSERT_SAME_OFFSET(KernelNodeParams, arguments, CUDA_KERNEL_NODE_PARAMS, kernelParams);
ASSERT_SAME_OFFSET(EdgeData, from_port, CUgraphEdgeData, from_port);
ASSERT_SAME_OFFSET(EdgeData, type, CUgraphEdgeData, type);
static_assert(sizeof(abi::LaunchAttribute) == sizeof(CUlaunchAttribute),
              "LaunchAttribute differs in size from CUlaunchAttribute");

// Arguments have equal sizes, and so do their pointees unless they are declared as void.
template <class Declared, class Expected>
constexpr bool is_abi_compatible() {
  if constexpr (std::is_void_v<Declared>) {
    return true;
  } else if constexpr (std::is_pointer_v<Declared> && std::is_pointer_v<Expected>) {
    return is_abi_compatible<std::remove_pointer_t<Declared>, std::remove_pointer_t<Expected>>();
  } else {
    return sizeof(Declared) == sizeof(Expected) &&
           std::is_pointer_v<Declared> == std::is_pointer_v<Expected>;
  }
}

template <class... Declared, class... Expected>
constexpr bool has_compatible_arguments(abi::Result (*)(Declared...), CUresult (*)(Expected...)) {
  return (is_abi_compatible<Declared, Expected>() && ...);
}

// cuda.h renames a function to its current version with a macro, which stringizing twice shows.
#define STRINGIZE(name) #name
#define ASSERT_SAME_FUNCTION(name, ...)                                                        \
  static_assert(has_compatible_arguments(decltype(abi::Functions::name){}, decltype(&name){}), \
                #name " has different arguments in cuda.h");                                   \
  static_assert(sizeof(#name) == sizeof(STRINGIZE(name)),                                      \
                                        #name " is " STRINGIZE(name) " in cuda.h");
ONNXOPT_DRIVER_FUNCTIONS(ASSERT_SAME_FUNCTION)
