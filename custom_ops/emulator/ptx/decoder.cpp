#include "ptx/decoder.h"

#include <algorithm>

#include "instructions/instructions.h"

namespace emulator {
namespace {

const Type* find_type(std::string_view name) {
  using enum Type::Kind;
  static constexpr std::pair<std::string_view, Type> kTypes[] = {
      {"b8", {kBits, 8}},          {"b16", {kBits, 16}},     {"b32", {kBits, 32}},
      {"b64", {kBits, 64}},        {"u8", {kUnsigned, 8}},   {"u16", {kUnsigned, 16}},
      {"u32", {kUnsigned, 32}},    {"u64", {kUnsigned, 64}}, {"s8", {kSigned, 8}},
      {"s16", {kSigned, 16}},      {"s32", {kSigned, 32}},   {"s64", {kSigned, 64}},
      {"pred", {kPredicate, 1}},   {"f32", {kF32, 32}},      {"f16", {kF16, 16}},
      {"f16x2", {kF16, 16, true}}, {"bf16", {kBf16, 16}},    {"bf16x2", {kBf16, 16, true}},
      {"tf32", {kTf32, 32}},       {"e4m3", {kE4m3, 8}},     {"e4m3x2", {kE4m3, 8, true}},
  };
  for (const auto& [type_name, type] : kTypes) {
    if (name == type_name) return &type;
  }
  return nullptr;
}

void apply_directives(const ptx::Entry& entry, Kernel& kernel) {
  uint32_t min_blocks_per_multiprocessor = 1, register_limit = 255;
  bool has_bounds = false;
  for (const auto& [name, values] : entry.directives) {
    Dim3 size{1, 1, 1};
    std::copy_n(values.begin(), std::min(values.size(), size.size()), size.begin());
    ENFORCE(get_volume(size) > 0, CUDA_ERROR_INVALID_PTX, "a value of directive %s is 0",
            name.c_str());
    if (name == ".maxntid" || name == ".reqntid") {
      kernel.max_threads = std::min<uint64_t>(get_volume(size), kMaxThreadsPerBlock);
      if (name == ".reqntid") kernel.required_block = size;
      has_bounds = true;
    } else if (name == ".minnctapersm") {
      min_blocks_per_multiprocessor = size[0];
    } else if (name == ".maxnreg") {
      register_limit = size[0];
      has_bounds = true;
    } else if (name == ".reqnctapercluster") {
      kernel.required_cluster = size;
    } else if (name != ".explicitcluster" && name != ".maxclusterrank") {
      fail(CUDA_ERROR_INVALID_PTX, "unsupported directive %s", name.c_str());
    }
  }
  if (!has_bounds) return;
  if (!entry.directives.contains(".maxnreg")) {
    const uint32_t registers_per_thread =
        kRegistersPerMultiprocessor / kernel.max_threads / min_blocks_per_multiprocessor;
    register_limit = std::min(register_limit, registers_per_thread);
  }
  kernel.register_limit = register_limit / 8 * 8;
}

// Reduces each instruction's reads and writes to the registers that a wgmma result can reach.
void retain_accumulator_registers(Kernel& kernel) {
  std::vector<char> is_accumulator(kernel.register_count);
  const auto is_accumulator_register = [&](uint32_t register_index) {
    return is_accumulator[register_index];
  };
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (const Instruction& instruction : kernel.code) {
      const bool is_accumulator_move =
          instruction.kind == Instruction::Kind::kMove &&
          std::any_of(instruction.reads.begin(), instruction.reads.end(), is_accumulator_register);
      if (instruction.kind != Instruction::Kind::kWgmma && !is_accumulator_move) continue;
      for (uint32_t register_index : instruction.writes)
        has_changed |= !std::exchange(is_accumulator[register_index], true);
    }
  }
  for (Instruction& instruction : kernel.code) {
    for (auto* registers : {&instruction.reads, &instruction.writes}) {
      std::erase_if(*registers, [&](uint32_t register_index) {
        return !is_accumulator_register(register_index);
      });
    }
  }
}

}  // namespace

Decoder::Decoder(const ptx::Statement& statement, ptx::Target target, Symbols& symbols,
                 Kernel& kernel)
    : statement_(statement), target_(target), symbols_(symbols), kernel_(kernel) {
  std::string_view remaining = statement.opcode;
  for (size_t dot; (dot = remaining.rfind('.')) != remaining.npos;
       remaining = remaining.substr(0, dot)) {
    modifiers_.insert(modifiers_.begin(), remaining.substr(dot + 1));
  }
  opcode_ = remaining;
}

Instruction Decoder::decode() {
  try {
    if (!statement_.guard.name.empty()) {
      instruction_.is_guarded = true;
      instruction_.guard = symbols_.resolve_source(statement_.guard, statement_.scope).low;
      instruction_.is_guard_negated = statement_.guard.is_negated;
    }
    decode_operation();
    if (!modifiers_.empty())
      reject(("unsupported modifier ." + std::string(modifiers_[0])).c_str());
    if (count_remaining_arguments()) reject("too many operands");
  } catch (Fault& fault) {
    fault.message = "kernel " + kernel_.name + ": " + fault.message + " in: " + statement_.text;
    throw;
  }
  instruction_.text = statement_.text;
  return std::move(instruction_);
}

void Decoder::decode_operation() {
  if (opcode_ == "bra") {
    consume("uni");
    set_kind(Instruction::Kind::kBranch);
    instruction_.target = symbols_.resolve_label(consume_argument()[0].name, statement_.scope);
  } else if (opcode_ == "ret" || opcode_ == "exit") {
    set_kind(Instruction::Kind::kExit);
  } else {
    instruction_.handler = decode_handler(*this);
  }
}

bool Decoder::has_modifier(std::string_view modifier) const {
  return std::find(modifiers_.begin(), modifiers_.end(), modifier) != modifiers_.end();
}

bool Decoder::consume(std::string_view modifier) { return consume_one_of({modifier}) == 0; }

void Decoder::expect(std::string_view modifier) { expect_one_of({modifier}); }

int Decoder::consume_one_of(std::initializer_list<std::string_view> choices) {
  for (auto modifier = modifiers_.begin(); modifier != modifiers_.end(); ++modifier) {
    const auto choice = std::find(choices.begin(), choices.end(), *modifier);
    if (choice == choices.end()) continue;
    modifiers_.erase(modifier);
    return choice - choices.begin();
  }
  return -1;
}

int Decoder::expect_one_of(std::initializer_list<std::string_view> choices) {
  const int choice = consume_one_of(choices);
  check_supported(choice >= 0);
  return choice;
}

void Decoder::ignore(std::initializer_list<std::string_view> modifiers) {
  while (consume_one_of(modifiers) >= 0) continue;
}

Type Decoder::consume_type(bool allows_fp8) {
  for (std::string_view modifier : modifiers_) {
    if (const Type* type = find_type(modifier); type && (allows_fp8 || type->kind != Type::kE4m3)) {
      if (type->kind == Type::kBf16 || type->kind == Type::kTf32) require_sm_80();
      consume(modifier);
      return *type;
    }
  }
  reject("unsupported type");
}

StateSpace Decoder::consume_state_space() {
  using enum StateSpace;
  constexpr StateSpace kSpaces[] = {kGeneric,       kGlobal, kGlobal,    kShared,   kShared,
                                    kSharedCluster, kLocal,  kParameter, kParameter};
  const StateSpace space =
      kSpaces[1 + consume_one_of({"global", "const", "shared", "shared::cta", "shared::cluster",
                                  "local", "param", "param::entry"})];
  if (space == kSharedCluster) require_sm_90();
  return space;
}

bool Decoder::has_float_type() const {
  return std::any_of(modifiers_.begin(), modifiers_.end(), [](std::string_view modifier) {
    const Type* type = find_type(modifier);
    return type && type->is_float();
  });
}

const ptx::Argument& Decoder::peek_argument() const {
  if (!count_remaining_arguments() || statement_.arguments[argument_index_].empty())
    reject("too few operands");
  return statement_.arguments[argument_index_];
}

bool Decoder::is_next_predicate() const {
  return symbols_.is_predicate(peek_argument()[0].name, statement_.scope);
}

const ptx::Argument& Decoder::consume_argument() {
  const ptx::Argument& argument = peek_argument();
  ++argument_index_;
  return argument;
}

Operand Decoder::resolve_read(const ptx::Term& term) {
  if (term.is_negated) reject("unsupported negation");
  const Operand operand = symbols_.resolve_source(term, statement_.scope);
  instruction_.reads.push_back(operand.low);
  return operand;
}

Operand Decoder::consume_source() {
  check_supported(peek_argument().size() == 1);
  return consume_sources()[0];
}

Operand Decoder::consume_destination() {
  check_supported(peek_argument().size() == 1);
  return consume_destinations()[0];
}

std::vector<Operand> Decoder::consume_sources() {
  std::vector<Operand> operands;
  for (const ptx::Term& term : consume_argument()) operands.push_back(resolve_read(term));
  return operands;
}

std::vector<Operand> Decoder::consume_destinations() {
  std::vector<Operand> operands;
  for (const ptx::Term& term : consume_argument()) {
    operands.push_back(symbols_.resolve_destination(term, statement_.scope));
    instruction_.writes.push_back(operands.back().low);
  }
  return operands;
}

Predicate Decoder::consume_predicate() {
  const ptx::Term& term = consume_argument()[0];
  return {symbols_.resolve_source(term, statement_.scope).low, term.is_negated};
}

Address Decoder::consume_address(std::vector<Operand>* coordinates) {
  const ptx::Argument& terms = consume_argument();
  check_supported(coordinates || terms.size() == 1);
  for (size_t i = 1; i < terms.size(); ++i) coordinates->push_back(resolve_read(terms[i]));
  return {resolve_read({.name = terms[0].name}), terms[0].value};
}

int64_t Decoder::consume_immediate() {
  const ptx::Term& term = consume_argument()[0];
  if (!term.name.empty()) reject("expected a number");
  return term.value;
}

void Decoder::skip_cache_hint() {
  if (!consume("L2::cache_hint")) return;
  require_sm_80();
  consume_source();
}

void Decoder::require_sm_80() const {
  if (target_.capability < 80) reject("the instruction needs sm_80");
}

void Decoder::require_sm_89() const {
  if (target_.capability < 89) reject("the instruction needs sm_89");
}

void Decoder::require_sm_90() const {
  if (target_.capability < 90) reject("the instruction needs sm_90");
}

void Decoder::require_sm_90a() const {
  if (target_.capability != 90 || !target_.is_arch_specific) reject("the instruction needs sm_90a");
}

void Decoder::reject(const char* reason) const { fail(CUDA_ERROR_INVALID_PTX, "%s", reason); }

Kernel decode_kernel(const ptx::Module& module, const ptx::Entry& entry,
                     ModuleVariables& variables) {
  Kernel kernel{.name = entry.name, .target = module.target.capability};
  apply_directives(entry, kernel);
  Symbols symbols(module, entry, variables, kernel);
  for (const ptx::Statement& statement : entry.statements) {
    kernel.code.push_back(Decoder(statement, module.target, symbols, kernel).decode());
  }
  kernel.code.push_back({.kind = Instruction::Kind::kExit, .text = "(the end of the kernel)"});
  symbols.align_dynamic_shared_memory();
  ENFORCE(kernel.static_shared_bytes <= kDefaultSharedBytes, CUDA_ERROR_INVALID_PTX,
          "kernel %s has %u bytes of static shared memory; the limit is %u", kernel.name.c_str(),
          kernel.static_shared_bytes, kDefaultSharedBytes);
  kernel.max_dynamic_shared_bytes = kDefaultSharedBytes - kernel.static_shared_bytes;
  retain_accumulator_registers(kernel);
  return kernel;
}

}  // namespace emulator
