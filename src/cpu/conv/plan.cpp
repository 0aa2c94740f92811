#include "cpu/conv/plan.h"

namespace deformkit::cpu {

Range ConvPlan::offset_groups_of(Range slices) const {
  return {channels.slice(slices.begin).first_channel / shape.offset_group_channels(),
          ceil_div(channels.slice(slices.end).first_channel, shape.offset_group_channels())};
}

int64_t ConvPlan::forward_weight_elements() const {
  if (packing == Packing::kNone) return 0;
  const Slice end = channels.slice(channels.slices());
  return packs_by_depth() ? by_depth_offset(end) : by_output_offset(end);
}

int64_t ConvPlan::weight_tasks() const {
  if (packing == Packing::kNone) return 0;
  return channels.slices() * ceil_div(shape.group_outputs(), weight_task_outputs());
}

int64_t ConvPlan::staging_tasks(int64_t images) const {
  const int64_t pixels = images * shape.input_pixels();
  // A task passes over its pixels once per block. With few channels to a block and channels-last
  // tensors it meets every cache line several times, so its pixels should stay in L2.
  const int64_t task_pixels = larger(machine.l2_bytes / (channels.columns() * real_bytes * 2), 512);
  return smaller(round_up(ceil_div(pixels, task_pixels), workers),
                 ceil_div(pixels, kPixelAlignment));
}

}  // namespace deformkit::cpu
