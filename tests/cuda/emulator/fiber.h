// A function that runs on a stack of its own, and can be paused.
#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace emulator {

class Fiber {
 public:
  Fiber();
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // The next resume() starts `entry`, which must never return. Whatever ran before is dropped.
  void reset(void (*entry)());

  // Runs the fiber until it calls pause().
  void resume();
  void pause();

 private:
#ifdef __x86_64__
  using Registers = void*;  // The stack pointer: the rest is on the stack.
#else
  using Registers = ucontext_t;
#endif

  static void begin();

  char* stack_;
  void (*entry_)() = nullptr;
  Registers own_{};
  Registers caller_{};
  const void* caller_stack_ = nullptr;
  std::size_t caller_stack_bytes_ = 0;
};

}  // namespace emulator
