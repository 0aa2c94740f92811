// The columns route with PyTorch's real operators as its multiplier. The emulated GPU's memory is
// the host's, so they run on CPU tensors, through the same code as on a GPU.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "harness.h"
#include "torch/products.h"

// PyTorch keeps its operator tables until the process ends.
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {  // NOLINT
  return "detect_leaks=0";
}

namespace deformkit::testing {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

int widening_products = 0;

// PyTorch has this operator's schema on every device, but a kernel only on GPUs. This one checks
// what that one does, and multiplies with the plain form.
Tensor widening_bmm(const Tensor& left, const Tensor& right, ScalarType dtype, Tensor out) {
  EXPECT_TRUE(dtype == ScalarType::Float && out.scalar_type() == dtype);
  EXPECT_TRUE(left.scalar_type() == right.scalar_type() && left.element_size() == 2);
  ++widening_products;
  TORCH_ERROR_CODE_CHECK(aoti_torch_cpu_bmm_out(out.get(), torch::stable::to(left, dtype).get(),
                                                torch::stable::to(right, dtype).get()));
  return out;
}

cuda::ConvContext pytorch_context(const cuda::Context& context = {}) {
  return {context, binding::pytorch_multiplier(torch::stable::empty({1}))};
}

class PyTorchProducts : public ::testing::TestWithParam<DType> {};

INSTANTIATE_TEST_SUITE_P(DTypes, PyTorchProducts,
                         ::testing::Values(DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                           DType::kFloat64));

// With one pixel or one output, a matrix's strides no longer say whether it is transposed.
TEST_P(PyTorchProducts, GiveTheReferencesResultsOverGroupsAndChunks) {
  Random random(1);
  emulator::reset_machine();
  widening_products = 0;
  for (ConvCase test_case : {case_3x3(3, 20, 7, 5), case_3x3(2, 18, 15, 4, 3, 2),
                             case_3x3(1, 16, 2, 2, 2), case_3x3(1, 8, 8, 1)}) {
    test_case.dtype = GetParam();
    test_case.mixed = true;
    const ConvProblem problem = make_problem(test_case, random);
    for (const int64_t chunk_bytes : {0, test_case.batch > 1 ? 20000 : 1}) {
      cuda::ConvContext context = pytorch_context();
      context.chunk_bytes = chunk_bytes;
      ConvResults results(problem, &random);
      run_conv(problem, results, context);
      EXPECT_EQ(find_mismatch(problem, results, sample_dtype(problem, context)), "")
          << describe(test_case) << "\n"
          << explain(problem, context);
    }
  }
  EXPECT_GT(emulator::machine().count("sample_columns"), 8);
  EXPECT_EQ(emulator::machine().count("product"), 0);
  EXPECT_EQ(widening_products > 0, element_size(GetParam()) == 2);
}

TEST(PyTorchProduct, NamesTheOperatorWhenPyTorchRefuses) {
  emulator::reset_machine();
  const cuda::ConvContext context = pytorch_context();
  HostTensor matrix(Sizes{3, {1, 4, 8}}, DType::kFloat32);
  const View view = matrix.view();
  ::testing::internal::CaptureStderr();
  const std::string error = error_of([&] {
    context.multiplier.multiply({view, view, view}, {"deform_conv2d", context}, {});
  });
  const std::string log = ::testing::internal::GetCapturedStderr();
  EXPECT_CONTAINS(error, "deform_conv2d: PyTorch could not multiply float32 matrices of (1, 4, 8)");
  EXPECT_CONTAINS(contains(error, "its log has the cause") ? log : error, "batch2");
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("bmm.dtype_out", TORCH_BOX(&widening_bmm));
}

}  // namespace deformkit::testing
