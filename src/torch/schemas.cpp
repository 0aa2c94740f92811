#include "torch/schemas.h"

#include "core/checks.h"

namespace deformkit::binding {

std::span<const char* const> released_schemas() {
  static constexpr const char* kSchemas[] = {
#include "released_schemas.inc"
  };
  return kSchemas;
}

std::string private_schema(const std::string& name, const std::string& model,
                           std::string_view more_arguments, std::string_view results) {
  constexpr std::string_view kArrow = ") -> ";
  for (const std::string_view schema : released_schemas()) {
    if (!schema.starts_with(model + "(")) continue;
    const std::size_t arrow = schema.find(kArrow);
    return std::string(name)
        .append(schema.substr(model.size(), arrow - model.size()))
        .append(more_arguments.empty() ? "" : ", ")
        .append(more_arguments)
        .append(kArrow)
        .append(results.empty() ? schema.substr(arrow + kArrow.size()) : results);
  }
  fail("deformkit", "schemas.txt has no line for the operator ", model, ".");
}

}  // namespace deformkit::binding
