// The C API's plans on the CPU, and the thread pools that run them.
#include <cstring>
#include <utility>

#include "c/plan.h"
#include "core/large_pages.h"
#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "cpu/runtime/cores.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_team.h"

namespace deformkit::c {
namespace {

using Job = std::function<void(int)>;

cpu::Isa named_isa(const char* op, const char* name) {
  if (name == nullptr) return cpu::default_isa();
  std::string available;
  for (const cpu::Isa isa : cpu::kWidestFirst) {
    if (!cpu::isa_available(isa)) continue;
    if (std::strcmp(name, cpu::isa_name(isa)) == 0) return isa;
    available += concat(available.empty() ? "" : ", ", cpu::isa_name(isa));
  }
  fail(op, "settings.isa is '", name, "' but must be a set that this CPU can run: ", available,
       ". Leave it null to get the fastest.");
}

void on_callers_pool(const char* op, const deformkit_resources& resources, int jobs,
                     const Job& job) {
  const auto run_job = [](void* data, std::size_t index) {
    (*static_cast<const Job*>(data))(static_cast<int>(index));
  };
  const int32_t status = resources.parallel_for(
      resources.pool, run_job, static_cast<std::size_t>(jobs), const_cast<Job*>(&job));
  if (status != 0) fail<RunFailure>(op, "resources.parallel_for failed: it returned ", status, ".");
}

template <class Call, class BackEndPlan>
class CpuPlan final : public deformkit_plan {
 public:
  CpuPlan(const AnyCall& planned, BackEndPlan plan, cpu::Context context)
      : deformkit_plan(planned, plan, cpu::kPlannedAlignment),
        plan_(std::move(plan)),
        context_(std::move(context)) {}

  void run(const AnyCall& bound, const deformkit_resources& resources) const override {
    std::optional<cpu::ThreadTeam> team;
    const auto parallel_for = [&](int jobs, const Job& job) {
      if (resources.parallel_for != nullptr)
        return on_callers_pool(call.op(), resources, jobs, job);
      (team ? *team : team.emplace()).run(jobs, job);
    };
    run_call(plan_, std::get<Call>(bound.checked), {resources.workspace, resources.workspace_bytes},
             cpu::Context{context_.threads, std::cref(parallel_for), context_.isa});
  }

 private:
  BackEndPlan plan_;
  cpu::Context context_;
};

}  // namespace

std::unique_ptr<deformkit_plan> plan_on_cpu(const AnyCall& call,
                                            const deformkit_settings& settings) {
  if (settings.threads < 0) {
    fail(call.op(), "settings.threads must be at least 1, or 0 for every core, but is ",
         settings.threads, ".");
  }
  const cpu::Context context{
      .threads = settings.threads > 0 ? settings.threads : cpu::usable_cores(),
      .isa = named_isa(call.op(), settings.isa)};
  const auto make = [&]<class Call>(const Call& checked) -> std::unique_ptr<deformkit_plan> {
    auto plan = plan_call(checked, context);
    return std::make_unique<CpuPlan<Call, decltype(plan)>>(call, std::move(plan), context);
  };
  return std::visit(make, call.checked);
}

}  // namespace deformkit::c

const char* deformkit_cpu_isa(int32_t index) {
  for (const auto isa : deformkit::cpu::kWidestFirst) {
    if (deformkit::cpu::isa_available(isa) && index >= 0 && index-- == 0) return isa_name(isa);
  }
  return nullptr;
}

void deformkit_prefer_large_pages(void* data, size_t bytes) {
  deformkit::prefer_large_pages(data, bytes);
}

int32_t deformkit_openmp_parallel_for(void* pool, void (*job)(void*, size_t), size_t jobs,
                                      void* data) {
  const auto* openmp = static_cast<const deformkit_openmp*>(pool);
  if (!openmp || !openmp->parallel || !openmp->thread_num || !openmp->num_threads || !job) {
    return DEFORMKIT_BAD_ARGUMENT;
  }
  auto share = [&] {
    const auto threads = static_cast<size_t>(openmp->num_threads());
    for (auto index = static_cast<size_t>(openmp->thread_num()); index < jobs; index += threads) {
      job(data, index);
    }
  };
  // The team has its default size, as libgomp ends the threads that a smaller one leaves out.
  openmp->parallel([](void* work) { (*static_cast<decltype(share)*>(work))(); }, &share, 0, 0);
  return DEFORMKIT_OK;
}
