// The exceptions that deformkit's functions throw.
#pragma once

#include <stdexcept>

namespace deformkit {

/// A call that cannot be carried out. `what()` names the argument, what was expected, what came
/// and the likely cause. Arguments are checked before anything is written.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The host or the GPU cannot provide the memory that a sound call needs.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// The GPU, or a library that it uses, failed a sound call. The results may be partly written.
class RunFailure : public Error {
 public:
  using Error::Error;
};

}  // namespace deformkit
