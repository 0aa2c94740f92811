// Runs one block, with a fiber for each thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

inline constexpr int kLanes = 32;

// Runs `body` once for each thread. Returns what went wrong, or an empty string.
std::string run_block(unsigned index, int count, std::size_t shared_bytes,
                      const std::function<void()>& body);

// ---- For the running thread

unsigned current_thread();
unsigned current_block();
inline int current_lane() { return static_cast<int>(current_thread() % kLanes); }

// Ends the launch with this error.
void fault(const char* message);

void check_aligned(const void* address, std::size_t alignment);

// The address is aligned and not in shared memory.
void check_global(const void* address, std::size_t alignment);

bool is_shared(const void* address);

void require_capability(int capability, const char* feature);

unsigned char* shared_memory();
void sync_block(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void copy_async(void* to, const void* from);
void wait_for_copies();

// Waits for the whole warp. `operation` then runs once, and returns an error or nullptr.
using LaneArguments = std::array<void*, kLanes>;
using WarpOperation = const char* (*)(const LaneArguments&);
void join_warp(WarpOperation operation, void* argument);

std::uint64_t shuffle(std::uint64_t value, int lane);

}  // namespace emulator
