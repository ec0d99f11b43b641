// Assigns registers to the names and literals of a kernel, and addresses to its variables.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "machine/kernel.h"
#include "ptx/parser.h"

namespace emulator {

// The addresses of a module's .global and .const variables, which are allocated on first use.
class ModuleVariables {
 public:
  explicit ModuleVariables(int device) : device_(device) {}
  ModuleVariables(const ModuleVariables&) = delete;
  ~ModuleVariables();

  uint64_t resolve_variable(const ptx::Variable& variable);

 private:
  const int device_;
  std::map<std::string, uint64_t> addresses_;
};

class Symbols {
 public:
  Symbols(const ptx::Module& module, const ptx::Entry& entry, ModuleVariables& variables,
          Kernel& kernel);

  Operand resolve_source(const ptx::Term& term, int scope);
  Operand resolve_destination(const ptx::Term& term, int scope);
  bool is_predicate(const std::string& name, int scope) const;
  uint32_t resolve_label(const std::string& name, int scope) const;
  // Call after decoding every statement, when the set of referenced variables is known.
  void align_dynamic_shared_memory();

 private:
  // The size of a register, or 0 if it is undeclared. Sets `scope` to the declaring scope.
  uint32_t get_register_bytes(const std::string& name, int& scope) const;
  const Operand* find_register(const std::string& name, int scope);
  const ptx::Variable* find_variable(const std::string& name) const;
  Operand resolve_variable(const ptx::Variable& variable, int64_t offset);
  Operand resolve_special_register(const std::string& name);
  Operand get_preloaded_register(PreloadedRegister::Source source, uint64_t value);

  const ptx::Module& module_;
  const ptx::Entry& entry_;
  ModuleVariables& module_variables_;
  Kernel& kernel_;
  std::map<std::pair<int, std::string>, Operand> registers_;
  std::map<std::pair<PreloadedRegister::Source, uint64_t>, Operand> preloaded_registers_;
  std::map<std::string, uint32_t> offsets_;
  uint32_t dynamic_shared_alignment_ = 1;
};

}  // namespace emulator
