#include "library/ops/view_target.h"

namespace onnxopt {
namespace {

ViewAxis parse_axis(std::string_view text) {
  const auto parts = split(text, '.');
  require(parts.size() == 2, "malformed target axis '", text, "'");
  const ViewAxis axis{parse_enum<ViewAxisKind>(parts[0], "target"),
                      parse_number<int64_t>(parts[1])};
  const int64_t min_value = axis.kind == ViewAxisKind::kSize;
  require(axis.value >= min_value && axis.value <= kMaxFeatures, "malformed target axis '", text,
          "'");
  return axis;
}

}  // namespace

std::vector<ViewAxis> read_target(const NodeInfo& node) {
  const std::string text = node.get_string("target");
  std::vector<ViewAxis> axes;
  if (text.empty()) return axes;
  for (std::string_view axis_text : split(text, ',')) axes.push_back(parse_axis(axis_text));
  return axes;
}

}  // namespace onnxopt
