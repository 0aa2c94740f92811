// The SIMD layer: the compiler's vector types, at the widths of the set that is being built.
//
// This folder, the two `kernels` folders and each route's passes are compiled once per instruction
// set, in that set's namespace. Their code may call shared code only if that is out of line or
// DEFORMKIT_INLINE, or the linker could hand a narrower set a wider one's copy. A test reads the
// objects' symbols to check this.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/runtime/machine.h"

// Promises that the iterations of the next loop touch distinct memory.
#ifdef __clang__
#define DEFORMKIT_VECTORISE _Pragma("clang loop vectorize(assume_safety) interleave_count(1)")
#else
#define DEFORMKIT_VECTORISE _Pragma("GCC ivdep")
#endif

#define DEFORMKIT_NOINLINE __attribute__((noinline))
#define DEFORMKIT_INLINE_LAMBDA __attribute__((always_inline))

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

inline constexpr Isa kIsa = Isa::DEFORMKIT_ISA;

template <class T>
inline constexpr int kLanes = vector_bytes(kIsa) / static_cast<int>(sizeof(T));

// The widest vector that `Width` elements fill.
template <class T, int Width>
inline constexpr int kLanesFor = Width < kLanes<T> ? Width : kLanes<T>;

template <class T, int Lanes>
struct VectorOf {
  // NOLINTBEGIN(modernize-use-using): GCC drops the attribute from an alias of a dependent type.
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(1), may_alias));
  // NOLINTEND(modernize-use-using)
};

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::Type;

template <class V>
inline constexpr int kLanesOf = static_cast<int>(sizeof(V) / sizeof(V{}[0]));

template <int Lanes, class T>
DEFORMKIT_INLINE Vec<T, Lanes> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, Lanes>::Unaligned*>(from);
}

template <class T, class V>
DEFORMKIT_INLINE void store(T* to, V vector) {
  *reinterpret_cast<typename VectorOf<T, kLanesOf<V>>::Unaligned*>(to) = vector;
}

template <int Lanes, class T>
DEFORMKIT_INLINE Vec<T, Lanes> broadcast(T value) {
  return value - Vec<T, Lanes>{};  // Subtracting +0 changes no value, not even -0.
}

// Stops the compiler from loading a value again for each of its uses.
template <class V>
DEFORMKIT_INLINE V keep_in_register(V vector) {
#if defined(__x86_64__) && !defined(DEFORMKIT_SIMULATE_AVX512)
  if constexpr (sizeof(V) >= 16) asm("" : "+v"(vector));
#endif
  return vector;
}

// Asks for a cache line in L2. An invalid address does no harm.
DEFORMKIT_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The same for `values[index]`, which need not exist.
template <class T>
DEFORMKIT_INLINE void prefetch(const T* values, int64_t index) {
  prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(values) + index * sizeof(T)));
}

template <class T>
DEFORMKIT_INLINE void clear(T* values, int64_t count) {
  std::memset(values, 0, static_cast<std::size_t>(count) * sizeof(T));
}

template <class T>
DEFORMKIT_INLINE T* region(std::byte* memory, int64_t offset) {
  return reinterpret_cast<T*>(memory + offset);
}

// Lane i of the result is lane Pick::lane(i) of `a` and `b` laid end to end.
template <class Pick, class V, int... Lane>
DEFORMKIT_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(Lane)...});
#endif
}

template <int Lanes, int Run, bool Odd>
struct PickRuns {
  static constexpr int lane(int i) {
    return ((i & Run) != 0 ? Lanes + i - Run : i) + (Odd ? Run : 0);
  }
};

// The even (or odd) runs of `Run` lanes, taken from `a` and `b` in turn.
template <int Run, bool Odd, class V>
DEFORMKIT_INLINE V interleave(V a, V b) {
  constexpr int kCount = kLanesOf<V>;
  return shuffle<PickRuns<kCount, Run, Odd>>(a, b, std::make_integer_sequence<int, kCount>());
}

// With fewer rows than a vector has lanes, it transposes each of the squares that lie side by side.
template <class V, int Lanes, int Run = Lanes / 2>
DEFORMKIT_INLINE void transpose(V (&rows)[Lanes]) {
  if constexpr (Run > 0) {
    DEFORMKIT_UNROLL
    for (int row = 0; row < Lanes; ++row) {
      if ((row & Run) != 0) continue;
      const V even = interleave<Run, false>(rows[row], rows[row | Run]);
      rows[row | Run] = interleave<Run, true>(rows[row], rows[row | Run]);
      rows[row] = even;
    }
    transpose<V, Lanes, Run / 2>(rows);
  }
}

template <int Run, class V>
DEFORMKIT_INLINE V add_runs(V a, V b) {
  return interleave<Run, false>(a, b) + interleave<Run, true>(a, b);
}

// Adds lanes and rows in pairs until `Left` rows remain. If that is 1, lane i of rows[0] is a share
// of the sum of the lanes of row i % Count, and with as many rows as lanes it is the whole sum.
template <int Left, class V, int Count, int Run = Count / 2>
DEFORMKIT_INLINE void fold_rows(V (&rows)[Count]) {
  if constexpr (Run >= Left) {
    DEFORMKIT_UNROLL
    for (int row = 0; row < Run; ++row) rows[row] = add_runs<Run>(rows[row], rows[row + Run]);
    fold_rows<Left, V, Count, Run / 2>(rows);
  }
}

// Adds the sum of the lanes of rows[i] to to[i].
template <class V, class T>
DEFORMKIT_INLINE void add_lane_sums(const V (&rows)[4], T* to) {
  constexpr int kCount = kLanesOf<V>;
  if constexpr (kCount >= 4) {
    // Every four lanes of this hold a share of each row's sum.
    const V shares = add_runs<2>(add_runs<1>(rows[0], rows[1]), add_runs<1>(rows[2], rows[3]));
    auto total = load<4>(to);
    DEFORMKIT_UNROLL
    for (int lane = 0; lane < kCount; lane += 4) {
      total += Vec<T, 4>{shares[lane], shares[lane + 1], shares[lane + 2], shares[lane + 3]};
    }
    store(to, total);
  } else {
    DEFORMKIT_UNROLL
    for (int row = 0; row < 4; ++row) {
      to[row] += kCount == 2 ? rows[row][0] + rows[row][kCount - 1] : rows[row][0];
    }
  }
}

template <int Value>
using Constant = std::integral_constant<int, Value>;

// Calls `use(Constant<width>())` for a power of two up to `Widest`.
template <int Widest, class Use>
DEFORMKIT_INLINE void with_width(int64_t width, Use&& use) {
  if constexpr (Widest > 1) {
    if (width < Widest) return with_width<Widest / 2>(width, use);
  }
  use(Constant<Widest>());
}

template <class Use>
DEFORMKIT_INLINE void with_rank(int rank, Use&& use) {
  if (rank == 2) return use(Constant<2>());
  if (rank == 3) return use(Constant<3>());
  use(Constant<1>());
}

template <int Widest, class Use>
DEFORMKIT_INLINE void with_rank_and_width(int rank, int64_t width, Use&& use) {
  with_rank(rank, [&](auto fixed_rank) {
    with_width<Widest>(width, [&](auto fixed_width) { use(fixed_rank, fixed_width); });
  });
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
