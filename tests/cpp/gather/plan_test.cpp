// The scratch that a gather plans for.
#include <gtest/gtest.h>

#include "cpu/runtime/machine.h"

namespace deformkit::testing {
namespace {

TEST(GatherPlan, ScratchStaysWithinThreeImagesAtAnyBatchAndThreadCount) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    for (const int64_t batch : {1, 3, 1000}) {
      for (const int threads : {1, 2, 64}) {
        const int64_t pixels = 22223;
        const auto view = [&](const Sizes& sizes) {
          return contiguous_view<void>(nullptr, dtype, sizes);
        };
        const View value = view({4, {batch, pixels, 8, 32}});
        const View locations = view({6, {batch, pixels, 8, 1, 16, 2}});
        const View weights = view({5, locations.sizes.values});
        EXPECT_LE(cpu::attention_backward_plan({value, locations, weights}, {{1, pixels}},
                                               {value, locations, weights}, {threads})
                      .workspace_bytes(),
                  3 * pixels * 256 * 4 + threads * 2 * cpu::kMiB + cpu::kMiB * threads / 16);
      }
    }
  }
}

}  // namespace
}  // namespace deformkit::testing
