// Kernel launches, their log, and occupancy.
#include "api/launch.h"

#include <algorithm>
#include <cstring>

#include "api/entry_point.h"
#include "api/modules.h"
#include "api/streams.h"

namespace emulator {
namespace {

Launch make_launch(const CUlaunchConfig& config, const Kernel& kernel) {
  Launch launch{
      .kernel = &kernel,
      .grid = {config.gridDimX, config.gridDimY, config.gridDimZ},
      .block = {config.blockDimX, config.blockDimY, config.blockDimZ},
      .cluster = get_volume(kernel.required_cluster) ? kernel.required_cluster : Dim3{1, 1, 1},
      .dynamic_shared_bytes = config.sharedMemBytes,
      .device = get_current_device()};
  for (unsigned i = 0; i < config.numAttrs; ++i) set_launch_attribute(launch, config.attrs[i]);
  return launch;
}

std::vector<uint8_t> pack_parameters(const Kernel& kernel, void** arguments, void** extra) {
  std::vector<uint8_t> bytes(kernel.parameter_bytes);
  if (bytes.empty()) return bytes;
  ENFORCE(!arguments != !extra, CUDA_ERROR_INVALID_VALUE,
          "exactly one of kernelParams=%p and extra=%p must be non-null",
          static_cast<void*>(arguments), static_cast<void*>(extra));
  if (arguments) {
    for (const auto [offset, size] : kernel.parameters)
      std::memcpy(&bytes[offset], *arguments++, size);
    return bytes;
  }
  const void* buffer = nullptr;
  size_t size = 0;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) size = *static_cast<size_t*>(extra[1]);
  }
  ENFORCE(buffer && size >= bytes.size(), CUDA_ERROR_INVALID_VALUE,
          "the parameter buffer at %p has size=%zu, but the kernel takes %zu bytes", buffer, size,
          bytes.size());
  std::memcpy(bytes.data(), buffer, bytes.size());
  return bytes;
}

void log_launch(const Launch& launch, bool is_replay, uint64_t prefetched_bytes) {
  const char* path = std::getenv("ONNXOPT_EMULATOR_LOG");
  if (!path || !*path) return;
  std::FILE* log = std::fopen(path, "a");
  if (!log) fail(CUDA_ERROR_INVALID_VALUE, "cannot write to %s (ONNXOPT_EMULATOR_LOG)", path);
  std::fprintf(log, R"({"kernel": "%s")", launch.kernel->name.c_str());
  for (const auto& [name, size] :
       {std::pair{"grid", launch.grid}, {"block", launch.block}, {"cluster", launch.cluster}}) {
    std::fprintf(log, R"(, "%s": [%u, %u, %u])", name, size[0], size[1], size[2]);
  }
  for (const auto& [name, is_set] : {std::pair{"dependent", launch.is_pdl},
                                     {"replayed", is_replay},
                                     {"cooperative", launch.is_cooperative}}) {
    std::fprintf(log, R"(, "%s": %s)", name, is_set ? "true" : "false");
  }
  std::fprintf(log, R"(, "prefetched_bytes": %lu)", prefetched_bytes);
  std::fprintf(log, ", \"shared_bytes\": %u, \"device\": %d}\n", launch.dynamic_shared_bytes,
               launch.device);
  std::fclose(log);
}

void launch_kernel(const CUlaunchConfig& config, CUfunction function, void** arguments,
                   void** extra) {
  enqueue(config.hStream, prepare_launch(config, function, arguments, extra));
}

}  // namespace

void set_launch_attribute(Launch& launch, const CUlaunchAttribute& attribute) {
  const CUlaunchAttributeValue& value = attribute.value;
  switch (attribute.id) {
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
      require_hopper("clusters");
      launch.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
      break;
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
      launch.is_pdl = value.programmaticStreamSerializationAllowed;
      if (launch.is_pdl) require_hopper("programmatic dependent launch");
      break;
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
      launch.is_cooperative = value.cooperative;
      break;
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE:
      break;
    default:
      fail_not_implemented("launch attribute", attribute.id);
  }
}

void check_limits(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  for (int axis = 0; axis < 3; ++axis) {
    ENFORCE(launch.grid[axis] >= 1 && launch.grid[axis] <= kMaxGrid[axis], CUDA_ERROR_INVALID_VALUE,
            "invalid grid size %s; the maximum is %s", format_dim3(launch.grid).c_str(),
            format_dim3(kMaxGrid).c_str());
    ENFORCE(launch.block[axis] >= 1 && launch.block[axis] <= kMaxBlock[axis],
            CUDA_ERROR_INVALID_VALUE, "invalid block size %s; the maximum is %s",
            format_dim3(launch.block).c_str(), format_dim3(kMaxBlock).c_str());
    ENFORCE(launch.cluster[axis] >= 1 && launch.grid[axis] % launch.cluster[axis] == 0,
            CUDA_ERROR_INVALID_CLUSTER_SIZE, "grid=%s is not a multiple of cluster=%s",
            format_dim3(launch.grid).c_str(), format_dim3(launch.cluster).c_str());
  }
  ENFORCE(get_volume(launch.block) <= kernel.max_threads &&
              (!get_volume(kernel.required_block) || launch.block == kernel.required_block),
          CUDA_ERROR_INVALID_VALUE, "block=%s violates the launch bounds of kernel %s",
          format_dim3(launch.block).c_str(), kernel.name.c_str());
  ENFORCE(
      get_volume(launch.cluster) <=
              (kernel.allows_non_portable_cluster_size ? kMaxClusterSize : kPortableClusterSize) &&
          (!get_volume(kernel.required_cluster) || launch.cluster == kernel.required_cluster),
      CUDA_ERROR_INVALID_CLUSTER_SIZE, "kernel %s does not support cluster=%s", kernel.name.c_str(),
      format_dim3(launch.cluster).c_str());
  if (launch.dynamic_shared_bytes > kernel.max_dynamic_shared_bytes) {
    fail(CUDA_ERROR_INVALID_VALUE,
         "%u bytes of dynamic shared memory exceed the %u that cuFuncSetAttribute has allowed",
         launch.dynamic_shared_bytes, kernel.max_dynamic_shared_bytes);
  }
  const uint64_t resident_block_count =
      get_max_resident_clusters(launch) * get_volume(launch.cluster);
  if (launch.is_cooperative && get_volume(launch.grid) > resident_block_count) {
    fail(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
         "a cooperative launch of %lu blocks, of which only %lu can be resident",
         get_volume(launch.grid), resident_block_count);
  }
}

KernelLaunch prepare_launch(const CUlaunchConfig& config, CUfunction function, void** arguments,
                            void** extra) {
  Launch launch = make_launch(config, get_kernel(function));
  ENFORCE(function->device == launch.device, CUDA_ERROR_INVALID_HANDLE,
          "the kernel was loaded on device %d, but the current device is %d", function->device,
          launch.device);
  ENFORCE(get_stream_device(config.hStream) == launch.device, CUDA_ERROR_INVALID_HANDLE,
          "the stream belongs to device %d, but the current device is %d",
          get_stream_device(config.hStream), launch.device);
  check_limits(launch);
  launch.parameters = pack_parameters(*launch.kernel, arguments, extra);
  return {std::move(launch), function->kernel};
}

void KernelLaunch::check_module_loaded() const {
  ENFORCE(!loaded_kernel.expired(), CUDA_ERROR_INVALID_HANDLE,
          "the module of a kernel node was unloaded");
}

void log_and_run(const Launch& launch, bool is_replay) {
  uint64_t prefetched_bytes;
  try {
    prefetched_bytes = run_grid(launch);
  } catch (const Fault&) {
    log_launch(launch, is_replay, 0);
    throw;
  }
  log_launch(launch, is_replay, prefetched_bytes);
}

}  // namespace emulator

using namespace emulator;

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void** extra) {
  return run_context_api_call([&] { launch_kernel(*config, function, arguments, extra); });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void** extra) {
  return run_context_api_call([&] {
    launch_kernel({grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream},
                  function, arguments, extra);
  });
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void** arguments) {
  return run_context_api_call([&] {
    CUlaunchAttribute cooperative{.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                                  .value = {.cooperative = 1}};
    launch_kernel(
        {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, &cooperative, 1},
        function, arguments, nullptr);
  });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, CUfunction function,
                                                     int thread_count, size_t shared_bytes) {
  return run_context_api_call([&] {
    *block_count = get_max_resident_blocks(get_kernel(function), thread_count, shared_bytes);
  });
}

CUresult cuOccupancyMaxActiveClusters(int* cluster_count, CUfunction function,
                                      const CUlaunchConfig* config) {
  return run_context_api_call([&] {
    require_hopper("clusters");
    const Launch launch = make_launch(*config, get_kernel(function));
    check_limits(launch);
    *cluster_count = get_max_resident_clusters(launch);
  });
}
