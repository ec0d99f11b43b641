// Devices, modules, copies and tensor maps. Failures throw Error.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "cuda/launcher/driver_abi.h"
#include "library/ops/window.h"

namespace onnxopt::cuda {

// Retains the device's primary context, which onnxruntime also uses.
class Device {
 public:
  explicit Device(int ordinal);
  Device(const Device&) = delete;
  ~Device();

  const std::string& arch() const { return arch_; }  // such as "sm_90"
  int sm_count() const { return sm_count_; }
  int l2_bytes() const { return l2_bytes_; }
  bool has_cooperative_launch() const { return has_cooperative_launch_; }

  // Makes the context current in this thread. The functions below require a live Scope.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    bool is_pushed_;
  };

 private:
  friend class Module;

  int ordinal_;
  int handle_;
  abi::Handle context_;
  std::string arch_;
  int sm_count_;
  int l2_bytes_;
  bool has_cooperative_launch_;
};

class Module {
 public:
  // Nodes and sessions share a module while any of them lives. A fatbin's name is its content hash.
  static std::shared_ptr<const Module> load(const Device& device, const std::filesystem::path& path,
                                            size_t bytes);

  Module(int ordinal, const std::string& fatbin);
  Module(const Module&) = delete;
  ~Module();

  abi::Handle get_function(const std::string& name, int shared_bytes) const;

 private:
  Device device_;
  abi::Handle handle_;
};

// Blocks of different kernels can share an SM only if they have the same shared memory carveout.
void prefer_shared_memory_to_l1(abi::Handle function);

int get_max_blocks_per_sm(abi::Handle function, int threads, int shared_bytes);

// Returns once the data is on the device and visible to every stream.
void upload(void* destination, const void* source, size_t bytes);
void download(void* destination, const void* source, size_t bytes);

// Describes a matrix whose boxes of `box_rows` by kBlockKBytes are swizzled in shared memory. Loads
// round float32 to the nearest TF32. With `batch_count`, the map has a third dimension. `map` is an
// output parameter because the driver requires alignment, and GCC does not align a returned
// temporary.
void encode_tensor_map(TensorMap& map, int element_bytes, const void* data, int64_t rows,
                       int64_t columns, int64_t pitch_bytes, int box_rows,
                       std::optional<int64_t> batch_count = std::nullopt);

// The same for an NHWC tensor whose pixels are `pitch_bytes` apart. A box holds one tap of each of
// `box_rows` consecutive windows.
void encode_im2col_map(TensorMap& map, int element_bytes, const void* data, int64_t channels,
                       int64_t pitch_bytes, const Window& window, const NhwcSizes& sizes,
                       int box_rows);

}  // namespace onnxopt::cuda
