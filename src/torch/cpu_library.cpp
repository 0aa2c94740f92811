// What loading the CPU library does: it defines every released operator, and gives it CPU kernels.
#include <optional>
#include <string>
#include <vector>

#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "cpu/runtime/dispatch.h"
#include "torch/guard.h"
#include "torch/kernels.h"
#include "torch/schemas.h"

namespace deformkit::binding {
namespace {

void on_pytorch_threads(int jobs, const std::function<void(int)>& job) {
  torch::stable::parallel_for(0, jobs, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) job(static_cast<int>(index));
  });
}

// PyTorch's intra-op pool, with the thread count that torch.set_num_threads gave, and a workspace.
class CpuScope : public Scratch {
 public:
  using Scratch::Scratch;

  const cpu::Context& context() const { return context_; }

  // A small layer would spend a tenth of its time in the allocator.
  Workspace workspace(const char* op, int64_t bytes) {
    if (bytes > int64_t{sizeof(on_stack_)}) return Scratch::workspace(op, bytes);
    return {on_stack_, static_cast<std::size_t>(bytes)};
  }

 private:
  std::byte on_stack_[32 * cpu::kKiB];
  cpu::Context context_{static_cast<int>(torch::stable::get_num_threads()), on_pytorch_threads};
};

std::string isa_in_use() { return cpu::isa_name(cpu::default_isa()); }

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const cpu::Isa isa : cpu::kWidestFirst) {
    if (cpu::isa_available(isa)) names.emplace_back(cpu::isa_name(isa));
  }
  return names;
}

std::string plans_name(const std::string& name) { return "_" + name + "_plans_cpu"; }

void define_operators(Definitions& definitions) {
  for (const char* schema : released_schemas()) definitions.add(schema);
  for_each_operator([&]<auto>(const std::string& name) {
    definitions.add(private_schema(plans_name(name), name, "", kPlansResults));
  });
  definitions.add("_cpu_isa() -> str");
  definitions.add("_cpu_isas() -> str[]");
}

void implement_operators(Library& library) {
  for_each_operator([&]<auto Read>(const std::string& name) {
    using Own = Kernels<Read, CpuScope>;
    implement<&Own::forward>(library, name);
    implement<&Own::backward>(library, name + "_backward");
    implement<&Own::plans>(library, plans_name(name));
  });
}

// These take no tensor, so no device's key can select them.
void implement_queries(Library& library) {
  implement<&isa_in_use>(library, "_cpu_isa");
  implement<&available_isas>(library, "_cpu_isas");
}

const Definitions kDefinitions(define_operators);

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(deformkit, CPU, library) {
  kDefinitions.implement(implement_operators, library);
}

STABLE_TORCH_LIBRARY_IMPL(deformkit, CompositeExplicitAutograd, library) {
  kDefinitions.implement(implement_queries, library);
}

}  // namespace deformkit::binding
