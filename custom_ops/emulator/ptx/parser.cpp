#include "ptx/parser.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <cstdlib>

#include "machine/fault.h"

namespace emulator::ptx {
namespace {

class Tokenizer {
 public:
  explicit Tokenizer(std::string_view text) : text_(text) { advance(); }

  std::string_view peek() const { return token_; }
  bool is_at_end() const { return token_.empty(); }
  bool is_at_directive() const { return token_.starts_with('.'); }
  bool is_at_number() const { return !is_at_end() && std::isdigit(token_[0]); }

  std::string_view consume_token() {
    if (is_at_end()) reject("unexpected end of input");
    const std::string_view token = token_;
    advance();
    return token;
  }
  bool consume(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }
  void expect(std::string_view token) {
    if (!consume(token)) reject("expected " + std::string(token));
  }
  void skip_line() {
    end_ = std::min(text_.find('\n', end_), text_.size());
    advance();
  }
  // Skips a declaration, up to its semicolon or through its body.
  void skip_declaration() {
    for (int depth = 0;;) {
      const std::string_view token = consume_token();
      depth += (token == "{") - (token == "}");
      if (depth == 0 && (token == ";" || token == "}")) return;
    }
  }

  [[noreturn]] void reject(const std::string& reason) const {
    const long line = 1 + std::count(text_.begin(), text_.begin() + end_, '\n');
    fail(CUDA_ERROR_INVALID_PTX, "cannot parse line %ld of the PTX at '%s': %s", line,
         std::string(token_).c_str(), reason.c_str());
  }

 private:
  static bool is_name_character(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) || c == '_' || c == '$' || c == '%';
  }
  bool is_next_text(std::string_view pattern) const {
    return text_.substr(end_).starts_with(pattern);
  }
  void skip_past(std::string_view pattern) {
    const size_t position = text_.find(pattern, end_ + 1);
    end_ = position == text_.npos ? text_.size() : position + pattern.size();
  }

  void advance() {
    while (end_ < text_.size()) {
      if (is_next_text("//")) {
        skip_past("\n");
      } else if (is_next_text("/*")) {
        skip_past("*/");
      } else if (std::isspace(static_cast<unsigned char>(text_[end_]))) {
        ++end_;
      } else {
        break;
      }
    }
    const size_t start = end_;
    if (is_next_text("\"")) {
      skip_past("\"");
    } else if (end_ < text_.size()) {
      // Dots join the parts of an opcode, but each one starts a new directive.
      const char first = text_[end_++];
      while ((is_name_character(first) || first == '.') && end_ < text_.size()) {
        if (is_next_text("::")) {
          end_ += 2;
        } else if (is_name_character(text_[end_]) || (text_[end_] == '.' && first != '.')) {
          ++end_;
        } else {
          break;
        }
      }
    }
    token_ = text_.substr(start, end_ - start);
  }

  std::string_view text_, token_;
  size_t end_ = 0;
};

int64_t parse_number(Tokenizer& tokens) {
  const bool is_negative = tokens.consume("-");
  if (!tokens.is_at_number()) tokens.reject("expected a number");
  const std::string text(tokens.peek());
  char* end;
  uint64_t bits;
  if (text.starts_with("0f") || text.starts_with("0F")) {
    bits = std::strtoull(text.c_str() + 2, &end, 16) ^ (is_negative ? 1u << 31 : 0);
  } else if (text.find('.') != text.npos) {
    bits = std::bit_cast<uint32_t>(std::strtof(text.c_str(), &end) * (is_negative ? -1 : 1));
  } else {
    bits = std::strtoull(text.c_str(), &end, 0);
    if (is_negative) bits = -bits;
    if (*end == 'U') ++end;
  }
  if (*end) tokens.reject("unsupported number");
  tokens.consume_token();
  return bits;
}

Term parse_term(Tokenizer& tokens) {
  Term term;
  term.is_negated = tokens.consume("!");
  if (tokens.is_at_number() || tokens.peek() == "-") {
    term.value = parse_number(tokens);
  } else {
    term.name = tokens.consume_token();
  }
  while (tokens.consume("+") || tokens.peek() == "-") term.value += parse_number(tokens);
  return term;
}

// Reads up to a comma or semicolon that is outside all brackets.
Argument parse_argument(Tokenizer& tokens) {
  Argument terms;
  for (int depth = 0; tokens.peek() != ";" && (depth > 0 || tokens.peek() != ",");) {
    if (tokens.consume("{") || tokens.consume("[") || tokens.consume("(")) {
      ++depth;
    } else if (tokens.consume("}") || tokens.consume("]") || tokens.consume(")")) {
      --depth;
    } else if (!tokens.consume(",") && !tokens.consume("|")) {
      terms.push_back(parse_term(tokens));
    }
  }
  return terms;
}

// The size of `.b32`, `.f16x2`, `.pred` and so on, or 0 for another directive.
uint32_t get_type_bytes(std::string_view directive) {
  if (directive == ".pred") return kPredicateBytes;
  const size_t digit_position = directive.find_first_of("0123456789");
  const std::string_view prefix = directive.substr(0, digit_position);
  if (digit_position == directive.npos ||
      (prefix != ".b" && prefix != ".u" && prefix != ".s" && prefix != ".f" && prefix != ".bf")) {
    return 0;
  }
  return std::atoi(&directive[digit_position]) / 8 * (directive.ends_with("x2") ? 2 : 1);
}

Variable parse_variable(Tokenizer& tokens) {
  Variable variable;
  variable.space = tokens.consume_token();
  bool is_pointee_attribute = false;
  while (tokens.is_at_directive()) {
    if (tokens.consume(".align")) {
      const uint32_t alignment = parse_number(tokens);
      if (!is_pointee_attribute) variable.alignment = alignment;
    } else if (tokens.consume(".ptr") || tokens.consume(".global")) {
      is_pointee_attribute = true;
    } else if ((variable.element_bytes = get_type_bytes(tokens.peek()))) {
      tokens.consume_token();
    } else {
      tokens.reject("unsupported declaration");
    }
  }
  if (!variable.element_bytes) tokens.reject("expected a type");
  variable.name = tokens.consume_token();
  variable.size = variable.element_bytes;
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  while (tokens.consume("[")) {
    variable.size *= tokens.peek() == "]" ? 0 : parse_number(tokens);
    tokens.expect("]");
  }
  if (tokens.consume("=")) variable.initializer = parse_argument(tokens);
  return variable;
}

void parse_registers(Tokenizer& tokens, Scope& scope) {
  const uint32_t bytes = get_type_bytes(tokens.peek());
  if (bytes == 0 || bytes > 8) tokens.reject("unsupported register type");
  tokens.consume_token();
  do {
    std::string name(tokens.consume_token());
    if (tokens.consume("<")) {
      parse_number(tokens);
      tokens.expect(">");
      name += '<';
    }
    scope.register_bytes[name] = bytes;
  } while (tokens.consume(","));
  tokens.expect(";");
}

// For messages: one line, with the long register lists of wgmma truncated.
std::string abbreviate_statement(std::string_view source) {
  constexpr size_t kMaxLength = 160;
  std::string text;
  for (char c : source.substr(0, kMaxLength)) {
    if (!std::isspace(static_cast<unsigned char>(c))) {
      text += c;
    } else if (!text.ends_with(' ')) {
      text += ' ';
    }
  }
  return source.size() > kMaxLength ? text + "..." : text;
}

void parse_statement_or_label(Tokenizer& tokens, Entry& entry, int scope) {
  const char* start = tokens.peek().data();
  Statement statement{.scope = scope};
  if (tokens.consume("@")) statement.guard = parse_term(tokens);
  statement.opcode = tokens.consume_token();
  if (tokens.consume(":")) {
    entry.scopes[scope].labels[statement.opcode] = entry.statements.size();
    return;
  }
  while (tokens.is_at_directive()) statement.opcode += tokens.consume_token();
  while (tokens.peek() != ";") {
    statement.arguments.push_back(parse_argument(tokens));
    tokens.consume(",");
  }
  statement.text = abbreviate_statement({start, tokens.consume_token().data()});
  entry.statements.push_back(std::move(statement));
}

void parse_body(Tokenizer& tokens, Entry& entry) {
  int scope = -1;
  do {
    const std::string_view token = tokens.peek();
    if (tokens.consume("{")) {
      entry.scopes.push_back({.parent = scope});
      scope = entry.scopes.size() - 1;
    } else if (scope < 0) {
      tokens.reject("expected the kernel's body");
    } else if (tokens.consume("}")) {
      scope = entry.scopes[scope].parent;
    } else if (tokens.consume(".reg")) {
      parse_registers(tokens, entry.scopes[scope]);
    } else if (token == ".shared" || token == ".local" || token == ".param") {
      entry.variables.push_back(parse_variable(tokens));
    } else if (token == ".loc") {
      tokens.skip_line();
    } else if (token == ".pragma") {
      tokens.skip_declaration();
    } else if (tokens.is_at_directive()) {
      tokens.reject("unsupported directive");
    } else if (!tokens.consume(";")) {
      parse_statement_or_label(tokens, entry, scope);
    }
  } while (scope >= 0);
}

Entry parse_entry(Tokenizer& tokens) {
  Entry entry;
  entry.name = tokens.consume_token();
  if (tokens.consume("(")) {
    while (!tokens.consume(")")) {
      entry.parameters.push_back(parse_variable(tokens));
      tokens.consume(",");
    }
  }
  while (tokens.is_at_directive()) {
    std::vector<uint32_t>& values = entry.directives[std::string(tokens.consume_token())];
    while (tokens.is_at_number()) {
      values.push_back(parse_number(tokens));
      tokens.consume(",");
    }
  }
  parse_body(tokens, entry);
  return entry;
}

}  // namespace

Target parse_target(std::string_view text) {
  Tokenizer tokens(text);
  tokens.expect(".version");
  tokens.consume_token();
  tokens.expect(".target");
  if (!tokens.peek().starts_with("sm_")) tokens.reject("expected an architecture");
  const std::string number(tokens.consume_token().substr(3));
  return {std::atoi(number.c_str()), number.ends_with('a')};
}

Module parse_module(std::string_view text) {
  Module module{.target = parse_target(text)};
  for (Tokenizer tokens(text); !tokens.is_at_end();) {
    const std::string_view token = tokens.peek();
    if (token == ".version" || token == ".target" || token == ".address_size" || token == ".file") {
      tokens.skip_line();
    } else if (token == ".visible" || token == ".extern" || token == ".weak" || token == ";") {
      tokens.consume_token();
    } else if (token == ".func" || token == ".section" || token == ".pragma") {
      tokens.skip_declaration();  // a kernel that calls a function is rejected at its `call`
    } else if (token == ".shared" || token == ".global" || token == ".const") {
      module.variables.push_back(parse_variable(tokens));
    } else if (tokens.consume(".entry")) {
      module.entries.push_back(parse_entry(tokens));
    } else {
      tokens.reject("unsupported directive");
    }
  }
  return module;
}

}  // namespace emulator::ptx
