// Parses the `body` attribute of a Region. schema/region.py defines it.
#pragma once

#include <map>
#include <variant>

#include "library/error.h"

namespace onnxopt {

using AttributeValue = std::variant<int64_t, float, std::string, std::vector<float>>;

// A value's number is its index among the region's inputs, followed by all nodes' outputs.
struct NodeDescription {
  std::string op_type, name;
  std::vector<size_t> inputs;
  size_t output_count;
  std::map<std::string, AttributeValue, std::less<>> attributes;
};

std::vector<NodeDescription> parse_body(std::string_view text);
std::vector<size_t> parse_value_numbers(std::string_view text);

}  // namespace onnxopt
