// Recovers a deformable convolution's filter from its output, by gradient descent.
#include <deformkit/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kSide = 32, kPixels = kSide * kSide, kTaps = 9 };

static void check(deformkit_status status) {
  if (status == DEFORMKIT_OK) return;
  fprintf(stderr, "%s\n", deformkit_last_error());
  exit(1);
}

static deformkit_tensor floats(float* data, int64_t shape[4]) {
  const deformkit_tensor tensor = {.data = data,
                                   .device = {DEFORMKIT_CPU, 0},
                                   .ndim = 4,
                                   .dtype = {DEFORMKIT_FLOAT, 32, 1},
                                   .shape = shape};
  return tensor;
}

static deformkit_resources resources_for(const deformkit_plan* plan) {
  deformkit_plan_info info;
  check(deformkit_plan_describe(plan, &info));
  const deformkit_resources resources = {.workspace = malloc(info.workspace_bytes),
                                         .workspace_bytes = info.workspace_bytes};
  return resources;
}

static void fill_with_noise(float* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = 2.0F * (float)rand() / (float)RAND_MAX - 1.0F;
}

int main(void) {
  static float image[kPixels], shifts[2 * kTaps * kPixels], target[kPixels], error[kPixels];
  float wanted[kTaps] = {1, 0, -1, 2, 0, -2, 1, 0, -1}, filter[kTaps] = {0}, slope[kTaps];
  fill_with_noise(image, kPixels);
  fill_with_noise(shifts, 2 * kTaps * kPixels);

  int64_t image_shape[] = {1, 1, kSide, kSide};
  int64_t offset_shape[] = {1, 2 * kTaps, kSide, kSide};
  int64_t weight_shape[] = {1, 1, 3, 3};
  const deformkit_tensor input = floats(image, image_shape), offset = floats(shifts, offset_shape);
  const deformkit_tensor grad_weight = floats(slope, weight_shape);
  deformkit_tensor weight = floats(wanted, weight_shape), output = floats(target, image_shape);
  const deformkit_tensors inputs = {{&input, &offset, &weight}};
  const deformkit_tensors gradients = {{NULL, NULL, &grad_weight}};
  deformkit_conv_options options = DEFORMKIT_CONV_DEFAULTS;
  for (int axis = 0; axis < 2; ++axis) options.padding_begin[axis] = options.padding_end[axis] = 1;

  deformkit_plan *forward, *backward;
  check(deformkit_plan_conv(&inputs, &options, NULL, NULL, &forward));
  check(deformkit_plan_conv(&inputs, &options, &gradients, NULL, &backward));
  const deformkit_resources for_forward = resources_for(forward);
  const deformkit_resources for_backward = resources_for(backward);
  check(deformkit_forward(forward, &inputs, &output, &for_forward));

  // A plan serves any tensors of the shapes that it was made for.
  weight.data = filter;
  output.data = error;
  for (int step = 0; step < 300; ++step) {
    check(deformkit_forward(forward, &inputs, &output, &for_forward));
    for (int pixel = 0; pixel < kPixels; ++pixel) error[pixel] -= target[pixel];
    check(deformkit_backward(backward, &inputs, &output, &gradients, &for_backward));
    for (int tap = 0; tap < kTaps; ++tap) filter[tap] -= 2.0F * slope[tap] / kPixels;
  }
  free(for_forward.workspace);
  free(for_backward.workspace);
  deformkit_plan_destroy(forward);
  deformkit_plan_destroy(backward);

  float squared_error = 0;
  for (int tap = 0; tap < kTaps; ++tap) {
    printf("%6.2f%s", filter[tap], tap % 3 == 2 ? "\n" : "");
    squared_error += (filter[tap] - wanted[tap]) * (filter[tap] - wanted[tap]);
  }
  return squared_error < 1e-6F ? 0 : 1;
}
