// Keeps our C++ exceptions inside our libraries. PyTorch may be built with another C++ runtime, as
// it is on Windows, and an exception that crosses from one runtime to another ends the process.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <string>

namespace deformkit::binding {

using Library = torch::stable::detail::StableLibrary;
using BoxedKernel = void (*)(StableIValue* stack, uint64_t arguments, uint64_t results);

// Runs `kernel`. If that throws, PyTorch raises an error of its own with the same message.
void run_guarded(BoxedKernel kernel, StableIValue* stack, uint64_t arguments, uint64_t results);

// The only way in which a function of ours may be given to PyTorch's dispatcher.
template <auto* Kernel>
void implement(Library& library, const std::string& name) {
  library.impl(name.c_str(), [](StableIValue* stack, uint64_t arguments, uint64_t results) {
    run_guarded(TORCH_BOX(Kernel), stack, arguments, results);
  });
}

// Defines operators as the library loads, for as long as this lives. No caller exists then, so a
// failure becomes a warning. It does without Library, because in PyTorch 2.10's headers that class
// does not tell when a schema is refused.
class Definitions {
 public:
  explicit Definitions(void (*define)(Definitions&)) noexcept;
  Definitions(const Definitions&) = delete;
  Definitions& operator=(const Definitions&) = delete;
  ~Definitions();

  void add(const std::string& schema);

  // Runs `registration`, unless another copy of deformkit has the operators: its kernels then stay.
  void implement(void (*registration)(Library&), Library& library) const noexcept;

 private:
  TorchLibraryHandle handle_ = nullptr;
  bool defined_ = false;
};

}  // namespace deformkit::binding
