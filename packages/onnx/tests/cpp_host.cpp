// Runs a model whose one input holds 0, 1, 2 and so on, with the library at a path.
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <numeric>

int main(int, char** arguments) {
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(arguments[1]);
  Ort::Session session(environment, arguments[2], options);

  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  Ort::AllocatorWithDefaultOptions allocator;
  auto input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  float* first = input.GetTensorMutableData<float>();
  std::iota(first, first + input.GetTensorTypeAndShapeInfo().GetElementCount(), 0.0F);
  const auto input_name = session.GetInputNameAllocated(0, allocator);
  const auto output_name = session.GetOutputNameAllocated(0, allocator);
  const char* names[] = {input_name.get(), output_name.get()};
  const auto outputs = session.Run({}, &names[0], &input, 1, &names[1], 1);
  for (std::size_t i = 0; i < outputs[0].GetTensorTypeAndShapeInfo().GetElementCount(); ++i) {
    std::cout << outputs[0].GetTensorData<float>()[i] << '\n';
  }
}
