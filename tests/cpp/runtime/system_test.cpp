// What the library learns from the processor and the system, on descriptions of other machines.
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "core/checks.h"
#include "cpu/runtime/caches.h"
#include "cpu/runtime/cores.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/x86_features.h"

namespace deformkit::testing {
namespace {

using cpu::Caches;
using cpu::kKiB;
using cpu::kMiB;
using cpu::X86Registers;

// Every bit is set, but for `bit` of `word`.
cpu::X86Features features_without(uint32_t X86Registers::*word, int bit) {
  X86Registers registers{~0U, ~0U, ~0U, ~0U, ~0U};
  registers.*word &= ~(1U << bit);
  return cpu::decode_features(registers);
}

TEST(X86Features, ASetNeedsEachOfItsExtensionsAndItsRegistersSaved) {
  using Bit = std::pair<uint32_t X86Registers::*, int>;
  const auto ecx = &X86Registers::leaf1_ecx;
  const auto ebx = &X86Registers::leaf7_ebx;
  const auto xcr0 = &X86Registers::xcr0;
  for (const auto& [word, bit] :
       {Bit{ecx, 12}, {ecx, 28}, {ecx, 29}, {ebx, 5}, {xcr0, 1}, {xcr0, 2}}) {
    const auto features = features_without(word, bit);
    EXPECT_FALSE(features.avx2 || features.avx512 || features.bf16_dot) << bit;
  }
  for (const auto& [word, bit] :
       {Bit{ebx, 16}, {ebx, 17}, {ebx, 30}, {ebx, 31}, {xcr0, 5}, {xcr0, 6}, {xcr0, 7}}) {
    const auto features = features_without(word, bit);
    EXPECT_TRUE(features.avx2 && !features.avx512 && !features.bf16_dot) << bit;
  }
  const auto features = features_without(&X86Registers::leaf7_1_eax, 5);
  EXPECT_TRUE(features.avx512 && !features.bf16_dot);
  EXPECT_TRUE(features_without(&X86Registers::leaf7_1_eax, 4).bf16_dot);
}

TEST(X86Features, IntelMultipliesBFloat16InFloat32) {
  const auto takes_dot_products = [](const char* vendor) {
    X86Registers registers{0, ~0U, ~0U, ~0U, ~0U};
    std::memcpy(&registers.leaf0_ebx, vendor, sizeof(registers.leaf0_ebx));
    return cpu::decode_features(registers).bf16_dot;
  };
  EXPECT_FALSE(takes_dot_products("GenuineIntel"));
  EXPECT_TRUE(takes_dot_products("AuthenticAMD"));
}

Caches macos_caches(std::map<std::string, int64_t> values) {
  return cpu::macos_caches([&](const std::string& name) { return values[name]; });
}

TEST(MacosCaches, AreTheSmallestOfAnyKindOfCore) {
  std::map<std::string, int64_t> m1{{"hw.nperflevels", 2}};
  for (const int kind : {0, 1}) {
    const std::string level = concat("hw.perflevel", kind, ".");
    m1[level + "physicalcpu"] = m1[level + "logicalcpu"] = m1[level + "cpusperl2"] = 4;
    m1[level + "l1dcachesize"] = kind == 0 ? 128 * kKiB : 64 * kKiB;
    m1[level + "l2cachesize"] = kind == 0 ? 12 * kMiB : 4 * kMiB;
  }
  EXPECT_EQ(macos_caches(m1), (Caches{64 * kKiB, kMiB}));
  EXPECT_EQ(macos_caches({{"hw.l1dcachesize", 64 * kKiB}, {"hw.l2cachesize", 4 * kMiB}}),
            (Caches{64 * kKiB, 4 * kMiB}));
  EXPECT_EQ(macos_caches({}), Caches{});
}

// A folder that stands for the root of another machine's files.
class LinuxFiles : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << "\n";
  }

  void add_cpu(int cpu, const char* l1, const char* l1_map, const char* l2, const char* l2_map) {
    const auto add_cache = [&](int index, auto level, auto type, auto size, auto map) {
      const auto folder = concat("/sys/devices/system/cpu/cpu", cpu, "/cache/index", index, "/");
      write(folder + "level", level);
      write(folder + "type", type);
      write(folder + "size", size);
      write(folder + "shared_cpu_map", map);
    };
    add_cache(0, "1", "Data", l1, l1_map);
    add_cache(1, "1", "Instruction", "16K", l1_map);
    add_cache(2, "2", "Unified", l2, l2_map);
    write("/sys/devices/system/cpu/present", concat("0-", cpu));
  }

  std::string root_ = ::testing::TempDir() + "deformkit-XXXXXX";
};

TEST_F(LinuxFiles, CachesAreTheSmallestOfAnyCore) {
  EXPECT_EQ(cpu::linux_caches(root_), Caches{});
  // The two threads of a performance core do not divide its L2.
  for (const int cpu : {0, 1}) add_cpu(cpu, "48K", "00,00000003", "1280K", "00,00000003");
  EXPECT_EQ(cpu::linux_caches(root_), (Caches{48 * kKiB, 1280 * kKiB}));
  // Four efficiency cores do divide theirs. The CPUs in between are offline, and have no files.
  add_cpu(33, "32K", "02,00000000", "2048K", "03,c0000000");
  EXPECT_EQ(cpu::linux_caches(root_), (Caches{32 * kKiB, 512 * kKiB}));
}

TEST_F(LinuxFiles, TheQuotaIsTheTightestAboveTheProcess) {
  EXPECT_EQ(cpu::cpu_quota(root_), std::nullopt);
  write("/proc/self/cgroup", "0::/pod/job");
  write("/sys/fs/cgroup/pod/job/cpu.max", "max 100000");
  EXPECT_EQ(cpu::cpu_quota(root_), std::nullopt);
  write("/sys/fs/cgroup/pod/job/cpu.max", "800000 100000");
  EXPECT_EQ(cpu::cpu_quota(root_), 8);
  write("/sys/fs/cgroup/pod/cpu.max", "250000 100000");
  EXPECT_EQ(cpu::cpu_quota(root_), 3);
}

TEST_F(LinuxFiles, AContainerFindsItsQuotaAtTheTopOfTheMount) {
  write("/proc/self/cgroup", "0::/");
  write("/sys/fs/cgroup/cpu.max", "5000 100000");
  EXPECT_EQ(cpu::cpu_quota(root_), 1);
}

TEST_F(LinuxFiles, TheOlderControlGroupsHaveAQuotaToo) {
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f3a");
  for (const std::string folder : {"/sys/fs/cgroup/cpu/", "/sys/fs/cgroup/cpu/other/"}) {
    write(folder + "cpu.cfs_period_us", "50000");
  }
  write("/sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "50000");
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(cpu::cpu_quota(root_), std::nullopt);
  write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000");
  EXPECT_EQ(cpu::cpu_quota(root_), 2);
}

}  // namespace
}  // namespace deformkit::testing
