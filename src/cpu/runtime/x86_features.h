// Which kernels an x86 processor can run. It is asked directly: the compilers' own tests miss AVX2
// on vendors that they do not know, such as Hygon and Zhaoxin, and need start-up code that a
// Windows DLL does not run.
#pragma once

#include <cstdint>

namespace deformkit::cpu {

// What the processor answers. A leaf that it lacks is 0.
struct X86Registers {
  uint32_t leaf0_ebx = 0;  // The first four letters of the vendor's name.
  uint32_t leaf1_ecx = 0;
  uint32_t leaf7_ebx = 0;
  uint32_t leaf7_1_eax = 0;
  uint32_t xcr0 = 0;  // The registers that the operating system saves when it switches threads.
};

struct X86Features {
  bool avx2 = false;      // With FMA and F16C.
  bool avx512 = false;    // All that, and AVX-512 F, DQ, BW and VL.
  bool bf16_dot = false;  // Whether it has that instruction, and it beats float32's.
};

X86Features decode_features(const X86Registers& registers);

// This processor's. All are false on another architecture.
const X86Features& x86_features();

}  // namespace deformkit::cpu
