// Fetches what later tiles will need, a few cache lines at a time while the multiply runs.
//
// A tile touches a short run in each of hundreds of rows: offsets, masks, outputs and planes. That
// is too many streams for the hardware's prefetcher, and waiting for memory would cost a layer with
// many offset groups as much as all its sampling.
#pragma once

#include "cpu/conv/kernels.h"
#include "cpu/conv/kernels/transfer.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

class Prefetcher {
 public:
  // It fetches for the tile after `pixels`, which counts from the start of the job's chunk.
  Prefetcher(const ConvPlan& plan, const ConvJob& job, Range slices, Range pixels)
      : plan_(plan), slices_(slices), pixels_(pixels) {
    // Only a dense product runs long enough to hide the fetches.
    if (!plan.packs_by_depth()) return;
    const int64_t image = plan.shape.output_pixels();
    const int64_t begin = job.images.begin * image + pixels.end;
    next_ = {begin, smaller(begin + pixels.size(), job.images.end * image)};
    const Range groups = plan.offset_groups_of(slices);
    masks_ = {groups.begin * plan.shape.taps(), groups.size() * plan.shape.taps()};
  }

  // These three take the tensor or its gradient.
  void add_masks(const PixelTensor& tensor) { add(tensor, masks_); }
  void add_offsets(const PixelTensor& tensor) {
    add(tensor, {masks_.first * plan_.shape.rank, masks_.count * plan_.shape.rank});
  }
  // `outputs` counts within each of the slices' weight groups.
  void add_outputs(const PixelTensor& tensor, Range outputs) {
    if (next_.size() <= 0) return;
    const ConvShape& shape = plan_.shape;
    const int64_t first = plan_.channels.slice(slices_.begin).first_channel / shape.group_inputs();
    const int64_t last = plan_.channels.slice(slices_.end - 1).first_channel / shape.group_inputs();
    add(tensor, {first * shape.group_outputs() + outputs.begin,
                 (last - first) * shape.group_outputs() + outputs.size()});
  }

  // As tiles sweep the outputs, this sweeps the slices' planes, a few lines ahead of the last tap.
  template <class Real>
  void add_planes(const Real* planes) {
    if (next_.size() <= 0) return;
    const Range edge{leading_position(pixels_.begin), leading_position(pixels_.end)};
    const int64_t positions = plan_.staged.plane_positions;
    // Neighbouring planes of one width make one entry.
    Range columns{};
    int64_t width = 1;
    const auto add_columns = [&] {
      const int64_t bytes = width * int64_t{sizeof(Real)};
      add({reinterpret_cast<const std::byte*>(planes + columns.begin * positions +
                                              edge.begin * width),
           columns.size() / width, positions * bytes, edge.size() * bytes});
    };
    for (int64_t index = slices_.begin; index < slices_.end; ++index) {
      plan_.channels.slice(index).for_each_block([&](const ChannelBlock& block) {
        if (block.width != width || block.column != columns.end) {
          add_columns();
          columns.begin = block.column;
          width = block.width;
        }
        columns.end = block.column + width;
      });
    }
    add_columns();
  }

  DEFORMKIT_INLINE void fetch(int64_t lines) {
    while (lines > 0 && current_ < count_) {
      Rows& rows = list_[current_];
      int64_t done = done_;
      for (; lines > 0 && done < rows.bytes; --lines, done += kCacheLine) {
        prefetch(rows.first + done);
      }
      done_ = done;
      if (done < rows.bytes) return;
      done_ = 0;
      if (--rows.count == 0) {
        ++current_;
      } else {
        rows.first += rows.stride;
      }
    }
  }

 private:
  struct Rows {
    const std::byte* first;
    int64_t count;
    int64_t stride;
    int64_t bytes;
  };
  static constexpr int kCapacity = 16;
  // How far a trained layer's samples commonly stray.
  static constexpr int64_t kStrayLines = 6;

  int64_t leading_position(int64_t pixel) const {
    const ConvAxis& outer = plan_.shape.axes[0];
    const StagedLayout& staged = plan_.staged;
    const int64_t lines = smaller(larger(outer.base(0, outer.kernel - 1), 0), outer.input);
    const double images =
        static_cast<double>(pixel) / static_cast<double>(plan_.shape.output_pixels());
    const auto swept = static_cast<int64_t>(images * static_cast<double>(staged.image_positions));
    return smaller(swept + (lines + kStrayLines) * staged.pitch[0], staged.plane_positions);
  }

  void add(const PixelTensor& tensor, Channels channels) {
    if (next_.size() <= 0 || !tensor.present()) return;
    const auto [pixels, matrix] = tensor.run_at(next_, channels.first, 1);
    const int64_t size = element_size(matrix.dtype);
    if (matrix.row_stride == 1) {
      add({matrix.data, channels.count, matrix.column_stride * size, pixels * size});
    } else if (matrix.column_stride == 1) {
      add({matrix.data, pixels, matrix.row_stride * size, channels.count * size});
    }
  }

  // All this is only a hint, so rows are dropped once the list is full.
  void add(const Rows& rows) {
    if (count_ < kCapacity && rows.count > 0 && rows.bytes > 0) list_[count_++] = rows;
  }

  const ConvPlan& plan_;
  Range slices_;
  Range pixels_;
  Range next_;  // Counted across the whole batch.
  Channels masks_{};
  Rows list_[kCapacity];
  int count_ = 0;
  int current_ = 0;
  int64_t done_ = 0;  // Bytes of the current row.
};

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
