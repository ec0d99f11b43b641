// Module loading and function attributes.
#include "api/modules.h"

#include <cstring>

#include "api/entry_point.h"
#include "ptx/decoder.h"

namespace emulator {
namespace {

struct FatbinHeader {
  static constexpr uint32_t kMagic = 0xba55ed50;

  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t payload_bytes;
};

struct FatbinEntry {
  static constexpr uint16_t kPtx = 1;

  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t payload_bytes;
  uint32_t compressed_bytes;
};

template <class T>
T read_header(const char* bytes) {
  T header;
  std::memcpy(&header, bytes, sizeof header);
  return header;
}

std::vector<std::string_view> extract_ptx_texts(const char* image) {
  if (read_header<uint32_t>(image) != FatbinHeader::kMagic) {
    if (std::string_view(image).starts_with("\177ELF")) return {};
    return {image};
  }
  const auto header = read_header<FatbinHeader>(image);
  std::vector<std::string_view> texts;
  for (std::string_view remaining(image + header.header_bytes, header.payload_bytes);
       !remaining.empty();) {
    ENFORCE(remaining.size() >= sizeof(FatbinEntry), CUDA_ERROR_INVALID_IMAGE,
            "malformed fatbin: an entry header is truncated to %zu bytes", remaining.size());
    const auto entry = read_header<FatbinEntry>(remaining.data());
    ENFORCE(
        entry.header_bytes >= sizeof entry && entry.header_bytes <= remaining.size() &&
            entry.payload_bytes <= remaining.size() - entry.header_bytes,
        CUDA_ERROR_INVALID_IMAGE,
        "malformed fatbin entry: header_bytes=%u and payload_bytes=%lu, with %zu bytes remaining",
        entry.header_bytes, entry.payload_bytes, remaining.size());
    const std::string_view payload = remaining.substr(entry.header_bytes, entry.payload_bytes);
    if (entry.kind == FatbinEntry::kPtx && !entry.compressed_bytes) {
      texts.push_back(payload.substr(0, payload.find('\0')));
    }
    remaining.remove_prefix(entry.header_bytes + entry.payload_bytes);
  }
  return texts;
}

// The PTX in the image with the newest target that the emulated GPU can run.
std::string_view select_ptx(const void* image) {
  ENFORCE(image, CUDA_ERROR_INVALID_VALUE, "image is null");
  const std::vector<std::string_view> texts = extract_ptx_texts(static_cast<const char*>(image));
  ENFORCE(!texts.empty(), CUDA_ERROR_NO_BINARY_FOR_GPU,
          "the image has no plain PTX; compile with --compress-mode=none and keep PTX");
  std::string_view best_text;
  int best_capability = 0;
  for (std::string_view text : texts) {
    const auto [capability, is_arch_specific] = ptx::parse_target(text);
    const bool is_compatible = is_arch_specific ? capability == get_gpu_spec().capability
                                                : capability <= get_gpu_spec().capability;
    if (is_compatible && capability > best_capability) {
      best_text = text;
      best_capability = capability;
    }
  }
  if (best_text.empty()) {
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "code for sm_%d cannot run on %s",
         ptx::parse_target(texts[0]).capability, get_gpu_spec().arch);
  }
  return best_text;
}

int get_function_attribute(const Kernel& kernel, CUfunction_attribute attribute) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kernel.max_threads;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return kernel.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES:
      return kernel.local_bytes;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return kernel.max_dynamic_shared_bytes;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return kernel.target;
    case CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED:
      return kernel.allows_non_portable_cluster_size;
    default:
      fail_not_implemented("function attribute", attribute);
  }
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" size_t onnxoptEmulatorCountModules() { return CUmod_st::live_count; }

CUresult cuModuleLoadData(CUmodule* result, const void* image) {
  return run_context_api_call([&] {
    const ptx::Module parsed = ptx::parse_module(select_ptx(image));
    auto module = std::make_unique<CUmod_st>(get_current_device());
    for (const ptx::Entry& entry : parsed.entries) {
      module->functions.push_back(
          {std::make_shared<Kernel>(decode_kernel(parsed, entry, module->variables)),
           get_current_device()});
    }
    *result = module.release();
  });
}

CUresult cuModuleLoadDataEx(CUmodule* result, const void* image, unsigned option_count,
                            CUjit_option* options, void** values) {
  const ApiCallScope scope;
  for (unsigned i = 0; i < option_count; ++i) {
    if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
        options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) {
      values[i] = nullptr;  // nothing is compiled, so the logs are empty
    }
  }
  return cuModuleLoadData(result, image);
}

CUresult cuModuleUnload(CUmodule module) {
  return run_api_call([&] { delete module; });
}

CUresult cuModuleGetFunction(CUfunction* result, CUmodule module, const char* name) {
  return run_context_api_call([&] {
    ENFORCE(module, CUDA_ERROR_INVALID_HANDLE, "module is null");
    for (CUfunc_st& function : module->functions) {
      if (function.kernel->name != name) continue;
      *result = &function;
      return;
    }
    fail(CUDA_ERROR_NOT_FOUND, "the module has no kernel named %s", name);
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return run_api_call([&] { *value = get_function_attribute(get_kernel(function), attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return run_api_call([&] {
    Kernel& kernel = get_kernel(function);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      if (value < 0 || value + kernel.static_shared_bytes > get_gpu_spec().shared_bytes_per_block) {
        fail(CUDA_ERROR_INVALID_VALUE, "%s has %u bytes of shared memory for a block, not %ld",
             get_gpu_spec().arch, get_gpu_spec().shared_bytes_per_block,
             long{value} + kernel.static_shared_bytes);
      }
      kernel.max_dynamic_shared_bytes = value;
    } else if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) {
      require_hopper("clusters");
      kernel.allows_non_portable_cluster_size = value;
    } else if (attribute != CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      fail_not_implemented("function attribute", attribute);
    }
  });
}

// PyCUDA calls this before each launch, although the launch repeats the block shape.
CUresult cuFuncSetBlockShape(CUfunction function, int, int, int) {
  return run_api_call([&] { get_kernel(function); });
}
