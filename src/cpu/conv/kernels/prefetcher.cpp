#include "cpu/conv/kernels/prefetcher.h"

namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE {

// How far a trained layer's samples commonly stray.
constexpr int64_t kStray = 4;

Prefetcher::Prefetcher(const ConvPlan& plan, const ConvJob& job, Range slices, Range pixels,
                       const Sources& sources)
    : plan_(plan), slices_(slices), sources_(sources) {
  if (!plan.prefetches) return;
  const int64_t start = job.images.begin * plan.shape.output_pixels();
  const int64_t end = job.images.size() * plan.shape.output_pixels();
  for (Tile& tile : tiles_) {
    tile = {{start + pixels.begin, start + pixels.end},
            {far_corner(pixels.begin), far_corner(pixels.end - 1) + 1}};
    pixels = {pixels.end, smaller(pixels.end + pixels.size(), end)};
  }
}

void Prefetcher::look_past(const Slice& slice, Range depth) {
  if (!plan_.prefetches) return;
  // A panel ahead, or a block if that is deeper. After a tile's last slice comes the next tile.
  const int64_t lead =
      smaller(larger(plan_.panel_depth, slice.block_at(0, 0).width * slice.taps), slice.depth());
  const bool is_last = slice.index + 1 == slices_.end;
  const Slice later = plan_.channels.slice(is_last ? slices_.begin : slice.index + 1);
  const auto for_each_upcoming = [&](auto visit) {
    const auto visit_slice = [&](const Slice& of, int64_t start, const Tile& tile) {
      if (tile.pixels.size() == 0 || start - lead >= depth.end) return;
      of.for_each_block([&](const ChannelBlock& block) {
        const int64_t due = start + block.depth - lead;
        if (due >= depth.begin && due < depth.end) visit(of, block, tile);
      });
    };
    visit_slice(slice, 0, tiles_[0]);
    visit_slice(later, slice.depth(), tiles_[is_last ? 1 : 0]);
  };
  // The products may end before the list does, so what comes from furthest away stands first.
  int blocks = 0;
  for_each_upcoming([&](const Slice& of, const ChannelBlock& block, const Tile& tile) {
    if (blocks++ == 0) done_ = current_ = count_ = 0;
    add_tensors(of, block, tile.pixels);
    add_lines(block, tile.corners, 2, 1);
  });
  // The rest of the *window* that the samples reach, which earlier tiles have touched. In 3D that
  // would outgrow L2, so each of its slabs gives only its last lines.
  const ConvShape& shape = plan_.shape;
  const int64_t margin = shape.rank == 2 ? shape.axes[1].reach() + 2 * kStray + 1 : 0;
  for_each_upcoming([&](const Slice& /*of*/, const ChannelBlock& block, const Tile& tile) {
    add_lines(block, {tile.corners.begin - margin, tile.corners.end}, 0,
              shape.axes[0].reach() + 2 * kStray + 1);
  });
}

void Prefetcher::add_tensors(const Slice& slice, const ChannelBlock& block, Range pixels) {
  const ConvShape& shape = plan_.shape;
  const bool starts_tile = block.depth == 0 && slice.index == slices_.begin;
  if (starts_tile || (block.depth == 0 && plan_.starts_group(block.first_channel))) {
    const int64_t group = quotient(block.first_channel, shape.group_inputs());
    add(&sources_.output, pixels,
        {group * shape.group_outputs() + sources_.outputs.begin, sources_.outputs.size()});
  }
  if (!starts_tile && modulo(block.first_channel, shape.offset_group_channels()) != 0) return;
  const int64_t tap = quotient(block.first_channel, shape.offset_group_channels()) * shape.taps();
  for (int index = 0; index < 2; ++index) {
    add(sources_.offsets[index], pixels, {tap * shape.rank, shape.taps() * shape.rank});
    add(sources_.masks[index], pixels, {tap, shape.taps()});
  }
}

// These positions of the block's planes, in `count` lines (in 3D, slabs) from `ahead` backwards.
void Prefetcher::add_lines(const ChannelBlock& block, Range run, int64_t ahead, int64_t count) {
  const int64_t pitch = plan_.staged.pitch[0];
  const int64_t length = smaller(run.size(), pitch);
  const int64_t bytes = block.width * plan_.real_bytes;
  const int64_t first = block.column * plan_.staged.plane_positions * plan_.real_bytes +
                        (run.end - length + ahead * pitch) * bytes;
  for (const void* planes : sources_.planes) {
    if (planes == nullptr) continue;
    add({reinterpret_cast<std::uintptr_t>(planes) + first, length * bytes,
         count + quotient(run.size() - 1, pitch), -pitch * bytes});
  }
}

// The last position that the pixel's samples commonly reach.
int64_t Prefetcher::far_corner(int64_t pixel) const {
  int64_t position = plan_.staged.origin();
  for (int axis = plan_.shape.rank - 1; axis >= 0; --axis) {
    const ConvAxis& along = plan_.shape.axes[axis];
    const int64_t last = along.base(modulo(pixel, along.output), along.kernel - 1) + kStray;
    position += smaller(larger(last, 0), along.input + kStray) * plan_.staged.pitch[axis];
    pixel = quotient(pixel, along.output);
  }
  return position + pixel * plan_.staged.image_positions;
}

void Prefetcher::add(const PixelTensor* tensor, Range pixels, Channels channels) {
  if (tensor == nullptr || !tensor->present()) return;
  const auto [count, matrix] = tensor->run_at(pixels, channels.first, 1);
  const int64_t size = element_size(matrix.dtype);
  const auto first = reinterpret_cast<std::uintptr_t>(matrix.data);
  if (matrix.row_stride == 1) {
    add({first, count * size, channels.count, matrix.column_stride * size});
  } else if (matrix.column_stride == 1) {
    add({first, channels.count * size, count, matrix.row_stride * size});
  }
}

void Prefetcher::add(const Rows& rows) {
  if (count_ < kCapacity && rows.count > 0) list_[count_++] = rows;
}

}  // namespace deformkit::cpu::DEFORMKIT_ISA_NAMESPACE
