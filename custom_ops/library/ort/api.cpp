#include "library/ort/api.h"

#include <strings.h>

namespace onnxopt {
namespace {

constexpr int kCudaResourceVersion = 3;
constexpr int kDeferredCpuAllocatorResource = 10003;
constexpr int kUseTf32Resource = 10011;

// `read(buffer, &size)` reports the size, terminator included, when the buffer is null.
template <class Read>
std::string read_string(Read read) {
  size_t size = 0;
  read(nullptr, &size);
  std::string text(size, '\0');
  read(text.data(), &size);
  text.pop_back();
  return text;
}

// Releases `status`.
bool is_ok(abi::Status* status) {
  if (!status) return true;
  abi::ReleaseStatus(status);
  return false;
}

template <class Value>
Value require_attribute(std::optional<Value> value, const char* attribute, const char* type) {
  require(value.has_value(), "attribute ", attribute, " is missing or not of type ", type);
  return *std::move(value);
}

// Releases `info`, and returns its element type.
int consume_type_info(abi::TypeInfo* info) {
  const std::unique_ptr<abi::TypeInfo, void (*)(abi::TypeInfo*)> owner(info, abi::ReleaseTypeInfo);
  const abi::TypeAndShape* tensor = nullptr;
  int type = abi::kAnyElementType;
  throw_if_failed(abi::CastTypeInfoToTensorInfo(info, &tensor));
  if (tensor) throw_if_failed(abi::GetTensorElementType(tensor, &type));
  return type;
}

size_t get_tensor_bytes(const abi::Value* value) {
  size_t byte_count;
  throw_if_failed(abi::GetTensorSizeInBytes(value, &byte_count));
  return byte_count;
}

Buffer make_buffer(void* data, size_t bytes, abi::Allocator* allocator) {
  require(data || !bytes, "out of memory while allocating ", bytes, " bytes");
  return Buffer(data, {allocator});
}

}  // namespace

void throw_if_failed(abi::Status* status) {
  if (!status) return;
  const std::string message = abi::GetErrorMessage(status);
  abi::ReleaseStatus(status);
  throw Error(message);
}

Tensor read_tensor(const abi::Value* value) {
  int element_type;
  const int64_t* dimensions;
  size_t rank;
  void* data;
  throw_if_failed(
      abi::GetTensorElementTypeAndShapeDataReference(value, &element_type, &dimensions, &rank));
  throw_if_failed(abi::GetTensorMutableData(const_cast<abi::Value*>(value), &data));
  return {data, element_type, Shape(dimensions, dimensions + rank)};
}

void ArenaDeleter::operator()(void* data) const {
  if (abi::Status* status = abi::AllocatorFree(allocator, data)) abi::ReleaseStatus(status);
}

Buffer Arena::allocate(size_t bytes) const {
  if (bypass_arena_) return allocate_from_device(bytes);
  void* data = nullptr;
  throw_if_failed(abi::AllocatorAlloc(allocator_.get(), bytes, &data));
  return make_buffer(data, bytes, allocator_.get());
}

Buffer Arena::allocate_from_device(size_t bytes) const {
  return make_buffer(allocator_->Reserve(allocator_.get(), bytes), bytes, allocator_.get());
}

int Arena::get_device_id() const {
  int id;
  throw_if_failed(abi::MemoryInfoGetId(get_memory_info(), &id));
  return id;
}

const abi::MemoryInfo* Arena::get_memory_info() const {
  const abi::MemoryInfo* info;
  throw_if_failed(abi::AllocatorGetInfo(allocator_.get(), &info));
  return info;
}

// onnxruntime does not tell an op which version of its domain the model imports, or list a node's
// attributes. So from op set 2 on, a node that needs its op set says so in an attribute.
NodeInfo::NodeInfo(const abi::KernelInfo* info, DownloadFunction* download)
    : info_(info), download_(download) {
  int64_t required_opset = 0;
  if (is_ok(abi::KernelInfoGetAttribute_int64(info_, "opset", &required_opset)) &&
      required_opset > kOpsetVersion) {
    throw_error("node '", get_name(), "' needs op set ", required_opset, " of ", kDomain,
                ", and this library has ", kOpsetVersion,
                "; upgrade onnxopt, and run `onnxopt build` again where it is deployed");
  }
}

std::string NodeInfo::get_name() const {
  return read_string([&](char* buffer, size_t* size) {
    throw_if_failed(abi::KernelInfo_GetNodeName(info_, buffer, size));
  });
}

size_t NodeInfo::get_input_count() const {
  size_t count;
  throw_if_failed(abi::KernelInfo_GetInputCount(info_, &count));
  return count;
}

void NodeInfo::require_input_count(size_t expected) const {
  const size_t count = get_input_count();
  require(count == expected, "expected ", expected, " inputs, but the node has ", count);
}

int NodeInfo::get_input_type(size_t index) const {
  abi::TypeInfo* info;
  throw_if_failed(abi::KernelInfo_GetInputTypeInfo(info_, index, &info));
  return consume_type_info(info);
}

size_t NodeInfo::get_output_count() const {
  size_t count;
  throw_if_failed(abi::KernelInfo_GetOutputCount(info_, &count));
  return count;
}

int NodeInfo::get_output_type(size_t index) const {
  abi::TypeInfo* info;
  throw_if_failed(abi::KernelInfo_GetOutputTypeInfo(info_, index, &info));
  return consume_type_info(info);
}

void NodeInfo::resolve_input_type(size_t index, ElementType& type) const {
  const int actual = get_input_type(index);
  if (type == ElementType::kF16 && actual == get_onnx_type(ElementType::kF32))
    type = ElementType::kF32;
  require(actual == get_onnx_type(type), "input ", index, " has ONNX type ", actual,
          ", but must be ", type);
}

std::optional<int64_t> NodeInfo::find_int(const char* attribute) const {
  int64_t value;
  if (!is_ok(abi::KernelInfoGetAttribute_int64(info_, attribute, &value))) return std::nullopt;
  return value;
}

std::optional<float> NodeInfo::find_float(const char* attribute) const {
  float value;
  if (!is_ok(abi::KernelInfoGetAttribute_float(info_, attribute, &value))) return std::nullopt;
  return value;
}

std::optional<std::string> NodeInfo::find_string(const char* attribute) const {
  if (size_t size = 0; !is_ok(abi::KernelInfoGetAttribute_string(info_, attribute, nullptr, &size)))
    return std::nullopt;
  return read_string([&](char* buffer, size_t* size) {
    throw_if_failed(abi::KernelInfoGetAttribute_string(info_, attribute, buffer, size));
  });
}

// onnxruntime has no query for this, so it tries to read the attribute.
bool NodeInfo::has_attribute(const char* attribute) const {
  return find_string(attribute) || find_int(attribute) || find_float(attribute);
}

int64_t NodeInfo::get_int(const char* attribute) const {
  return require_attribute(find_int(attribute), attribute, "int");
}

int64_t NodeInfo::get_size(const char* attribute, int64_t min_value) const {
  const int64_t value = get_int(attribute);
  require(min_value <= value && value <= kMaxFeatures, attribute, "=", value, " is not between ",
          min_value, " and ", kMaxFeatures);
  return value;
}

float NodeInfo::get_float(const char* attribute) const {
  return require_attribute(find_float(attribute), attribute, "float");
}

std::string NodeInfo::get_string(const char* attribute) const {
  return require_attribute(find_string(attribute), attribute, "string");
}

std::vector<float> NodeInfo::get_optional_floats(const char* attribute) const {
  size_t count = 0;
  if (!is_ok(abi::KernelInfoGetAttributeArray_float(info_, attribute, nullptr, &count))) return {};
  std::vector<float> values(count);
  throw_if_failed(abi::KernelInfoGetAttributeArray_float(info_, attribute, values.data(), &count));
  return values;
}

std::string NodeInfo::format_signature(std::string_view pattern) const {
  std::string selected, signature;
  for (std::string_view segment : split(pattern, ']')) {
    const auto parts = split(segment, '[');
    selected += parts[0];
    if (parts.size() == 1) continue;
    const auto name_and_text = split(parts[1], '?');
    if (has_attribute(std::string(name_and_text[0]).c_str())) selected += name_and_text[1];
  }
  for (std::string_view segment : split(selected, '}')) {
    const auto parts = split(segment, '{');
    signature += parts[0];
    if (parts.size() == 1) continue;
    const std::string attribute(split(parts[1], ':')[0]);
    signature += parts[1].ends_with(":d") ? std::to_string(get_int(attribute.c_str()))
                                          : get_string(attribute.c_str());
  }
  return signature;
}

const abi::Value* NodeInfo::find_constant(size_t index) const {
  int is_constant = 0;
  const abi::Value* value = nullptr;
  throw_if_failed(abi::KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  return is_constant ? value : nullptr;
}

Tensor NodeInfo::get_constant(size_t index, const char* name) const {
  const abi::Value* value = find_constant(index);
  require(value, name, " (input ", index, ") is not a constant");
  return read_tensor(value);
}

std::span<const std::byte> NodeInfo::get_constant_bytes(size_t index) const {
  const abi::Value* value = find_constant(index);
  if (!value) return {};
  return {static_cast<const std::byte*>(read_tensor(value).data), get_tensor_bytes(value)};
}

Arena NodeInfo::get_arena() const {
  const bool bypass_arena =
      find_config_entry("session.use_device_allocator_for_initializers") == "1";
  abi::Allocator* allocator;
  throw_if_failed(abi::KernelInfoGetAllocator(info_, abi::kDefaultMemory, &allocator));
  return Arena(allocator, bypass_arena);
}

// The keys, their order and the spellings of false are those that the plugin provider accepts.
bool NodeInfo::get_configured_use_tf32() const {
  for (const char* key : {"ep.cuda.use_tf32", "use_tf32"}) {
    if (const auto value = find_config_entry(key)) {
      return *value != "0" && strcasecmp(value->c_str(), "false") != 0;
    }
  }
  return true;
}

std::optional<std::string> NodeInfo::find_config_entry(const char* key) const {
  abi::KeyValuePairs* entries;
  throw_if_failed(abi::KernelInfo_GetConfigEntries(info_, &entries));
  const std::unique_ptr<abi::KeyValuePairs, void (*)(abi::KeyValuePairs*)> owner(
      entries, abi::ReleaseKeyValuePairs);
  const char* value = abi::GetKeyValue(entries, key);
  if (!value) return std::nullopt;
  return value;
}

const abi::Value* RunContext::get_input_value(size_t index) const {
  const abi::Value* value = nullptr;
  throw_if_failed(abi::KernelContext_GetInput(context_, index, &value));
  require(value, "input ", index, " is missing");
  return value;
}

Tensor RunContext::get_input(size_t index) const { return read_tensor(get_input_value(index)); }

size_t RunContext::get_input_bytes(size_t index) const {
  return get_tensor_bytes(get_input_value(index));
}

void* RunContext::allocate_output(size_t index, const Shape& shape) const {
  abi::Value* value = nullptr;
  void* data;
  throw_if_failed(
      abi::KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  require(value, "output ", index, " is missing");
  throw_if_failed(abi::GetTensorMutableData(value, &data));
  return data;
}

Buffer RunContext::allocate_workspace(const Arena& arena, size_t bytes) const {
  void* data = nullptr;
  throw_if_failed(
      abi::KernelContext_GetScratchBuffer(context_, arena.get_memory_info(), bytes, &data));
  return make_buffer(data, bytes, arena.allocator_.get());
}

void* RunContext::get_cuda_stream() const {
  void* stream;
  throw_if_failed(abi::KernelContext_GetGPUComputeStream(context_, &stream));
  return stream;
}

// Null is both `use_tf32=0` and "no such resource". The allocator resource tells them apart; the
// stream resource would not, since a user's compute stream may be the null default stream.
std::optional<bool> RunContext::query_use_tf32() const {
  const auto has_resource = [&](int id) {
    void* resource;
    throw_if_failed(abi::KernelContext_GetResource(context_, kCudaResourceVersion, id, &resource));
    return resource != nullptr;
  };
  if (has_resource(kUseTf32Resource)) return true;
  if (has_resource(kDeferredCpuAllocatorResource)) return false;
  return std::nullopt;
}

}  // namespace onnxopt
