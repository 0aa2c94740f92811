// The gradients of input, offset and mask from those of the samples, for packed channels. A team of
// lanes walks through all channels of a sample's offset group, so only the input's needs atomics.
#pragma once

#include "cuda/conv/tiles.h"
#include "cuda/device/backpropagate.h"

namespace deformkit::cuda {

// `Source` says where the samples' gradient comes from. Its channels_of(pixel, tap, first channel)
// gives what Backpropagation::run takes.
template <class T, class Form, class Source>
struct ConvBackward {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  static constexpr const char* kName = Source::kName;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 3 : 1;

  SampleTiles<Form, Real> tiles;
  Backpropagation<T, Form> backpropagation;
  BasicDivisor<Index> image_pixels;
  const char* input;
  Source source;
  DataGradients to;

  DEFORMKIT_DEVICE void run(int64_t index) const {
    const auto block = tiles.block(index);
    const Index first_group = block.channel_tile << tiles.group_bits;
    tiles.fill(block, first_group);
    auto* dots = static_cast<Dots<Form, Real>*>(tiles.table().end());
    visit_channels(block, first_group, dots);
    if (!to.needs_dots()) return;
    sync_block();
    // Locating a sample again is cheaper than the shared memory that would keep it.
    tiles.for_each_own_entry(
        block, first_group, [&](int entry, const auto& pixel, Index tap, Index group) {
          const Dots<Form, Real> own = dots[entry];
          tiles.sampler.store(tiles.sampler.sample(pixel, tap, group).gradient(own.corners), pixel,
                              tap, group, to);
        });
  }

  DEFORMKIT_DEVICE void visit_channels(const typename SampleTiles<Form, Real>::Block& block,
                                       Index first_group, Dots<Form, Real>* dots) const {
    const int team_bits = tiles.lane_bits - tiles.group_bits;
    const Team team{1 << team_bits, thread_index() & ((1 << team_bits) - 1)};
    const int group = tiles.own_lane() >> team_bits;
    const Index pixel = tiles.own_pixel(block.patch);
    const bool active = pixel >= 0 && first_group + group < tiles.offset_groups;
    const Index first_channel = (first_group + group) * backpropagation.channels;
    Adder<Real> adder(backpropagation.sums,
                      active ? image_pixels.divide(tiles.first_pixel + pixel).quotient : 0);
    const int taps = tiles.taps_from(block.first_tap);
    DEFORMKIT_NO_UNROLL
    for (int tap = 0; tap < taps; ++tap) {
      const int entry = tiles.own_entry(group) + tap * tiles.tap_entries;
      Dots<Form, Real> own{};
      if (active) {
        own = backpropagation.run(
            tiles.table().get(entry), team, advance(input, first_channel, Index{sizeof(T)}),
            first_channel, adder, source.channels_of(pixel, block.first_tap + tap, first_channel));
      }
      if (to.needs_dots()) store_team_sums(own.corners, team, active, dots[entry].corners);
    }
  }
};

template <class T, class Form, class Source>
void launch_conv_backward(const ConvPass& pass, Range chunk, const Source& source,
                          bool wants_samples, const DataGradients& to) {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  const ConvPlan& plan = pass.plan;
  const int64_t groups = pass.shape().offset_groups;
  const int64_t channels = plan.padded_inputs / groups;
  const int team_bits = backward_team_bits(channels, BackwardRun<T>::kSize,
                                           to.input.present() && !plan.vector_atomics);
  const int group_bits = bits_to_cover(groups, kMaxPixelLanes >> team_bits);
  const SampleTiles<Form, Real> tiles(
      pass, chunk, {team_bits + group_bits, group_bits, ceil_div(groups, 1 << group_bits)}, 1);
  const Backpropagation<T, Form> backpropagation{
      .channels = static_cast<Index>(channels),
      .pixel_bytes = static_cast<Index>(plan.padded_inputs * sizeof(T)),
      .pixel_sums = static_cast<Index>(plan.padded_inputs),
      .reads_pixels = wants_samples || to.needs_dots(),
      .sums = to.input,
      .vector_atomics = plan.vector_atomics};
  launch(pass.queue,
         ConvBackward<T, Form, Source>{tiles, backpropagation,
                                       BasicDivisor<Index>(pass.shape().output_pixels()),
                                       pass.input, source, to},
         tiles.blocks(), tiles.table_bytes() + tiles.entries() * sizeof(Dots<Form, Real>));
}

}  // namespace deformkit::cuda
