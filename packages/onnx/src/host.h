// What ONNX Runtime gives an operator, in the terms of deformkit's C API. Failures are exceptions,
// which library.cpp turns into statuses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "deformkit/c_api.h"
#include "ort_abi.h"

namespace deformkit::ort {

using Integers = std::vector<std::int64_t>;
using Plan = std::shared_ptr<const deformkit_plan>;
using Scratch = std::unique_ptr<void, std::function<void(void*)>>;

void check(const Api* api, Status* status);
void check(deformkit_status status);
std::string to_text(const Integers& integers);

/// Dense and row-major.
struct Tensor {
  void* data = nullptr;
  ElementType type = ElementType::kFloat;
  Integers sizes;

  /// It points into `sizes`.
  deformkit_tensor described() const;
};

/// A node of the graph, while its kernel is being made.
class Node {
 public:
  Node(const Api* api, const KernelInfo* info) : api_(api), info_(info) {}

  std::int64_t integer(const char* name, std::int64_t absent) const;
  /// Empty if the attribute is absent.
  Integers integers(const char* name) const;
  bool is_constant(std::size_t input) const;

 private:
  const Api* api_;
  const KernelInfo* info_;
};

/// One run of a node.
class Run {
 public:
  Run(const Api* api, KernelContext* context) : api_(api), context_(context) {}

  std::optional<Tensor> optional_input(std::size_t index) const;
  Tensor input(std::size_t index) const;
  /// From the session's arena, so that the model's other tensors use the same memory in turn.
  Scratch scratch(std::size_t bytes) const;
  /// On the session's threads. `job` must not throw.
  void parallel_for(std::size_t jobs, std::function<void(std::size_t)> job) const;
  /// Allocates the node's output, and computes it.
  void forward(const Plan& plan, const deformkit_tensors& inputs, ElementType type) const;

 private:
  const Api* api_;
  KernelContext* context_;
};

/// Several threads may call `compute` at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void compute(const Run& run) = 0;
};

std::unique_ptr<Kernel> make_deform_conv(const Node& node);
std::unique_ptr<Kernel> make_attention(const Node& node);

}  // namespace deformkit::ort
