// The schemas of the operators in torch.ops.deformkit.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace deformkit::binding {

// The lines of python/deformkit/_runtime/schemas.txt, which the build compiles in.
std::span<const char* const> released_schemas();

// The schema of a private operator that takes the arguments of the released operator `model`, and
// then `more_arguments`. Without `results`, it returns what the model does.
std::string private_schema(const std::string& name, const std::string& model,
                           std::string_view more_arguments, std::string_view results = {});

}  // namespace deformkit::binding
