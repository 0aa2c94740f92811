// Runs the AOTInductor package that make_package.py wrote, with no Python, and compares the result
// with eager PyTorch's. It names nothing of deformkit: linking the library is all that it takes.
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_file.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <exception>
#include <filesystem>
#include <iostream>

namespace {

at::Tensor read_floats(const std::filesystem::path& path) {
  const auto count = static_cast<int64_t>(std::filesystem::file_size(path) / sizeof(float));
  return at::from_file(path.string(), /*shared=*/false, count, at::kFloat);
}

bool equals_eager(const std::filesystem::path& folder) {
  torch::inductor::AOTIModelPackageLoader model((folder / "model.pt2").string());
  const at::Tensor images = read_floats(folder / "images.bin").view({-1, 3, 32, 32});
  const at::Tensor output = model.run({images}).at(0);

  const at::Tensor eager = read_floats(folder / "eager.bin").view(output.sizes());
  const auto difference = output.sub(eager).abs().max().item<float>();
  std::cout << "The output has shape " << output.sizes() << ", and differs from eager by at most "
            << difference << '\n';
  return difference < 1e-5F;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: run_package FOLDER\n";
    return 2;
  }
  try {
    return equals_eager(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
