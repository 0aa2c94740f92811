// Reads a fuzzer's input as a series of choices.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace deformkit::fuzz {

using std::int64_t;

// Random arguments would nearly all fail the first check. So an input describes a sound call, and
// up to two of the numbers in it to replace. Past its end, every choice is the first.
class Choices {
 public:
  explicit Choices(std::span<const std::uint8_t> bytes) : bytes_(bytes) {
    const int64_t count = one_of({0, 0, 1, 2});
    for (int index = 0; index < 2; ++index) {
      const Spoiler spoiler{between(0, 127), between(0, 255), between(-2, 2), flip()};
      if (index < count) spoilers_[index] = spoiler;
    }
  }

  // At most 256 values.
  int64_t between(int64_t least, int64_t most) {
    if (bytes_.empty()) return least;
    const int64_t byte = bytes_.front();
    bytes_ = bytes_.subspan(1);
    return least + byte % (most - least + 1);
  }

  bool flip() { return between(0, 1) == 1; }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, static_cast<int64_t>(values.size()) - 1)];
  }

  // `sound`, or a neighbour of it, or a number near a power of two of either sign.
  template <class T>
  T maybe_spoilt(T sound) {
    const int64_t site = sites_++;
    for (const Spoiler& spoiler : spoilers_) {
      if (spoiler.site != site) continue;
      const std::uint64_t base = spoiler.power < 192 ? std::uint64_t{1} << spoiler.power % 64
                                                     : static_cast<std::uint64_t>(sound);
      return static_cast<T>((spoiler.negative ? 0 - base : base) + spoiler.step);
    }
    return sound;
  }

  int64_t count(std::initializer_list<int64_t> usual) { return maybe_spoilt(one_of(usual)); }

 private:
  struct Spoiler {
    int64_t site = -1;
    int64_t power = 0;
    int64_t step = 0;
    bool negative = false;
  };

  std::span<const std::uint8_t> bytes_;
  std::array<Spoiler, 2> spoilers_;
  int64_t sites_ = 0;
};

}  // namespace deformkit::fuzz
