#include "library/ops/terms.h"

namespace onnxopt {
namespace {

Term parse_term(std::string_view text) {
  const auto parts = split(text, '.');
  Term term{parse_enum<TermKind>(parts[0], "terms"), ElementType::kF32};
  const bool is_lookup = term.kind == TermKind::kLookup;
  require(parts.size() == 2u + is_lookup, "malformed term '", text, "'");
  term.element_type = parse_enum<ElementType>(parts[1], "terms");
  if (is_lookup) term.index_type = parse_enum<IndexType>(parts[2], "terms");
  require(term.index_type == IndexType::kI32 || term.index_type == IndexType::kI64,
          "index_type=", term.index_type, " is not i32 or i64");
  return term;
}

}  // namespace

std::vector<Term> read_terms(const NodeInfo& node) {
  const std::string text = node.get_string("terms");
  std::vector<Term> terms;
  for (std::string_view term_text : split(text, ',')) terms.push_back(parse_term(term_text));
  return terms;
}

}  // namespace onnxopt
