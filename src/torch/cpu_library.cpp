// What loading the CPU library does: it defines every released operator, and gives it CPU kernels.
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "cpu/runtime/dispatch.h"
#include "torch/guard.h"
#include "torch/kept_pages.h"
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

  // Without the kept pages, a small layer would spend a tenth of its time in PyTorch's allocator.
  // The stack is no place for its scratch either: a thread may have only 32 KiB.
  Workspace workspace(const char* op, int64_t bytes) {
    const auto size = static_cast<std::size_t>(bytes);
    kept_ = borrow_pages(size);
    if (kept_) return {kept_.get(), size};
    if (bytes > 32 * cpu::kKiB) return Scratch::workspace(op, bytes);
    small_.reset(new std::byte[size]);
    return {small_.get(), size};
  }

 private:
  BorrowedPages kept_;
  std::unique_ptr<std::byte[]> small_;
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
