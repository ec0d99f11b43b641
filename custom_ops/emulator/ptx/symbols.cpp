#include "ptx/symbols.h"

#include <algorithm>
#include <cstring>

#include "machine/global_memory.h"

namespace emulator {
namespace {

uint32_t reserve_bytes(uint32_t& used_bytes, uint64_t size, uint32_t alignment) {
  const uint64_t offset = (uint64_t{used_bytes} + alignment - 1) / alignment * alignment;
  ENFORCE(offset + size < 1 << 24, CUDA_ERROR_INVALID_PTX,
          "a variable of size=%lu at offset=%lu exceeds the limit of 2^24 bytes", size, offset);
  used_bytes = offset + size;
  return offset;
}

}  // namespace

ModuleVariables::~ModuleVariables() {
  for (const auto& [name, address] : addresses_) get_global_memory().deallocate(address);
}

uint64_t ModuleVariables::resolve_variable(const ptx::Variable& variable) {
  if (const auto it = addresses_.find(variable.name); it != addresses_.end()) {
    return it->second;
  }
  const uint64_t size =
      std::max(variable.size, variable.initializer.size() * variable.element_bytes);
  const uint64_t address = get_global_memory().allocate(size, device_);
  addresses_[variable.name] = address;
  uint8_t* bytes = get_global_memory().get_host_pointer(address, size);
  std::memset(bytes, 0, size);
  for (const ptx::Term& element : variable.initializer) {
    ENFORCE(element.name.empty() && variable.element_bytes <= sizeof element.value,
            CUDA_ERROR_INVALID_PTX, "unsupported initializer of variable %s",
            variable.name.c_str());
    std::memcpy(bytes, &element.value, variable.element_bytes);
    bytes += variable.element_bytes;
  }
  return address;
}

Symbols::Symbols(const ptx::Module& module, const ptx::Entry& entry, ModuleVariables& variables,
                 Kernel& kernel)
    : module_(module), entry_(entry), module_variables_(variables), kernel_(kernel) {
  for (const ptx::Variable& parameter : entry.parameters) {
    const uint32_t offset =
        reserve_bytes(kernel.parameter_bytes, parameter.size, parameter.alignment);
    offsets_[parameter.name] = offset;
    kernel.parameters.push_back({offset, static_cast<uint32_t>(parameter.size)});
  }
}

Operand Symbols::resolve_source(const ptx::Term& term, int scope) {
  if (term.name.empty())
    return get_preloaded_register(PreloadedRegister::Source::kConstant, term.value);
  const Operand* operand = find_register(term.name, scope);
  if (const ptx::Variable* variable = operand ? nullptr : find_variable(term.name)) {
    return resolve_variable(*variable, term.value);
  }
  ENFORCE(term.value == 0, CUDA_ERROR_INVALID_PTX, "unsupported offset %ld from register %s",
          term.value, term.name.c_str());
  return operand ? *operand : resolve_special_register(term.name);
}

Operand Symbols::resolve_destination(const ptx::Term& term, int scope) {
  if (term.name == "_") return kSink;
  const Operand* operand = find_register(term.name, scope);
  if (!operand) fail(CUDA_ERROR_INVALID_PTX, "'%s' is not a register", term.name.c_str());
  return {operand->low, operand->high == kZeroRegister ? kSinkRegister : operand->high};
}

uint32_t Symbols::resolve_label(const std::string& name, int scope) const {
  for (; scope >= 0; scope = entry_.scopes[scope].parent) {
    const auto& labels = entry_.scopes[scope].labels;
    if (const auto it = labels.find(name); it != labels.end()) return it->second;
  }
  fail(CUDA_ERROR_INVALID_PTX, "unknown label %s", name.c_str());
}

void Symbols::align_dynamic_shared_memory() {
  reserve_bytes(kernel_.static_shared_bytes, 0, dynamic_shared_alignment_);
}

bool Symbols::is_predicate(const std::string& name, int scope) const {
  return get_register_bytes(name, scope) == ptx::kPredicateBytes;
}

uint32_t Symbols::get_register_bytes(const std::string& name, int& scope) const {
  const std::string range_prefix = name.substr(0, name.find_last_not_of("0123456789") + 1) + '<';
  for (; scope >= 0; scope = entry_.scopes[scope].parent) {
    const auto& declared = entry_.scopes[scope].register_bytes;
    auto it = declared.find(name);
    if (it == declared.end() && range_prefix.size() <= name.size())
      it = declared.find(range_prefix);
    if (it != declared.end()) return it->second;
  }
  return 0;
}

const Operand* Symbols::find_register(const std::string& name, int scope) {
  const uint32_t bytes = get_register_bytes(name, scope);
  if (!bytes) return nullptr;
  const auto [entry, is_new] = registers_.try_emplace({scope, name});
  if (is_new) {
    entry->second.low = kernel_.register_count++;
    if (bytes == 8) entry->second.high = kernel_.register_count++;
  }
  return &entry->second;
}

const ptx::Variable* Symbols::find_variable(const std::string& name) const {
  for (const auto* variables : {&entry_.parameters, &entry_.variables, &module_.variables}) {
    for (const ptx::Variable& variable : *variables) {
      if (variable.name == name) return &variable;
    }
  }
  return nullptr;
}

Operand Symbols::resolve_variable(const ptx::Variable& variable, int64_t offset) {
  using enum PreloadedRegister::Source;
  if (variable.space == ".global" || variable.space == ".const") {
    return get_preloaded_register(kConstant, module_variables_.resolve_variable(variable) + offset);
  }
  const bool is_shared = variable.space == ".shared";
  if (is_shared && variable.size == 0) {
    dynamic_shared_alignment_ = std::max(dynamic_shared_alignment_, variable.alignment);
    return get_preloaded_register(kDynamicShared, offset);
  }
  const auto [it, is_new] = offsets_.try_emplace(variable.name);
  if (is_new) {
    uint32_t& used_bytes = is_shared ? kernel_.static_shared_bytes : kernel_.local_bytes;
    it->second = reserve_bytes(used_bytes, variable.size, variable.alignment);
  }
  return get_preloaded_register(is_shared ? kStaticShared : kConstant, it->second + offset);
}

Operand Symbols::resolve_special_register(const std::string& name) {
  using enum PreloadedRegister::Source;
  constexpr std::pair<std::string_view, PreloadedRegister::Source> kVectorRegisters[] = {
      {"%tid.", kThreadIndex},
      {"%ntid.", kBlockSize},
      {"%ctaid.", kBlockIndex},
      {"%nctaid.", kGridSize},
      {"%cluster_ctaid.", kIndexInCluster},
      {"%cluster_nctaid.", kClusterSize},
      {"%clusterid.", kClusterIndex},
      {"%nclusterid.", kClusterCount},
  };
  constexpr std::pair<std::string_view, PreloadedRegister::Source> kScalarRegisters[] = {
      {"%laneid", kLane},
      {"%warpid", kWarp},
      {"%cluster_ctarank", kRankInCluster},
      {"%cluster_nctarank", kBlocksInCluster},
      {"%dynamic_smem_size", kDynamicSharedBytes},
  };
  const uint32_t axis = name.back() - 'x';
  for (const auto& [prefix, source] : kVectorRegisters) {
    if (axis < 3 && name.substr(0, name.size() - 1) == prefix)
      return get_preloaded_register(source, axis);
  }
  for (const auto& [register_name, source] : kScalarRegisters) {
    if (name == register_name) return get_preloaded_register(source, 0);
  }
  if (name == "WARP_SZ") return get_preloaded_register(kConstant, kWarpSize);
  fail(CUDA_ERROR_INVALID_PTX, "unsupported name %s", name.c_str());
}

Operand Symbols::get_preloaded_register(PreloadedRegister::Source source, uint64_t value) {
  const auto [entry, is_new] = preloaded_registers_.try_emplace({source, value});
  if (is_new) {
    entry->second = {kernel_.register_count, kernel_.register_count + 1};
    kernel_.register_count += 2;
    kernel_.preloaded_registers.push_back({entry->second, source, value});
  }
  return entry->second;
}

}  // namespace emulator
