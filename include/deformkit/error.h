// The exception that every deformkit function throws.
#pragma once

#include <stdexcept>

namespace deformkit {

/// A call that cannot be carried out. `what()` names the argument, what was expected, what came
/// and the likely cause. Arguments are checked before anything is written.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace deformkit
