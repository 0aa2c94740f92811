// Lists the memory that the next panel will need, which the multiply then fetches as it runs.
//
// A tile touches a short run in each of hundreds of rows: offsets, masks, outputs and planes. That
// is too many streams for the hardware's prefetcher, and too much to stay in L2 until the next line
// of the image needs it again.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

class Prefetcher {
 public:
  // What a pass reads or writes. The second of each pair is the gradient, or else null.
  struct Sources {
    const void* planes[2];
    const PixelTensor* offsets[2];
    const PixelTensor* masks[2];
    const PixelTensor& output;
    Range outputs;  // Counted within each weight group.
  };

  // `pixels` counts from the start of the job's chunk.
  Prefetcher(const ConvPlan& plan, const ConvJob& job, Range slices, Range pixels,
             const Sources& sources);

  // Call it once this part of the slice's depth has been sampled.
  void look_past(const Slice& slice, Range depth);

  DEFORMKIT_INLINE bool pending() const { return current_ < count_; }

  DEFORMKIT_INLINE void fetch_two_lines() {
    Rows& rows = list_[current_];
    prefetch(reinterpret_cast<const void*>(rows.first + done_));
    prefetch(reinterpret_cast<const void*>(rows.first + done_ + kCacheLine));
    done_ += 2 * kCacheLine;
    if (done_ < rows.bytes) return;
    done_ = 0;
    rows.first += rows.stride;
    if (--rows.count == 0) ++current_;
  }

 private:
  // All this is only a hint: an address need not exist, and rows are dropped once the list is full.
  static constexpr int kCapacity = 48;
  struct Rows {
    std::uintptr_t first;
    int64_t bytes;
    int64_t count;
    int64_t stride;
  };
  struct Tile {
    Range pixels;   // Counted across the whole batch.
    Range corners;  // Their `far_corner`s.
  };

  void add_tensors(const Slice& slice, const ChannelBlock& block, Range pixels);
  void add_lines(const ChannelBlock& block, Range run, int64_t ahead, int64_t count);
  void add(const PixelTensor* tensor, Range pixels, Channels channels);
  void add(const Rows& rows);
  int64_t far_corner(int64_t pixel) const;

  const ConvPlan& plan_;
  Range slices_;
  Sources sources_;
  Tile tiles_[2];  // This one and the next.
  Rows list_[kCapacity];
  int count_ = 0;
  int current_ = 0;
  int64_t done_ = 0;  // Bytes of the current row.
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
