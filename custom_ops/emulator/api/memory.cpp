// Allocation, memcpy and memset.
#include <cstring>

#include "api/entry_point.h"
#include "api/streams.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

CUdeviceptr to_device_pointer(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// Unified addressing: an address that is not a device address is a host pointer.
uint8_t* resolve_host_pointer(CUdeviceptr address, size_t size) {
  if (GlobalMemory::is_device_address(address))
    return get_global_memory().get_host_pointer(address, size);
  ENFORCE(address, CUDA_ERROR_INVALID_VALUE, "cannot copy %zu bytes to or from a null pointer",
          size);
  return reinterpret_cast<uint8_t*>(address);
}

// A copy with no stream is synchronous.
struct Memcpy {
  CUdeviceptr dst, src;
  size_t size;
  bool is_dst_on_device = false, is_src_on_device = false;

  CUresult run(const CUstream* stream, ApiCall call = {}) const {
    return run_context_api_call(
        [&] {
          if (!stream) check_no_active_capture();
          if (size == 0) return;
          if (is_dst_on_device) get_global_memory().get_host_pointer(dst, size);
          if (is_src_on_device) get_global_memory().get_host_pointer(src, size);
          enqueue(stream ? *stream : nullptr, [*this] {
            get_global_memory().mark_launches_complete();
            std::memmove(resolve_host_pointer(dst, size), resolve_host_pointer(src, size), size);
          });
          // A copy to pageable memory, or a synchronous one to any host memory, blocks the host.
          if (!GlobalMemory::is_device_address(dst) &&
              (!stream || !get_global_memory().find(dst, 1)))
            get_stream_clock(stream ? *stream : nullptr).synchronize_host();
        },
        call);
  }
};

template <class T>
CUresult run_memset(CUdeviceptr dst, T value, size_t count, const CUstream* stream,
                    ApiCall call = {}) {
  return run_context_api_call(
      [&] {
        if (!stream) check_no_active_capture();
        if (count == 0) return;
        ENFORCE(dst % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE,
                "memset address %#llx is not a multiple of %zu", dst, sizeof(T));
        enqueue(stream ? *stream : nullptr, [=] {
          get_global_memory().mark_launches_complete();
          std::fill_n(
              reinterpret_cast<T*>(get_global_memory().get_host_pointer(dst, count * sizeof(T))),
              count, value);
        });
      },
      call);
}

}  // namespace
}  // namespace emulator

using namespace emulator;

extern "C" size_t onnxoptEmulatorCountAllocations() {
  return get_global_memory().allocation_count();
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return run_context_api_call([&] {
    check_no_active_capture();
    *address = get_global_memory().allocate(size, get_current_device());
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return run_context_api_call([&] {
    check_no_active_capture();
    *pointer =
        reinterpret_cast<void*>(get_global_memory().allocate(size, GlobalMemory::kPinnedHost));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t size) {
  const ApiCallScope scope;
  return cuMemHostAlloc(pointer, size, 0);
}

CUresult cuMemFree(CUdeviceptr address) {
  return run_api_call([&] {
    check_no_active_capture();
    if (address) get_global_memory().deallocate(address);
  });
}

CUresult cuMemFreeHost(void* pointer) {
  const ApiCallScope scope;
  return cuMemFree(to_device_pointer(pointer));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  // Callers use this to classify pointers, so the error for host memory is not printed as a fault.
  const ApiCallScope scope;
  if (!get_global_memory().find(address, 1)) return CUDA_ERROR_INVALID_VALUE;
  return run_api_call([&] {
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      *static_cast<int*>(value) = std::max(get_global_memory().find(address, 1)->device, 0);
    } else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      *static_cast<unsigned*>(value) =
          GlobalMemory::is_device_address(address) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else {
      fail_not_implemented("pointer attribute", attribute);
    }
  });
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t size) {
  return Memcpy{dst, src, size}.run(nullptr);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
  return Memcpy{dst, src, size}.run(&stream);
}

CUresult cuMemcpyHtoD(CUdeviceptr dst, const void* src, size_t size) {
  return Memcpy{dst, to_device_pointer(src), size, true, false}.run(nullptr);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void* src, size_t size, CUstream stream) {
  return Memcpy{dst, to_device_pointer(src), size, true, false}.run(&stream);
}

CUresult cuMemcpyDtoH(void* dst, CUdeviceptr src, size_t size) {
  return Memcpy{to_device_pointer(dst), src, size, false, true}.run(nullptr);
}

CUresult cuMemcpyDtoHAsync(void* dst, CUdeviceptr src, size_t size, CUstream stream) {
  return Memcpy{to_device_pointer(dst), src, size, false, true}.run(&stream);
}

CUresult cuMemcpyDtoD(CUdeviceptr dst, CUdeviceptr src, size_t size) {
  return Memcpy{dst, src, size, true, true}.run(nullptr);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
  return Memcpy{dst, src, size, true, true}.run(&stream);
}

CUresult cuMemsetD8(CUdeviceptr dst, unsigned char value, size_t count) {
  return run_memset(dst, value, count, nullptr);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t count, CUstream stream) {
  return run_memset(dst, value, count, &stream);
}

CUresult cuMemsetD32(CUdeviceptr dst, unsigned value, size_t count) {
  return run_memset(dst, value, count, nullptr);
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned value, size_t count, CUstream stream) {
  return run_memset(dst, value, count, &stream);
}
