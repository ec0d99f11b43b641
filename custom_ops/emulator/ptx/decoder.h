// Decodes each statement into a handler at load time, so that execution parses no text.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

#include "machine/access.h"
#include "machine/kernel.h"
#include "ptx/parser.h"
#include "ptx/symbols.h"

namespace emulator {

struct Type {
  enum Kind { kBits, kUnsigned, kSigned, kPredicate, kF32, kF16, kBf16, kTf32, kE4m3 };

  Kind kind;
  int bits;  // of one element
  bool is_packed = false;

  bool is_float() const { return kind >= kF32; }
  int bytes() const { return bits / 8 * (is_packed ? 2 : 1); }
};

struct Address {
  Operand base;
  int64_t offset;

  uint64_t evaluate(const Warp& warp, int lane) const {
    return warp.get<uint64_t>(base, lane) + offset;
  }
};

struct Predicate {
  uint32_t register_index;
  bool is_negated;

  LaneMask get_true_lanes(const Warp& warp) const {
    return is_negated ? ~warp.get_true_lanes(register_index) : warp.get_true_lanes(register_index);
  }
};

// Decodes one statement. The opcode's decode function consumes the modifiers that it implements and
// the arguments in order. If any remain, the instruction is rejected.
class Decoder {
 public:
  Decoder(const ptx::Statement& statement, ptx::Target target, Symbols& symbols, Kernel& kernel);
  Instruction decode();

  std::string_view opcode() const { return opcode_; }
  bool has_modifier(std::string_view modifier) const;
  bool consume(std::string_view modifier);
  void expect(std::string_view modifier);
  // Returns the index in `choices` of the consumed modifier, or -1.
  int consume_one_of(std::initializer_list<std::string_view> choices);
  int expect_one_of(std::initializer_list<std::string_view> choices);
  void ignore(std::initializer_list<std::string_view> modifiers);
  Type consume_type(bool allows_fp8 = false);
  StateSpace consume_state_space();
  bool has_float_type() const;

  size_t count_remaining_arguments() const { return statement_.arguments.size() - argument_index_; }
  const ptx::Argument& peek_argument() const;
  bool is_next_predicate() const;
  Operand consume_source();
  Operand consume_destination();
  std::vector<Operand> consume_sources();
  std::vector<Operand> consume_destinations();
  Predicate consume_predicate();
  // `coordinates` receives what follows the address inside the brackets.
  Address consume_address(std::vector<Operand>* coordinates = nullptr);
  int64_t consume_immediate();
  // Cache hints affect only speed. The cache policy is the last argument.
  void skip_cache_hint();

  void require_sm_80() const;
  void require_sm_89() const;
  void require_sm_90() const;
  void require_sm_90a() const;
  void set_kind(Instruction::Kind kind) { instruction_.kind = kind; }
  void require_converged_warp() { instruction_.is_aligned = true; }
  Kernel& kernel() { return kernel_; }
  [[noreturn]] void reject(const char* reason = "unsupported form") const;
  void check_supported(bool is_supported) const {
    if (!is_supported) reject();
  }

 private:
  const ptx::Argument& consume_argument();
  Operand resolve_read(const ptx::Term& term);
  void decode_operation();

  const ptx::Statement& statement_;
  ptx::Target target_;
  Symbols& symbols_;
  Kernel& kernel_;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  size_t argument_index_ = 0;
  Instruction instruction_;
};

Kernel decode_kernel(const ptx::Module& module, const ptx::Entry& entry,
                     ModuleVariables& variables);

}  // namespace emulator
