#include "torch/guard.h"

#include <cstdio>
#include <exception>
#include <stdexcept>

namespace deformkit::binding {
namespace {

// Several times our longest message. A plain array has no destructor, and needs no memory just when
// there may be none. It is not on the stack, of which a thread may have only 32 KiB.
thread_local char message[4096];

// Not inlined, so that every destructor has run by the time that it returns.
template <class Action>
[[gnu::noinline]] bool fails(const Action& action) noexcept {
  try {
    action();
    return false;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof(message), "%s", error.what());
  } catch (...) {
    std::snprintf(message, sizeof(message), "deformkit: an exception of an unknown type");
  }
  return true;
}

template <class Action>
bool warn_if_unregistered(const Action& registration) noexcept {
  const bool failed = fails(registration);
  if (failed) {
    std::fprintf(stderr,
                 "deformkit could not register its operators, probably because another copy of "
                 "it is loaded already: %s\n",
                 message);
  }
  return !failed;
}

}  // namespace

// PyTorch's own exception passes through this frame, which must therefore have nothing to destroy.
void run_guarded(BoxedKernel kernel, StableIValue* stack, uint64_t arguments, uint64_t results) {
  if (fails([&] { kernel(stack, arguments, results); })) {
    aoti_torch_check(false, __func__, __FILE__, __LINE__, message);
  }
}

Definitions::Definitions(void (*define)(Definitions&)) noexcept {
  defined_ = warn_if_unregistered([&] {
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_library_init_fragment("deformkit", __FILE__, __LINE__, &handle_));
    define(*this);
  });
}

Definitions::~Definitions() { aoti_torch_delete_library_object(handle_); }

void Definitions::implement(void (*registration)(Library&), Library& library) const noexcept {
  if (defined_) warn_if_unregistered([&] { registration(library); });
}

void Definitions::add(const std::string& schema) {
  if (aoti_torch_library_def(handle_, schema.c_str()) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("PyTorch refused to define " + schema);
  }
}

}  // namespace deformkit::binding
