#include "cpu/runtime/x86_features.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace deformkit::cpu {
namespace {

template <class... Positions>
constexpr bool has_bits(uint32_t word, Positions... positions) {
  return ((((word >> positions) & 1U) != 0) && ...);
}

// Bit positions, from Intel's Software Developer's Manual.
enum Leaf1Ecx { kFma = 12, kOsxsave = 27, kAvx = 28, kF16c = 29 };
enum Leaf7Ebx { kAvx2 = 5, kAvx512F = 16, kAvx512Dq = 17, kAvx512Bw = 30, kAvx512Vl = 31 };
enum Leaf7Subleaf1Eax { kAvx512Bf16 = 5 };
enum Xcr0 { kXmm = 1, kYmm = 2, kMasks = 5, kZmmUpperHalves = 6, kZmm16To31 = 7 };

constexpr uint32_t kGenuineIntel = 0x756e6547;

X86Registers read_registers() {
  X86Registers registers;
#ifdef __x86_64__
  uint32_t unused = 0;
  uint32_t last_subleaf = 0;
  __get_cpuid(0, &unused, &registers.leaf0_ebx, &unused, &unused);
  __get_cpuid(1, &unused, &unused, &registers.leaf1_ecx, &unused);
  __get_cpuid_count(7, 0, &last_subleaf, &registers.leaf7_ebx, &unused, &unused);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &registers.leaf7_1_eax, &unused, &unused, &unused);
  // Without OSXSAVE the instruction is illegal.
  if (has_bits(registers.leaf1_ecx, kOsxsave)) {
    __asm__ volatile("xgetbv" : "=a"(registers.xcr0), "=d"(unused) : "c"(0));
  }
#endif
  return registers;
}

}  // namespace

X86Features decode_features(const X86Registers& registers) {
  X86Features features;
  features.avx2 = has_bits(registers.leaf1_ecx, kAvx, kFma, kF16c) &&
                  has_bits(registers.leaf7_ebx, kAvx2) && has_bits(registers.xcr0, kXmm, kYmm);
  features.avx512 = features.avx2 &&
                    has_bits(registers.leaf7_ebx, kAvx512F, kAvx512Dq, kAvx512Bw, kAvx512Vl) &&
                    has_bits(registers.xcr0, kMasks, kZmmUpperHalves, kZmm16To31);
  // On Intel's cores vdpbf16ps is reported to do half the work a cycle that float32's FMA does.
  features.bf16_dot = features.avx512 && has_bits(registers.leaf7_1_eax, kAvx512Bf16) &&
                      registers.leaf0_ebx != kGenuineIntel;
  return features;
}

const X86Features& x86_features() {
  // Asked once: under a hypervisor each cpuid takes microseconds.
  static const X86Features features = decode_features(read_registers());
  return features;
}

}  // namespace deformkit::cpu
