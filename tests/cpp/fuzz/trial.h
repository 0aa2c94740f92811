// One call of any operator: its tensors, and what must hold whatever they are.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "choices.h"
#include "deformkit/simple.h"

namespace deformkit::fuzz {

struct Call {
  // `plan` makes a plan for a context, and `tensors` are those that it runs on.
  template <class MakePlan, class... Tensors>
  Call(const MakePlan& plan, std::function<void(int)> simply, double multiply_adds,
       const Tensors&... tensors)
      : workspace_bytes(
            [=](const cpu::Context& context) { return plan(context).workspace_bytes(); }),
        run([=](Workspace workspace, const cpu::Context& context) {
          plan(context).run(tensors..., workspace);
        }),
        run_simply(std::move(simply)),
        work(multiply_adds) {}

  std::function<std::size_t(const cpu::Context&)> workspace_bytes;
  std::function<void(Workspace, const cpu::Context&)> run;
  std::function<void(int threads)> run_simply;
  double work;  // A large call is only planned.
};

double element_count(const Sizes& sizes);

DType some_dtype(Choices& choices);

// A product of spoilt numbers wraps around, and the operator gets sizes that do not fit each other.
int64_t times(int64_t a, int64_t b);

// A kernel's way along one axis.
struct Window {
  int64_t input, kernel, stride, dilation, padding_begin, padding_end, output;
};

Window some_window(Choices& choices, int64_t longest_input, int64_t longest_kernel);

class Trial {
 public:
  explicit Trial(Choices& choices) : choices_(choices) {}

  // Each has some layout, and may be spoilt. Its memory is exactly what the view spans, or is null
  // if that would be large.
  ConstView input(const Sizes& sizes, DType dtype);
  // An input of positions or sample weights, in a dtype that goes with `sampled`.
  ConstView coordinates(const Sizes& sizes, DType sampled);
  View result(const Sizes& sizes, DType dtype);
  // A result like `tensor`, or none.
  std::optional<View> gradient(const std::optional<ConstView>& tensor);

  // Aborts unless the call leaves its inputs alone, and either throws Error with nothing written,
  // or writes just the results' elements, with bits that no scratch or order of jobs changes.
  void check(const Call& call);

 private:
  using Bytes = std::vector<unsigned char>;
  struct Tensor {
    View view;
    Bytes memory;
  };

  Tensor make_tensor(const Sizes& sizes, DType dtype, bool written);
  Bytes results_of(const std::function<void()>& run, unsigned char fill);

  Choices& choices_;
  std::deque<Tensor> inputs_;
  std::deque<Tensor> results_;
};

// Each describes a call of one operator, and checks it.
void try_conv(Choices& choices);
void try_aggregate(Choices& choices);
void try_attention(Choices& choices);

}  // namespace deformkit::fuzz
