// The emulator must catch each planted fault, and pass the same kernel without it.
#include <cmath>
#include <numeric>

#include "cuda/device/indexing.h"
#include "cuda/device/launch.h"
#include "cuda/device/patches.h"
#include "harness.h"

namespace deformkit::testing {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)
using emulator::Order;

enum class Plant {
  kNothing,
  kMissingBarrier,
  kMissingWait,
  kGlobalOverrun,
  kSharedOverrun,
  kMisalignedCopy,
  kDivergentBarrier,
  kEarlyExit,
  kDivergentShuffle,
  kVectorAtomic,
};

// Reverses 64 vectors through shared memory.
struct Reverse {
  static constexpr const char* kName = "reverse";
  static constexpr int kThreads = 64;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kSharedBytes = kThreads * 16;

  Plant plant;
  const float* from;
  float* to;

  void run(int64_t /*block*/) const {
    const int thread = thread_index();
    auto* shared = reinterpret_cast<Vector*>(shared_memory());
    const int slip = plant == Plant::kGlobalOverrun ? 4 : plant == Plant::kMisalignedCopy ? 1 : 0;
    if (plant == Plant::kEarlyExit && thread == 40) return;
    copy_async(shared + thread, from + 4 * thread + slip);
    if (plant != Plant::kMissingWait) wait_for_copies();
    if (plant == Plant::kDivergentShuffle && thread % 2 == 0) exchange(thread, 2);
    if (plant == Plant::kDivergentBarrier && thread < 32) {  // NOLINT(bugprone-branch-clone)
      sync_block();
    } else if (plant != Plant::kMissingBarrier) {
      sync_block();
    }
    const int last = plant == Plant::kSharedOverrun ? kThreads : kThreads - 1;
    store_global(reinterpret_cast<Vector*>(to) + thread, shared[last - thread]);
    if (plant == Plant::kVectorAtomic) atomic_add(to, {0, 0, 0, 0});
    wait_for_copies();
  }
};

// "right", "wrong" or the launch's error.
std::string outcome(Plant plant, int64_t shared_bytes = Reverse::kSharedBytes) {
  std::vector<float> from(256);
  std::vector<float> to(256);
  std::iota(from.begin(), from.end(), 0.0F);
  const Context context;
  std::string error = error_of([&] {
    launch(Queue{"test", context}, Reverse{plant, from.data(), to.data()}, 1, shared_bytes);
  });
  if (error != "no error") return error;
  for (int index = 0; index < 256; ++index) {
    if (to[index] != from[(63 - index / 4) * 4 + index % 4]) return "wrong";
  }
  return "right";
}

TEST(Emulator, ShowsAMissingBarrierOrWaitInEveryOrder) {
  for (const Order order : {Order::kForward, Order::kBackward, Order::kShuffled}) {
    emulator::reset_machine(emulator::kH100, order);
    EXPECT_EQ(outcome(Plant::kNothing), "right");
    EXPECT_EQ(outcome(Plant::kMissingBarrier), "wrong");
    EXPECT_EQ(outcome(Plant::kMissingWait), "wrong");
  }
}

TEST(Emulator, RefusesWhatTheHardwareWould) {
  emulator::reset_machine(emulator::kT4);
  EXPECT_CONTAINS(outcome(Plant::kMisalignedCopy), "misaligned address");
  EXPECT_CONTAINS(outcome(Plant::kDivergentBarrier), "divergent barrier");
  EXPECT_CONTAINS(outcome(Plant::kEarlyExit), "divergent barrier");
  EXPECT_CONTAINS(outcome(Plant::kDivergentShuffle), "divergent warp");
  EXPECT_CONTAINS(outcome(Plant::kVectorAtomic), "lacks a vector atomic");
  EXPECT_EQ(outcome(Plant::kNothing, 64 << 10), "right");
  EXPECT_CONTAINS(outcome(Plant::kNothing, (64 << 10) + 1), "65537 bytes of shared memory");
}

TEST(Emulator, EnforcesLaunchLimitsItself) {
  emulator::reset_machine().last_blocks = 0;
  Reverse kernel{};
  int64_t first = 0;
  void* arguments[] = {&kernel, &first};
  const auto status = [&](unsigned blocks, unsigned threads, std::size_t shared) {
    return cudaLaunchKernel(kernel_entry<Reverse, 64, 1>, dim3(blocks), dim3(threads), arguments,
                            shared, nullptr);
  };
  EXPECT_EQ(status(1, 64, 48 << 10), cudaSuccess);
  EXPECT_NE(status(0, 64, 0), cudaSuccess);
  EXPECT_NE(status(1U << 31, 64, 0), cudaSuccess);
  EXPECT_NE(status(1, 96, 0), cudaSuccess);
  EXPECT_NE(status(1, 64, (48 << 10) + 1), cudaSuccess);
}

TEST(EmulatorDeathTest, StopsAtAReadOutOfBounds) {
  emulator::reset_machine();
  EXPECT_DEATH(outcome(Plant::kGlobalOverrun), "heap-buffer-overflow");
  EXPECT_DEATH(outcome(Plant::kSharedOverrun), "heap-buffer-overflow");
}

TEST(Emulator, RoundsAsTheFormatsAreDefined) {
  Random random(1);
  for (int trial = 0; trial < 100000; ++trial) {
    // Few significant bits, so that ties are common.
    const float value = std::ldexp(static_cast<float>(pick(random, -8192, 8192)),
                                   static_cast<int>(pick(random, -40, 8)));
    ASSERT_EQ(widen(narrow<Half>(value)), round_to(DType::kFloat16, value)) << value;
    ASSERT_EQ(widen(narrow<BFloat16>(value)), round_to(DType::kBFloat16, value)) << value;
  }
}

TEST(Patches, GiveEveryPixelToOneThread) {
  Random random(4);
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t count = pick(random, 1, 5000);
    const int size = 32 << pick(random, 0, 3);
    const Patches<int> patches(count, pick(random, 1, 100), size);
    std::vector<int> visits(count);
    for (int index = 0; index < patches.size() * size; ++index) {
      const int pixel = patches.pixel(index / size, index % size);
      if (pixel >= 0) ++visits.at(pixel);
    }
    ASSERT_EQ(visits, std::vector<int>(count, 1));
  }
  EXPECT_EQ(Patches<int>(64 * 64, 64, 32).pixel(1, 9), 64 + 8 + 1);
}

template <class Index>
void check_divisions() {
  Random random(2);
  constexpr int kBits = std::numeric_limits<Index>::digits;
  const auto any_size = [&] {
    return static_cast<Index>(random() >> pick(random, 64 - kBits, 63));
  };
  for (int trial = 0; trial < 100000; ++trial) {
    const Index divisor = std::max<Index>(any_size(), 1);
    const Index multiple = any_size() / divisor * divisor;
    for (const Index number : {any_size(), multiple, std::max<Index>(multiple - 1, 0),
                               std::numeric_limits<Index>::max()}) {
      const BasicDivision<Index> found = BasicDivisor<Index>(divisor).divide(number);
      ASSERT_TRUE(found.quotient == number / divisor && found.remainder == number % divisor)
          << number << " / " << divisor;
    }
  }
}

TEST(Divisor, IsExactOnEveryNonNegativeNumber) {
  check_divisions<std::int32_t>();
  check_divisions<int64_t>();
}

}  // namespace
}  // namespace deformkit::testing
