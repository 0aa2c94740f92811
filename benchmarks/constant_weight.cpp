// Times a 3x3 layer's forward plan with a variable and with a constant weight, in turns, on one
// thread. Only C and C++ callers can declare a weight constant, so Python's benchmark cannot.
#include <deformkit/cpu.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <vector>

namespace dk = deformkit;

namespace {

constexpr int kRounds = 21;

struct Noise {
  explicit Noise(const dk::Sizes& sizes)
      : values(sizes[0] * sizes[1] * sizes[2] * sizes[3]),
        view(dk::contiguous_view(values.data(), dk::DType::kFloat32, sizes)) {
    std::mt19937 random(values.size());
    std::normal_distribution<float> normal;
    for (float& value : values) value = normal(random);
  }

  std::vector<float> values;
  dk::View view;
};

void compare(int channels, int side) {
  const auto map = [&](int depth) { return Noise({4, {1, depth, side, side}}); };
  const Noise input = map(channels), offset = map(18), mask = map(9), output = map(channels);
  const Noise weight({4, {channels, channels, 3, 3}});
  const dk::ConvInputs inputs{input.view, offset.view, weight.view, std::nullopt, mask.view};
  const dk::ConvOptions options{.padding_begin = {1, 1}, .padding_end = {1, 1}};
  const auto variable = dk::cpu::conv_forward_plan(inputs, options, {});
  const auto constant = dk::cpu::conv_forward_plan(inputs, options, {}, dk::Weight::kConstant);
  std::vector<std::byte> scratch(std::max(variable.workspace_bytes(), constant.workspace_bytes()));
  const auto seconds = [&](const dk::ConvForwardPlan& plan) {
    const auto start = std::chrono::steady_clock::now();
    plan.run(inputs, output.view, {scratch.data(), scratch.size()});
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<double> ratios(kRounds);
  for (double& ratio : ratios) ratio = seconds(variable) / seconds(constant);
  std::sort(ratios.begin(), ratios.end());
  std::printf("%d channels, %dx%d: %.2f times as fast with a constant weight\n", channels, side,
              side, ratios[kRounds / 2]);
}

}  // namespace

int main() {
  for (const int channels : {64, 512}) {
    for (const int side : {2, 4, 7, 14, 25}) compare(channels, side);
  }
}
