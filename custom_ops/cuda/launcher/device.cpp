#include "cuda/launcher/device.h"

#include <fstream>
#include <map>
#include <mutex>

#include "cuda/launcher/driver.h"
#include "cuda/launcher/plan.h"

namespace onnxopt::cuda {
namespace {

// cuModuleLoadData takes no length, so it would read past the end of a truncated fatbin.
std::string read_fatbin(const std::filesystem::path& path, size_t bytes) {
  std::error_code error;
  if (std::filesystem::file_size(path, error) == bytes) {
    std::string fatbin(bytes, '\0');
    if (std::ifstream(path, std::ios::binary).read(fatbin.data(), bytes)) return fatbin;
  }
  throw Error(path.string() + " is missing or corrupt (expected " + std::to_string(bytes) +
              " bytes); " + kCompileHint);
}

int get_tensor_map_type(int element_bytes) {
  return element_bytes == 4 ? abi::kMapTf32 : element_bytes == 2 ? abi::kMapUint16 : abi::kMapUint8;
}

}  // namespace

Device::Device(int ordinal) : ordinal_(ordinal) {
  check_result(get_driver().cuInit(0), "initialize the driver");
  check_result(get_driver().cuDeviceGet(&handle_, ordinal),
               "find device " + std::to_string(ordinal));
  const auto get_attribute = [&](int attribute) {
    int value;
    check_result(get_driver().cuDeviceGetAttribute(&value, attribute, handle_),
                 "query a device attribute");
    return value;
  };
  arch_ = "sm_" + std::to_string(get_attribute(abi::kComputeCapabilityMajor)) +
          std::to_string(get_attribute(abi::kComputeCapabilityMinor));
  sm_count_ = get_attribute(abi::kMultiprocessorCount);
  l2_bytes_ = get_attribute(abi::kL2CacheSize);
  has_cooperative_launch_ = get_attribute(abi::kCooperativeLaunch);
  check_result(get_driver().cuDevicePrimaryCtxRetain(&context_, handle_),
               "retain the primary context of device " + std::to_string(ordinal));
}

Device::~Device() { get_driver().cuDevicePrimaryCtxRelease_v2(handle_); }

// onnxruntime has usually made the context current already.
Device::Scope::Scope(const Device& device) {
  abi::Handle current;
  check_result(get_driver().cuCtxGetCurrent(&current), "select the device");
  is_pushed_ = current != device.context_;
  if (is_pushed_) {
    check_result(get_driver().cuCtxPushCurrent_v2(device.context_), "select the device");
  }
}

Device::Scope::~Scope() {
  abi::Handle popped;
  if (is_pushed_) get_driver().cuCtxPopCurrent_v2(&popped);
}

std::shared_ptr<const Module> Module::load(const Device& device, const std::filesystem::path& path,
                                           size_t bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::filesystem::path>, std::weak_ptr<const Module>> loaded;
  const std::lock_guard lock(mutex);
  std::erase_if(loaded, [](const auto& entry) { return entry.second.expired(); });
  auto& entry = loaded[{device.ordinal_, path}];
  std::shared_ptr<const Module> module = entry.lock();
  if (!module) entry = module = std::make_shared<Module>(device.ordinal_, read_fatbin(path, bytes));
  return module;
}

Module::Module(int ordinal, const std::string& fatbin) : device_(ordinal) {
  check_result(get_driver().cuModuleLoadData(&handle_, fatbin.data()), "load the kernels",
               "the driver may be older than the nvcc that compiled them: run `onnxopt doctor`");
}

// The driver may already be unloaded at process exit, so failures are ignored.
Module::~Module() {
  if (get_driver().cuCtxPushCurrent_v2(device_.context_) != 0) return;
  get_driver().cuModuleUnload(handle_);
  abi::Handle popped;
  get_driver().cuCtxPopCurrent_v2(&popped);
}

abi::Handle Module::get_function(const std::string& name, int shared_bytes) const {
  abi::Handle function;
  check_result(get_driver().cuModuleGetFunction(&function, handle_, name.c_str()),
               "find kernel " + name, kCompileHint);
  check_result(get_driver().cuFuncSetAttribute(function, abi::kMaxDynamicSharedBytes, shared_bytes),
               "set shared_bytes=" + std::to_string(shared_bytes) + " for kernel " + name,
               kCompileHint);
  return function;
}

void prefer_shared_memory_to_l1(abi::Handle function) {
  check_result(get_driver().cuFuncSetAttribute(function, abi::kPreferredSharedPercent, 100),
               "set a kernel's shared memory carveout");
}

int get_max_blocks_per_sm(abi::Handle function, int threads, int shared_bytes) {
  int blocks;
  check_result(get_driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, threads,
                                                                        shared_bytes),
               "query a kernel's occupancy");
  return blocks;
}

// A plain cuMemcpyHtoD may return before the last bytes arrive, and onnxruntime's streams do not
// synchronize with the default stream.
void upload(void* destination, const void* source, size_t bytes) {
  abi::Handle stream;
  check_result(get_driver().cuStreamCreate(&stream, abi::kStreamNonBlocking), "create a stream");
  const std::unique_ptr<void, abi::Result (*)(abi::Handle)> owner(stream,
                                                                  get_driver().cuStreamDestroy_v2);
  const auto address = reinterpret_cast<uint64_t>(destination);
  check_result(get_driver().cuMemcpyHtoDAsync_v2(address, source, bytes, stream),
               "upload a weight");
  check_result(get_driver().cuStreamSynchronize(stream), "upload a weight");
}

void download(void* destination, const void* source, size_t bytes) {
  check_result(get_driver().cuMemcpyDtoH_v2(destination, reinterpret_cast<uint64_t>(source), bytes),
               "read a constant");
}

void encode_tensor_map(TensorMap& map, int element_bytes, const void* data, int64_t rows,
                       int64_t columns, int64_t pitch_bytes, int box_rows,
                       std::optional<int64_t> batch_count) {
  const uint64_t sizes[] = {uint64_t(columns), uint64_t(rows), uint64_t(batch_count.value_or(1))};
  const uint64_t pitches[] = {uint64_t(pitch_bytes), uint64_t(rows * pitch_bytes)};
  const uint32_t box[] = {uint32_t(kBlockKBytes / element_bytes), uint32_t(box_rows), 1};
  const uint32_t element_strides[] = {1, 1, 1};
  check_result(get_driver().cuTensorMapEncodeTiled(&map, get_tensor_map_type(element_bytes),
                                                   batch_count ? 3 : 2, const_cast<void*>(data),
                                                   sizes, pitches, box, element_strides,
                                                   abi::kMapNoInterleave, abi::kMapSwizzle128,
                                                   abi::kMapL2Promotion256, abi::kMapFillZero),
               "encode a tiled tensor map");
}

void encode_im2col_map(TensorMap& map, int element_bytes, const void* data, int64_t channels,
                       int64_t pitch_bytes, const Window& window, const NhwcSizes& sizes,
                       int box_rows) {
  const auto& [axis_h, axis_w] = window.axes;
  const uint64_t shape[] = {uint64_t(channels), uint64_t(sizes.width), uint64_t(sizes.height),
                            uint64_t(sizes.batch)};
  const uint64_t pitch = pitch_bytes,
                 pitches[] = {pitch, pitch * shape[1], pitch * shape[1] * shape[2]};
  // The bounding box of the window origins, relative to the image's first and last pixel.
  const int lower_corner[] = {-sizes.pad_left, -sizes.pad_top};
  const int upper_corner[] = {int(sizes.pad_right + 1 - axis_w.dilated_size()),
                              int(sizes.pad_bottom + 1 - axis_h.dilated_size())};
  const uint32_t element_strides[] = {1, uint32_t(axis_w.stride), uint32_t(axis_h.stride), 1};
  check_result(
      get_driver().cuTensorMapEncodeIm2col(
          &map, get_tensor_map_type(element_bytes), 4, const_cast<void*>(data), shape, pitches,
          lower_corner, upper_corner, kBlockKBytes / element_bytes, box_rows, element_strides,
          abi::kMapNoInterleave, abi::kMapSwizzle128, abi::kMapL2Promotion256, abi::kMapFillZero),
      "encode an im2col tensor map");
}

}  // namespace onnxopt::cuda
