// The part of onnxruntime's C ABI that the library uses. No wheel ships the real headers, and the
// function table only grows, so these indices hold for every later release.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnxopt::abi {

inline constexpr uint32_t kApiVersion = 24;

struct CustomOp;
struct Domain;
struct KernelContext;
struct KernelInfo;
struct KeyValuePairs;
struct MemoryInfo;
struct SessionOptions;
struct Status;
struct TypeAndShape;
struct TypeInfo;
struct Value;

enum ErrorCode : int { kFail = 1 };
enum MemoryType : int { kCpuInput = -2, kDefaultMemory = 0 };
enum Characteristic : int { kRequired = 0, kOptional = 1, kVariadic = 2 };
inline constexpr int kAnyElementType = 0;

// Only the leading fields: onnxruntime creates every instance.
struct Allocator {
  uint32_t version;
  void* Alloc;
  void* Free;
  void* Info;
  void* (*Reserve)(Allocator*, size_t);
};

// X(name, index in the table, result, arguments...)
#define ONNXOPT_ORT_FUNCTIONS(X)                                                                   \
  X(CreateStatus, 0, Status*, ErrorCode, const char*)                                              \
  X(GetErrorMessage, 2, const char*, const Status*)                                                \
  X(CreateCustomOpDomain, 26, Status*, const char*, Domain**)                                      \
  X(CustomOpDomain_Add, 27, Status*, Domain*, const CustomOp*)                                     \
  X(AddCustomOpDomain, 28, Status*, SessionOptions*, Domain*)                                      \
  X(GetTensorMutableData, 51, Status*, Value*, void**)                                             \
  X(CastTypeInfoToTensorInfo, 55, Status*, const TypeInfo*, const TypeAndShape**)                  \
  X(GetTensorElementType, 60, Status*, const TypeAndShape*, int*)                                  \
  X(MemoryInfoGetId, 72, Status*, const MemoryInfo*, int*)                                         \
  X(AllocatorAlloc, 75, Status*, Allocator*, size_t, void**)                                       \
  X(AllocatorFree, 76, Status*, Allocator*, void*)                                                 \
  X(AllocatorGetInfo, 77, Status*, const Allocator*, const MemoryInfo**)                           \
  X(KernelInfoGetAttribute_float, 85, Status*, const KernelInfo*, const char*, float*)             \
  X(KernelInfoGetAttribute_int64, 86, Status*, const KernelInfo*, const char*, int64_t*)           \
  X(KernelInfoGetAttribute_string, 87, Status*, const KernelInfo*, const char*, char*, size_t*)    \
  X(KernelContext_GetInput, 90, Status*, const KernelContext*, size_t, const Value**)              \
  X(KernelContext_GetOutput, 91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**) \
  X(ReleaseStatus, 93, void, Status*)                                                              \
  X(ReleaseTypeInfo, 98, void, TypeInfo*)                                                          \
  X(ReleaseAllocator, 132, void, Allocator*)                                                       \
  X(KernelInfoGetAttributeArray_float, 162, Status*, const KernelInfo*, const char*, float*,       \
    size_t*)                                                                                       \
  X(KernelContext_GetGPUComputeStream, 193, Status*, const KernelContext*, void**)                 \
  X(KernelInfo_GetInputCount, 230, Status*, const KernelInfo*, size_t*)                            \
  X(KernelInfo_GetOutputCount, 231, Status*, const KernelInfo*, size_t*)                           \
  X(KernelInfo_GetInputTypeInfo, 234, Status*, const KernelInfo*, size_t, TypeInfo**)              \
  X(KernelInfo_GetOutputTypeInfo, 235, Status*, const KernelInfo*, size_t, TypeInfo**)             \
  X(KernelInfo_GetNodeName, 244, Status*, const KernelInfo*, char*, size_t*)                       \
  X(KernelInfoGetConstantInput_tensor, 249, Status*, const KernelInfo*, size_t, int*,              \
    const Value**)                                                                                 \
  X(KernelContext_GetResource, 265, Status*, const KernelContext*, int, int, void**)               \
  X(KernelContext_ParallelFor, 274, Status*, const KernelContext*, void (*)(void*, size_t),        \
    size_t, size_t, void*)                                                                         \
  X(KernelContext_GetScratchBuffer, 277, Status*, const KernelContext*, const MemoryInfo*, size_t, \
    void**)                                                                                        \
  X(KernelInfoGetAllocator, 278, Status*, const KernelInfo*, MemoryType, Allocator**)              \
  X(GetKeyValue, 297, const char*, const KeyValuePairs*, const char*)                              \
  X(ReleaseKeyValuePairs, 300, void, KeyValuePairs*)                                               \
  X(GetTensorSizeInBytes, 318, Status*, const Value*, size_t*)                                     \
  X(KernelInfo_GetConfigEntries, 391, Status*, const KernelInfo*, KeyValuePairs**)                 \
  X(GetTensorElementTypeAndShapeDataReference, 414, Status*, const Value*, int*, const int64_t**,  \
    size_t*)

using FunctionTable = void (*const*)();

struct ApiBase {
  FunctionTable (*GetApi)(uint32_t version);
  const char* (*GetVersionString)();
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  Characteristic (*GetInputCharacteristic)(const CustomOp*, size_t);
  Characteristic (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, FunctionTable, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  void* InferOutputShapeFn;  // stays null: onnxruntime turns unknown sizes into a literal -1
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
  void* GetMayInplace;
  void* ReleaseMayInplace;
  void* GetAliasMap;
  void* ReleaseAliasMap;
};

inline FunctionTable functions = nullptr;  // set when the library is registered

#define ONNXOPT_DECLARE(name, index, Result, ...)                                     \
  template <class... Arguments>                                                       \
  Result name(Arguments... arguments) {                                               \
    return reinterpret_cast<Result (*)(__VA_ARGS__)>(functions[index])(arguments...); \
  }
ONNXOPT_ORT_FUNCTIONS(ONNXOPT_DECLARE)
#undef ONNXOPT_DECLARE

}  // namespace onnxopt::abi
