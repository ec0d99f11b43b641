#include "library/region/body.h"

#include "library/text.h"

namespace onnxopt {
namespace {

template <class Number>
std::vector<Number> parse_numbers(std::string_view text) {
  std::vector<Number> numbers;
  for (std::string_view part : split(text, ',')) numbers.push_back(parse_number<Number>(part));
  return numbers;
}

std::string decode_percent_escapes(std::string_view text) {
  const auto parts = split(text, '%');
  std::string decoded(parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) {
    require(parts[i].size() >= 2, "'", text, "' has an incomplete percent escape");
    decoded += char(parse_number<uint8_t>(parts[i].substr(0, 2), 16));
    decoded += parts[i].substr(2);
  }
  return decoded;
}

AttributeValue parse_attribute_value(std::string_view type, std::string_view text) {
  if (type == "int") return parse_number<int64_t>(text);
  if (type == "float") return parse_number<float>(text);
  if (type == "floats") return parse_numbers<float>(text);
  require(type == "string", "the attribute type '", type, "' is unknown");
  return decode_percent_escapes(text);
}

NodeDescription parse_node(std::string_view line) {
  constexpr size_t kFirstAttribute = 4;
  const auto fields = split(line, ' ');
  require(fields.size() >= kFirstAttribute, "the body line '", line,
          "' lacks an op type, a name, inputs or outputs");
  NodeDescription node{std::string(fields[0]),
                       decode_percent_escapes(fields[1]),
                       parse_value_numbers(fields[2]),
                       split(fields[3], ',').size(),
                       {}};
  for (size_t i = kFirstAttribute; i < fields.size(); ++i) {
    const auto sides = split(fields[i], '='), key = split(sides[0], ':');
    require(sides.size() == 2 && key.size() == 2, "'", fields[i], "' is not NAME:TYPE=VALUE");
    node.attributes.insert_or_assign(std::string(key[0]), parse_attribute_value(key[1], sides[1]));
  }
  return node;
}

}  // namespace

std::vector<NodeDescription> parse_body(std::string_view text) {
  std::vector<NodeDescription> nodes;
  for (std::string_view line : split(text, '\n')) nodes.push_back(parse_node(line));
  return nodes;
}

std::vector<size_t> parse_value_numbers(std::string_view text) {
  return parse_numbers<size_t>(text);
}

}  // namespace onnxopt
