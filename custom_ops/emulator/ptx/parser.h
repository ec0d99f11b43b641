// Parses PTX text into a syntax tree. The decoder interprets the instructions.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace emulator::ptx {

// `name`, `name+8`, `!name`, or a literal, which has no name.
struct Term {
  std::string name;
  int64_t value = 0;
  bool is_negated = false;
};

// The terms between two commas: `a`, `{a, b}`, `a|p`, `[a+8]` or `[map, {x, y}]`.
using Argument = std::vector<Term>;

struct Statement {
  Term guard;
  std::string opcode;  // with its modifiers
  std::vector<Argument> arguments;
  int scope;
  std::string text;
};

struct Variable {
  std::string space;
  std::string name;
  uint32_t element_bytes = 0;
  uint32_t alignment = 0;
  uint64_t size = 0;  // 0 for dynamic shared memory
  std::vector<Term> initializer;
};

constexpr uint32_t kPredicateBytes = 1;

struct Scope {
  int parent;
  std::map<std::string, uint32_t> register_bytes;  // `%r<9>` is stored as `%r<`
  std::map<std::string, uint32_t> labels;
};

struct Entry {
  std::string name;
  std::vector<Variable> parameters, variables;
  std::map<std::string, std::vector<uint32_t>> directives;  // such as .maxntid
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

struct Target {
  int capability = 0;
  bool is_arch_specific = false;  // sm_90a runs on no later architecture
};

struct Module {
  Target target;
  std::vector<Variable> variables;
  std::vector<Entry> entries;
};

Target parse_target(std::string_view text);
Module parse_module(std::string_view text);

}  // namespace emulator::ptx
