#include "trial.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>

namespace deformkit::fuzz {
namespace {

constexpr double kMostElements = 1 << 16;
constexpr double kMostWork = 1 << 22;
constexpr std::size_t kMostWorkspace = std::size_t{32} << 20;

void require(bool holds, const char* broken_rule) {
  if (holds) return;
  std::fprintf(stderr, "The call %s.\n", broken_rule);
  std::abort();
}

int usable_rank(const Sizes& sizes) { return std::clamp(sizes.rank, 0, kMaxRank); }

// The axes in some order, perhaps with gaps, reversed or, if nothing writes to them, expanded.
std::array<int64_t, kMaxRank> some_strides(Choices& choices, const Sizes& sizes, bool written) {
  const int rank = usable_rank(sizes);
  std::vector<int> innermost_first(rank);
  std::iota(innermost_first.rbegin(), innermost_first.rend(), 0);
  const int64_t order = choices.between(0, 3);
  if (order == 2 && rank > 2) {
    std::rotate(innermost_first.begin(), innermost_first.end() - 2, innermost_first.end() - 1);
  }
  if (order == 3) std::reverse(innermost_first.begin(), innermost_first.end());
  const int64_t odd_axis = choices.between(0, 7);
  const int64_t factor = choices.one_of({1, 2, -1, written ? -3 : 0});
  std::array<int64_t, kMaxRank> strides{};
  std::uint64_t dense = 1;  // Absurd sizes wrap around.
  for (const int axis : innermost_first) {
    strides[axis] = static_cast<int64_t>(dense * (axis == odd_axis ? factor : 1));
    dense *= sizes[axis];
    if (axis == odd_axis && factor != 0) dense *= std::abs(factor);
  }
  return strides;
}

// Numbers below a chosen power of two, some of them whole, and among them any bits at all.
void fill_with_numbers(Choices& choices, DType dtype, std::vector<unsigned char>& memory) {
  const int size = element_size(dtype);
  const int exponent_bits = dtype == DType::kFloat16 ? 5 : size == 8 ? 11 : 8;
  const int fraction_bits = 8 * size - 1 - exponent_bits;
  const int top = (1 << (exponent_bits - 1)) - 1 + choices.one_of({1, -1, 3, 6, 31, 63});
  const int kept_bits = choices.one_of({fraction_bits, fraction_bits, 1});
  const unsigned wild_in_256 = choices.one_of({0, 0, 4, 256});
  std::mt19937_64 random(choices.between(0, 255));
  for (std::size_t at = 0; at + size <= memory.size(); at += size) {
    std::uint64_t bits = random();
    if (const std::uint64_t dice = random(); dice % 256 >= wild_in_256) {
      const std::uint64_t exponent = std::min(top, (1 << exponent_bits) - 1) - (dice >> 8) % 4;
      const std::uint64_t fraction = bits >> (64 - kept_bits) << (fraction_bits - kept_bits);
      bits = ((bits & 1) << exponent_bits | exponent) << fraction_bits | fraction;
    }
    std::memcpy(&memory[at], &bits, size);
  }
}

template <class Visit>
void for_each_element(const View& view, int axis, unsigned char* at, const Visit& visit) {
  if (axis >= usable_rank(view.sizes)) return visit(at);
  for (int64_t index = 0; index < view.sizes[axis]; ++index) {
    for_each_element(view, axis + 1, at + index * view.strides[axis] * element_size(view.dtype),
                     visit);
  }
}

cpu::Context some_context(Choices& choices) {
  cpu::Context context{.threads = choices.maybe_spoilt(choices.one_of({1, 2, 3, 7, 64}))};
  // Every machine reads the same bytes, and runs the nearest set that it has.
  context.isa = choices.one_of({cpu::Isa::kAvx512, cpu::Isa::kAvx2, cpu::Isa::kBaseline});
  if (!cpu::isa_available(context.isa)) context.isa = cpu::default_isa();
  context.isa = choices.maybe_spoilt(context.isa);
  return context;
}

void run_in_scratch(const Call& call, cpu::Context context, std::size_t bytes, std::size_t lead,
                    bool backwards) {
  context.parallel_for = [&](int jobs, const std::function<void(int)>& job) {
    require(jobs <= context.threads, "asked for more jobs than threads");
    for (int index = 0; index < jobs; ++index) job(backwards ? jobs - 1 - index : index);
  };
  const unsigned char fill = backwards ? 0 : 0xff;
  std::vector<unsigned char> scratch(lead + bytes, fill);
  call.run({scratch.data() + lead, bytes}, context);
  require(std::cmp_equal(std::count(scratch.data(), scratch.data() + lead, fill), lead),
          "wrote before its workspace");
}

}  // namespace

double element_count(const Sizes& sizes) {
  return std::accumulate(
      sizes.values.begin(), sizes.values.begin() + usable_rank(sizes), 1.0,
      [](double count, int64_t size) { return count * std::max(0.0, 1.0 * size); });
}

DType some_dtype(Choices& choices) {
  return choices.one_of({DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16});
}

int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

Window some_window(Choices& choices, int64_t longest_input, int64_t longest_kernel) {
  // A vast stride and padding together give a small output with vast coordinates.
  const int64_t unit = choices.between(0, 15) < 15 ? 1 : int64_t{1} << choices.between(20, 46);
  Window window{.input = choices.maybe_spoilt(choices.between(1, longest_input)),
                .kernel = choices.count({1, 3, 2, 3, longest_kernel}),
                .stride = times(unit, choices.count({1, 1, 2, 3})),
                .dilation = choices.count({1, 1, 2, unit}),
                .padding_begin = times(unit, choices.count({1, 0, 2})),
                .padding_end = times(unit, choices.count({1, 0, 2}))};
  const __int128 room = __int128{window.input} + window.padding_begin + window.padding_end -
                        window.dilation * (__int128{window.kernel} - 1) - 1;
  window.output = static_cast<int64_t>(room / std::max<int64_t>(window.stride, 1) + 1);
  return window;
}

Trial::Tensor Trial::make_tensor(const Sizes& sizes, DType dtype, bool written) {
  Tensor tensor{{nullptr, choices_.maybe_spoilt(dtype), sizes}};
  View& view = tensor.view;
  const auto axis = choices_.between(0, kMaxRank - 1);
  view.sizes.rank = choices_.maybe_spoilt(sizes.rank);
  view.sizes.values[axis] = choices_.maybe_spoilt(sizes[static_cast<int>(axis)]);
  view.strides = some_strides(choices_, view.sizes, written);
  const int64_t sound_stride = view.strides[axis];
  const int64_t stride = view.strides[axis] = choices_.maybe_spoilt(sound_stride);
  const auto lead = choices_.maybe_spoilt<std::uint8_t>(0) % 16;

  double before = 0;
  double after = 0;
  for (int index = 0; index < usable_rank(view.sizes); ++index) {
    const double reach = (1.0 * view.sizes[index] - 1) * view.strides[index];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  const double count = element_count(view.sizes);
  // Results that overlap themselves are the caller's fault, and only a stride of 0 is caught.
  const bool overlaps = written && stride != sound_stride && stride != 0;
  if (count == 0 || std::max(count, before + after) > kMostElements || overlaps) return tensor;
  const int size = element_size(view.dtype);
  tensor.memory.resize(lead + static_cast<std::size_t>(before + 1 + after) * size);
  view.data = &tensor.memory[lead + static_cast<std::size_t>(before) * size];
  return tensor;
}

ConstView Trial::input(const Sizes& sizes, DType dtype) {
  Tensor& tensor = inputs_.emplace_back(make_tensor(sizes, dtype, false));
  fill_with_numbers(choices_, tensor.view.dtype, tensor.memory);
  return tensor.view;
}

ConstView Trial::coordinates(const Sizes& sizes, DType sampled) {
  const DType dtype =
      choices_.one_of({sampled, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  return input(sizes, sampled == DType::kFloat64 ? sampled : dtype);
}

View Trial::result(const Sizes& sizes, DType dtype) {
  return results_.emplace_back(make_tensor(sizes, dtype, true)).view;
}

std::optional<View> Trial::gradient(const std::optional<ConstView>& tensor) {
  if (!tensor || choices_.between(0, 3) == 3) return std::nullopt;
  return result(tensor->sizes, tensor->dtype);
}

// The results' elements; none if the call throws.
Trial::Bytes Trial::results_of(const std::function<void()>& run, unsigned char fill) {
  for (Tensor& result : results_) std::fill(result.memory.begin(), result.memory.end(), fill);
  Bytes outcome;
  try {
    run();
    for (const Tensor& result : results_) {
      if (result.memory.empty()) continue;
      const int size = element_size(result.view.dtype);
      for_each_element(result.view, 0, static_cast<unsigned char*>(result.view.data),
                       [&](unsigned char* element) {
                         outcome.insert(outcome.end(), element, element + size);
                         std::memset(element, fill, size);
                       });
    }
  } catch (const Error&) {
    outcome.clear();
  }
  for (const Tensor& result : results_) {
    require(result.memory == Bytes(result.memory.size(), fill),
            "wrote between a result's elements, or before it threw");
  }
  return outcome;
}

void Trial::check(const Call& call) {
  const cpu::Context context = some_context(choices_);
  std::size_t needed = 0;
  try {
    needed = call.workspace_bytes(context);
  } catch (const Error&) {
    require(results_of([&] { call.run({}, context); }, 0).empty(), "ran, though planning threw");
    return;
  }
  if (needed > kMostWorkspace || call.work > kMostWork) return;
  const std::size_t bytes = std::min(choices_.maybe_spoilt(needed), needed + 64);
  const std::size_t lead = choices_.between(0, 63);
  const bool simply = choices_.flip() && bytes >= needed && context.threads <= 3 &&
                      context.isa == cpu::default_isa();

  const std::deque<Tensor> originals = inputs_;
  const Bytes first = results_of([&] { run_in_scratch(call, context, bytes, lead, false); }, 0xff);
  const Bytes second = results_of(
      [&] {
        simply ? call.run_simply(context.threads) : run_in_scratch(call, context, bytes, 0, true);
      },
      0);
  require(first == second, "depends on its scratch, its results' old contents or the jobs' order");
  require(bytes >= needed || first.empty(), "ran in too small a workspace");
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    require(inputs_[index].memory == originals[index].memory, "changed an input");
  }
}

}  // namespace deformkit::fuzz
