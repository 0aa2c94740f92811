#include "cpu/conv/staged_layout.h"

#include "cpu/runtime/machine.h"

namespace deformkit::cpu {

int64_t StagedLayout::position(const ConvShape& shape, int64_t pixel) const {
  int64_t result = origin();
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    result += modulo(pixel, shape.axes[axis].input) * pitch[axis];
    pixel = quotient(pixel, shape.axes[axis].input);
  }
  return result + pixel * image_positions;
}

StagedLayout make_staged_layout(const ConvShape& shape, int64_t most_positions) {
  StagedLayout layout;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    layout.pitch[axis] = layout.image_positions;
    layout.reach += layout.image_positions;
    layout.image_positions *= shape.axes[axis].input + 1;
  }
  layout.images = larger(smaller(most_positions / layout.image_positions, shape.batch), 1);
  if (shape.batch == 0) return layout;
  layout.plane_positions = round_up(layout.origin() + layout.images * layout.image_positions,
                                    kCacheLine / int64_t{sizeof(float)});
  return layout;
}

}  // namespace deformkit::cpu
