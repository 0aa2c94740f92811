// The public operators of deformkit/cpu.h.
#include "cpu/conv/driver.h"
#include "cpu/gather/driver.h"
#include "deformkit/cpu.h"

namespace deformkit::cpu {

// No plan depends on an address, as the kernels load their vectors from any.
constexpr int kPlannedAlignment = 1;

}  // namespace deformkit::cpu

#define DEFORMKIT_BACK_END cpu
#include "core/entry_points.h"
