// Private operators that say which instruction sets the CPU library can use.
#include <torch/csrc/stable/library.h>

#include <string>
#include <vector>

#include "deformkit/cpu.h"

namespace deformkit::binding {
namespace {

std::string isa_in_use() { return cpu::isa_name(cpu::default_isa()); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa isa :
       {cpu::Isa::kAvx512, cpu::Isa::kAvx2, cpu::Isa::kNeon, cpu::Isa::kPortable}) {
    if (cpu::isa_available(isa)) names.emplace_back(cpu::isa_name(isa));
  }
  return names;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(deformkit, library) {
  library.def("_cpu_isa() -> str");
  library.def("_cpu_isas() -> str[]");
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CompositeExplicitAutograd, library) {
  library.impl("_cpu_isa", TORCH_BOX(&isa_in_use));
  library.impl("_cpu_isas", TORCH_BOX(&available_isas));
}

}  // namespace deformkit::binding
