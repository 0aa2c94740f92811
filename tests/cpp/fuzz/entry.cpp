// libFuzzer's way into the C++ API.
#include "trial.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace deformkit::fuzz;
  Choices choices({data, size});
  choices.one_of({try_conv, try_aggregate, try_conv, try_attention})(choices);
  return 0;
}
