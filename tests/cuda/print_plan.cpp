// Prints, as JSON, the plans of a 2D bfloat16 layer on an H100, for tools/cuda_traffic.py.
#include <iostream>

#include "cuda/conv_plan.h"
#include "emulator/gpus.h"

namespace {

void print(const deformkit::cuda::ConvPlan& plan) {
  const auto field = [](const char* name, std::int64_t value, const char* end = ", ") {
    std::cout << '"' << name << "\": " << value << end;
  };
  std::cout << '{';
  field("direct", plan.direct);
  field("columns", plan.product_tiles.columns);
  field("segment", plan.segment);
  field("bundle_groups", plan.bundle_groups);
  field("pass_images", plan.pass_images);
  field("packed_input", plan.packed_input.bytes);
  field("packed_weight", plan.packed_weight.bytes);
  field("packed_grad_output", plan.packed_grad_output.bytes);
  field("input_sums", plan.input_sums.bytes);
  field("weight_sums", plan.weight_sums.bytes);
  field("workspace", plan.workspace_bytes, "}\n");
}

}  // namespace

int main() {
  deformkit::ConvShape shape{.dtype = deformkit::DType::kBFloat16};
  std::cin >> shape.batch >> shape.in_channels >> shape.out_channels >> shape.groups >>
      shape.offset_groups;
  for (int axis = 0; axis < shape.rank; ++axis) {
    std::cin >> shape.axes[axis].input >> shape.axes[axis].output >> shape.axes[axis].kernel;
  }
  if (!std::cin) {
    std::cerr << "expected on stdin: batch, channels in and out, groups, offset groups, and for "
                 "each of two axes the sizes of input, output and kernel\n";
    return 2;
  }
  const deformkit::cuda::Context context{.device = emulator::kH100.device};
  print(deformkit::cuda::plan_conv_forward(shape, {}, context));
  print(deformkit::cuda::plan_conv_backward(shape, {}, {}, context));
}
