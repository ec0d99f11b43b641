// C++ wrappers of onnxruntime's custom-op API. Failures are thrown as Error.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "library/ort/abi.h"
#include "library/row_map.h"
#include "library/tensor.h"
#include "library/text.h"

namespace onnxopt {

namespace cuda {
class LaunchRecorder;
}

void throw_if_failed(abi::Status* status);

Tensor read_tensor(const abi::Value* value);

struct ArenaDeleter {
  abi::Allocator* allocator;
  void operator()(void* data) const;
};

// Uninitialized memory on the node's device. It must not outlive its Arena.
using Buffer = std::unique_ptr<void, ArenaDeleter>;

// The session's allocator for the node's device.
class Arena {
 public:
  // With `bypass_arena`, `allocate` takes exactly the requested bytes from the device.
  Arena(abi::Allocator* allocator, bool bypass_arena)
      : allocator_(allocator, abi::ReleaseAllocator), bypass_arena_(bypass_arena) {}

  Buffer allocate(size_t bytes) const;  // a run uses RunContext::allocate_workspace instead
  Buffer allocate_from_device(size_t bytes) const;
  int get_device_id() const;
  const abi::MemoryInfo* get_memory_info() const;  // the same for all nodes of a session

 private:
  friend class RunContext;

  std::unique_ptr<abi::Allocator, void (*)(abi::Allocator*)> allocator_;
  bool bypass_arena_;
};

class NodeInfo;

// Copies device memory of the node's device to the host.
using DownloadFunction = void(const NodeInfo& node, void* destination, const void* source,
                              size_t bytes);

// A node while its kernel is being created. A node inside a region overrides the virtual functions.
class NodeInfo {
 public:
  // `download` is null for a node on the CPU. Throws for a node of a later op set.
  NodeInfo(const abi::KernelInfo* info, DownloadFunction* download);

  virtual std::string get_name() const;
  bool is_on_cpu() const { return !download_; }

  bool has_attribute(const char* attribute) const;  // an int, a float or a string
  int64_t get_int(const char* attribute) const;
  int64_t get_size(const char* attribute, int64_t min_value) const;  // at most kMaxFeatures
  float get_float(const char* attribute) const;
  std::string get_string(const char* attribute) const;
  template <class Enum>
  Enum get_enum(const char* attribute) const {
    return parse_enum<Enum>(get_string(attribute), attribute);
  }
  virtual std::vector<float> get_optional_floats(const char* attribute) const;
  // Formats an op's SIGNATURE. Once the attributes are parsed, the result is a safe file name.
  std::string format_signature(std::string_view pattern) const;

  virtual size_t get_input_count() const;
  void require_input_count(size_t expected) const;
  virtual int get_input_type(size_t index) const;  // 0 if the input is not a tensor
  size_t get_output_count() const;
  int get_output_type(size_t index) const;
  // Throws unless the input will arrive in the declared `type`. The exception is that onnxruntime's
  // CPU provider upcasts a float16 node between float32-only neighbours: `type` then becomes kF32.
  void resolve_input_type(size_t index, ElementType& type) const;

  // Returns the data of an input that must be a constant of this type and shape.
  template <class Type>
  const void* require_constant(size_t index, Type type, const Shape& shape,
                               const char* name) const {
    const Tensor tensor = get_constant(index, name);
    require_type(tensor, type, name);
    require_shape(tensor.shape == shape, tensor, name, shape);
    return tensor.data;
  }
  virtual const abi::Value* find_constant(size_t index) const;
  std::span<const std::byte> get_constant_bytes(size_t index) const;  // empty if not a constant
  // For a constant of a node that is not on the CPU.
  void download(void* destination, const void* source, size_t bytes) const {
    download_(*this, destination, source, bytes);
  }

  Arena get_arena() const;
  // The `use_tf32` of the session's config entries, where the CUDA plugin provider keeps its
  // options.
  bool get_configured_use_tf32() const;
  std::optional<std::string> find_config_entry(const char* key) const;

 private:
  virtual std::optional<int64_t> find_int(const char* attribute) const;
  virtual std::optional<float> find_float(const char* attribute) const;
  virtual std::optional<std::string> find_string(const char* attribute) const;
  Tensor get_constant(size_t index, const char* name) const;

  const abi::KernelInfo* info_;
  DownloadFunction* download_;
};

// One run of one node. A node inside a region overrides the virtual functions.
class RunContext {
 public:
  explicit RunContext(abi::KernelContext* context) : context_(context) {}

  virtual Tensor get_input(size_t index) const;
  template <class Type>
  Tensor get_input(size_t index, Type expected_type, const char* name) const {
    Tensor tensor = get_input(index);
    require_type(tensor, expected_type, name);
    return tensor;
  }
  size_t get_input_bytes(size_t index) const;  // of onnxruntime's node
  virtual void* allocate_output(size_t index, const Shape& shape) const;
  virtual int64_t get_output_row_stride() const { return 0; }  // of output 0, as in Tensor

  // On CUDA it may be released as soon as the work that uses it is on the stream.
  Buffer allocate_workspace(const Arena& arena, size_t bytes) const;

  // Calls task(0) to task(count - 1) on onnxruntime's threads. There may be fewer workers than
  // tasks, so a task must never wait for one that has not started. Tasks must not throw.
  template <class Task>
  void parallel_for(size_t count, Task&& task) const {
    auto* erased = std::addressof(task);
    auto call = [](void* data, size_t index) { (**static_cast<decltype(erased)*>(data))(index); };
    throw_if_failed(abi::KernelContext_ParallelFor(context_, +call, count, size_t{0}, &erased));
  }

  void* get_cuda_stream() const;
  // Empty where the run's stream has no resources: in the CUDA plugin provider, and on a stream
  // from CreateSyncStreamForEpDevice.
  std::optional<bool> query_use_tf32() const;
  // If not null, it takes the run's kernels and workspace instead of the stream and the arena.
  virtual cuda::LaunchRecorder* get_launch_recorder() const { return nullptr; }
  // Empty unless the node's tensors are packed.
  virtual std::optional<RowMap> get_row_map() const { return std::nullopt; }
  // Whether the node belongs to a band chain, even one that runs node by node.
  virtual bool is_in_band_chain() const { return false; }
  // The device memory that the next GEMM of the region will read as its weight. May be empty.
  virtual std::span<const std::byte> get_next_weights() const { return {}; }

 private:
  const abi::Value* get_input_value(size_t index) const;

  abi::KernelContext* context_;
};

}  // namespace onnxopt
