// Errors, and the text of the values in their messages.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "schema.h"

namespace onnxopt {

// Reaches the user as an onnxruntime error.
using Error = std::runtime_error;

// Formats a string, a number, a schema enum by its stored name, or a shape.
template <class Value>
std::string to_text(const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return get_stored_names(value)[static_cast<int>(value)];
  } else if constexpr (std::is_arithmetic_v<Value>) {
    return std::to_string(value);
  } else if constexpr (std::is_same_v<Value, std::vector<int64_t>>) {
    std::string text;
    for (int64_t size : value) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "[" + text + "]";
  } else {
    return std::string(value);
  }
}

template <class... Parts>
[[noreturn, gnu::cold]] void throw_error(const Parts&... message) {
  throw Error((to_text(message) + ...));
}

// The message is formatted only on failure, so a run can afford this.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw_error(message...);
}

// Calls `body`, and adds the node to the message of an error that it throws.
template <class Body>
auto name_errors(std::string_view op_type, const std::string& node_name, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    throw_error(op_type, " node '", node_name, "': ", error.what());
  }
}

}  // namespace onnxopt
