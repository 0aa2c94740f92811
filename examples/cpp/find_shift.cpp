// Finds how far an image has moved, by gradient descent on a deformable convolution's offsets.
#include <deformkit/simple.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <vector>

namespace dk = deformkit;

namespace {

constexpr int kSide = 64;
constexpr int kPixels = kSide * kSide;

using Shift = std::array<float, 2>;  // (dy, dx)

// A soft spot in the middle, as seen from `shift` pixels away.
std::vector<float> spot(const Shift& shift) {
  std::vector<float> image;
  for (int y = -kSide / 2; y < kSide / 2; ++y) {
    for (int x = -kSide / 2; x < kSide / 2; ++x) {
      const float distance = std::hypot(y + shift[0], x + shift[1]);
      image.push_back(std::exp(-distance * distance / 72));
    }
  }
  return image;
}

dk::View planes(std::vector<float>& values) {
  const auto channels = static_cast<std::int64_t>(values.size()) / kPixels;
  return dk::contiguous_view(values.data(), dk::DType::kFloat32, {4, {1, channels, kSide, kSide}});
}

Shift find_shift(std::vector<float> image, const std::vector<float>& target) {
  Shift shift = {0, 0};
  const float weight = 1;
  const dk::ConvInputs inputs{
      .input = planes(image),
      // Strides of 0 give every pixel the same offset.
      .offset = {shift.data(), dk::DType::kFloat32, {4, {1, 2, kSide, kSide}}, {0, 1, 0, 0}},
      .weight = dk::contiguous_view(&weight, dk::DType::kFloat32, {4, {1, 1, 1, 1}})};
  const dk::ConvOptions options;

  std::vector<float> error(kPixels);
  std::vector<float> grad_offset(2 * kPixels);
  for (int step = 0; step < 40; ++step) {
    dk::cpu::conv_forward(inputs, options, planes(error));
    for (int pixel = 0; pixel < kPixels; ++pixel) error[pixel] -= target[pixel];
    dk::cpu::conv_backward(inputs, options, planes(error), {.offset = planes(grad_offset)});
    for (int axis = 0; axis < 2; ++axis) {
      const auto plane = grad_offset.begin() + axis * kPixels;
      shift[axis] -= 0.3F * std::accumulate(plane, plane + kPixels, 0.0F);
    }
  }
  return shift;
}

}  // namespace

int main() {
  const Shift moved = {2.25F, -3.5F};
  try {
    const Shift found = find_shift(spot({0, 0}), spot(moved));
    std::printf("Moved by (%.2f, %.2f); found (%.2f, %.2f) with the %s kernels.\n", moved[0],
                moved[1], found[0], found[1], dk::cpu::isa_name(dk::cpu::default_isa()));
    return std::hypot(found[0] - moved[0], found[1] - moved[1]) < 0.02F ? 0 : 1;
  } catch (const dk::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
