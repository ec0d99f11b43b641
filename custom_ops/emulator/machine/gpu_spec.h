// The limits of the emulated GPU.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "machine/fault.h"

namespace emulator {

constexpr uint32_t kMaxThreadsPerBlock = 1024;
constexpr uint32_t kRegistersPerMultiprocessor = 65536;
constexpr uint32_t kDefaultSharedBytes = 48 << 10;  // a kernel must opt in to more
constexpr uint32_t kReservedSharedBytes = 1024;     // the first bytes of each block's shared memory
constexpr uint32_t kPortableClusterSize = 8;
constexpr uint32_t kMaxClusterSize = 16;
constexpr uint32_t kMaxDevices = 8;

struct GpuSpec {
  const char* arch;
  int capability;
  uint32_t shared_bytes_per_block;
  uint32_t threads_per_multiprocessor;
  uint32_t blocks_per_multiprocessor;
  uint32_t l2_bytes;
  // Small enough that persistent kernels loop on small problems, but large enough for a cluster.
  uint32_t multiprocessor_count = kPortableClusterSize;
  uint32_t usable_multiprocessor_count = 0;  // below the reported count on a shared GPU
  uint32_t device_count = 1;                 // all devices are identical

  bool has_clusters() const { return capability >= 90; }
  uint32_t reserved_shared_bytes() const { return capability >= 80 ? kReservedSharedBytes : 0; }
  uint32_t shared_bytes_per_multiprocessor() const {
    return shared_bytes_per_block + reserved_shared_bytes();
  }
};

inline void read_count_variable(const char* variable, uint32_t max_count, uint32_t& count) {
  const char* text = std::getenv(variable);
  if (!text) return;
  char* end;
  const long number = std::strtol(text, &end, 10);
  if (*end || number < 1 || number > max_count) {
    fail(CUDA_ERROR_INVALID_VALUE, "%s=%s must be a number from 1 to %u", variable, text,
         max_count);
  }
  count = number;
}

inline GpuSpec read_gpu_spec_from_environment() {
  constexpr GpuSpec kGpuSpecs[] = {
      {"sm_75", 75, 64 << 10, 1024, 16, 4 << 20},   {"sm_80", 80, 163 << 10, 2048, 32, 40 << 20},
      {"sm_86", 86, 99 << 10, 1536, 16, 6 << 20},   {"sm_89", 89, 99 << 10, 1536, 24, 48 << 20},
      {"sm_90", 90, 227 << 10, 2048, 32, 50 << 20},
  };
  const char* arch = std::getenv("ONNXOPT_EMULATED_ARCH");
  for (GpuSpec spec : kGpuSpecs) {
    if (!arch || std::strcmp(arch, spec.arch) != 0) continue;
    read_count_variable("ONNXOPT_EMULATED_MULTIPROCESSORS", 1024, spec.multiprocessor_count);
    spec.usable_multiprocessor_count = spec.multiprocessor_count;
    read_count_variable("ONNXOPT_EMULATED_USABLE_MULTIPROCESSORS", spec.multiprocessor_count,
                        spec.usable_multiprocessor_count);
    read_count_variable("ONNXOPT_EMULATED_DEVICES", kMaxDevices, spec.device_count);
    return spec;
  }
  fail(CUDA_ERROR_NO_DEVICE,
       "ONNXOPT_EMULATED_ARCH=%s names no emulated GPU; run this under `onnxopt emulate`",
       arch ? arch : "(unset)");
}

inline const GpuSpec& get_gpu_spec() {
  static const GpuSpec spec = read_gpu_spec_from_environment();
  return spec;
}

}  // namespace emulator
