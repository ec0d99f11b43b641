// Parses attributes that are stored as text.
#pragma once

#include <charconv>

#include "library/error.h"

namespace onnxopt {

inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
    parts.push_back(text.substr(0, end));
  }
  parts.push_back(text);
  return parts;
}

template <class Number, class... Options>
Number parse_number(std::string_view text, Options... options) {
  Number value{};
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value, options...);
  require(result.ec == std::errc{} && result.ptr == end, "'", text, "' is not a valid number");
  return value;
}

template <class Enum>
Enum parse_enum(std::string_view text, const char* attribute) {
  int index = 0;
  for (std::string_view name : get_stored_names(Enum{})) {
    if (name == text) return static_cast<Enum>(index);
    ++index;
  }
  throw_error(attribute, " has the unknown name '", text,
              "'; if a newer onnxopt wrote this model, upgrade onnxopt");
}

}  // namespace onnxopt
