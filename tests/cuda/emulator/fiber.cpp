#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include <new>

#ifdef __x86_64__
// swapcontext makes a system call, which would be most of the tests' time.
extern "C" void emulator_switch_stacks(void** save, void* const* load);
asm(R"(
  .pushsection .text
  .globl emulator_switch_stacks
emulator_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .popsection
)");
#else
#define emulator_switch_stacks swapcontext
#endif

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{256} << 10;
constexpr std::size_t kGuardBytes = std::size_t{64} << 10;

Fiber* resumed = nullptr;

}  // namespace

Fiber::Fiber() {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kGuardBytes, PROT_NONE);
  stack_ = static_cast<char*>(memory) + kGuardBytes;
}

Fiber::~Fiber() {
  __asan_unpoison_memory_region(stack_, kStackBytes);
  munmap(stack_ - kGuardBytes, kGuardBytes + kStackBytes);
}

void Fiber::reset(void (*entry)()) {
  entry_ = entry;
  __asan_unpoison_memory_region(stack_, kStackBytes);
#ifdef __x86_64__
  // Six registers to pop, the address to return to, and a slot that aligns the stack as a call
  // does.
  void** frame = reinterpret_cast<void**>(stack_ + kStackBytes) - 8;
  for (int slot = 0; slot < 8; ++slot) frame[slot] = nullptr;
  frame[6] = reinterpret_cast<void*>(&begin);
  own_ = frame;
#else
  getcontext(&own_);
  own_.uc_stack.ss_sp = stack_;
  own_.uc_stack.ss_size = kStackBytes;
  makecontext(&own_, &begin, 0);
#endif
}

void Fiber::begin() {
  __sanitizer_finish_switch_fiber(nullptr, &resumed->caller_stack_, &resumed->caller_stack_bytes_);
  resumed->entry_();
}

void Fiber::resume() {
  resumed = this;
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
  emulator_switch_stacks(&caller_, &own_);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::pause() {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, caller_stack_, caller_stack_bytes_);
  emulator_switch_stacks(&own_, &caller_);
  __sanitizer_finish_switch_fiber(fake_stack, &caller_stack_, &caller_stack_bytes_);
}

}  // namespace emulator
