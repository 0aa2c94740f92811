// The public operators of deformkit/cpu.h.
#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "deformkit/cpu.h"

namespace deformkit::cpu {

static Context run_context(const Context& planned, const Executor& executor) {
  return {planned.threads, executor.parallel_for ? executor.parallel_for : planned.parallel_for,
          planned.isa};
}

}  // namespace deformkit::cpu

#define DEFORMKIT_BACK_END cpu
#include "core/entry_points.h"
