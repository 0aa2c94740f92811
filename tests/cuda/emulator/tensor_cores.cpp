#include "emulator/tensor_cores.h"

#include <cstring>

#include "emulator/block.h"

namespace emulator {
namespace {

struct Load {
  std::uint32_t* words;
  std::uint32_t row[4];
};

// Lanes 8m to 8m + 7 hold the rows of matrix m. Each row goes to four neighbouring lanes.
const char* deal_rows(const LaneArguments& lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto& source = *static_cast<const Load*>(lanes[8 * matrix + lane / 4]);
      static_cast<Load*>(lanes[lane])->words[matrix] = source.row[lane % 4];
    }
  }
  return nullptr;
}

struct Fragments {
  bool is_half;
  float* c;
  const std::uint32_t* a;
  const std::uint32_t* b;

  // Element i of a fragment is in register i / 2, the even one in its low half.
  float element(const std::uint32_t* registers, int i) const {
    const auto bits = static_cast<std::uint16_t>(registers[i / 2] >> (i % 2 * 16));
    return is_half ? __half2float({bits}) : __bfloat162float({bits});
  }
};

// `group` and `member` are the ISA's groupID and threadID_in_group.
const char* multiply(const LaneArguments& lanes) {
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = *static_cast<const Fragments*>(lanes[lane]);
    const int group = lane >> 2;
    const int member = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][member * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = own.element(own.a, i);
    }
    for (int i = 0; i < 4; ++i)
      b[member * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = own.element(own.b, i);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i >= 2 ? 8 : 0);
      const int column = lane % 4 * 2 + (i & 1);
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k][column];
      static_cast<const Fragments*>(lanes[lane])->c[i] += sum;
    }
  }
  return nullptr;
}

}  // namespace

void load_matrices(std::uint32_t (&words)[4], const void* row) {
  require_capability(75, "ldmatrix");
  check_aligned(row, 16);
  if (!is_shared(row)) fault("ldmatrix got an address outside shared memory");
  Load own{words};
  std::memcpy(own.row, row, sizeof(own.row));
  join_warp(deal_rows, &own);
}

void multiply_fragments(bool is_half, float (&c)[4], const std::uint32_t (&a)[4],
                        const std::uint32_t (&b)[2]) {
  require_capability(80, "mma.m16n8k16");
  Fragments own{is_half, c, a, b};
  join_warp(multiply, &own);
}

}  // namespace emulator
