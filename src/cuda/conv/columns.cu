// The kernels of the columns route: the sampler, and its backward pass.
#include "cuda/conv/backward_kernel.h"

namespace deformkit::cuda {
namespace {

// Where a sample's channels lie in the columns, in elements.
template <class Index>
struct ColumnLayout {
  BasicDivisor<Index> group_channels;
  Index other_taps;  // From the end of a group's first tap to the next group's.
  Index row;

  explicit ColumnLayout(const ConvPass& pass)
      : group_channels(pass.plan.padded_inputs / pass.shape().groups),
        other_taps(static_cast<Index>((pass.shape().taps() - 1) * group_channels.value())),
        row(static_cast<Index>(pass.shape().taps() * pass.plan.padded_inputs)) {}

  // An element lies `place(channel)` after the start of its pixel and tap.
  template <class Element>
  DEFORMKIT_DEVICE Element* start(Element* columns, Index pixel, Index tap) const {
    return advance(advance(columns, pixel, row), tap, group_channels.value());
  }
  DEFORMKIT_DEVICE Index place(Index channel) const {
    return channel + group_channels.divide(channel).quotient * other_taps;
  }
};

template <class T, class Form>
struct SampleColumns {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Run = ForwardRun<T>;
  static constexpr const char* kName = "sample_columns";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 3 : 2;

  SampleTiles<Form, Real> tiles;
  VectorLanes<Index> lanes;
  ColumnLayout<Index> layout;
  const char* input;
  T* columns;

  DEFORMKIT_DEVICE void run(int64_t index) const {
    const auto block = tiles.block(index);
    const auto lane = lanes.own(tiles, block.channel_tile);
    tiles.fill(block, lane.first_group);
    const Index pixel = tiles.own_pixel(block.patch);
    if (pixel < 0 || !lane.exists) return;
    T* to = advance(layout.start(columns, pixel, block.first_tap),
                    layout.place(lane.vector * Run::kSize), Index{1});
    for_each_sample<Run>(
        tiles.table(), tiles.own_entry(lane.group), tiles.tap_entries,
        tiles.taps_from(block.first_tap), advance(input, lane.vector, Index{kVectorBytes}),
        lanes.pixel_bytes(), [&](Index tap, const auto& footprint, const auto& corners) {
          corners.blended(footprint).store(advance(to, tap, layout.group_channels.value()));
        });
  }
};

// Reads the columns' gradient, and writes the columns from the corners that are loaded anyway.
template <class T, class Index>
struct ColumnSource {
  using Real = RealOf<T>;
  static constexpr const char* kName = "backpropagate_columns";
  static constexpr int kSize = BackwardRun<T>::kSize;

  struct Channels {
    const ColumnSource& source;
    const Real* gradients;
    T* samples;
    Index first;

    template <class Element>
    DEFORMKIT_DEVICE Element* at(Element* start, Index channel) const {
      return advance(start, source.layout.place(first + channel), Index{1});
    }

    DEFORMKIT_DEVICE void load_gradients(Index channel, Real (&to)[kSize]) const {
      const auto run = BackwardRun<Real>::load(at(gradients, channel));
      DEFORMKIT_UNROLL
      for (int i = 0; i < kSize; ++i) to[i] = run[i];
    }

    DEFORMKIT_DEVICE Real load_gradient(Index channel) const {
      return load_constant(at(gradients, channel));
    }

    template <class Footprint, class Corners>
    DEFORMKIT_DEVICE void use(Index channel, const Footprint& footprint,
                              const Corners& corners) const {
      if (source.writes_columns) corners.blended(footprint).store(at(samples, channel));
    }
  };

  ColumnLayout<Index> layout;
  const Real* grad_columns;
  T* columns;
  bool writes_columns = columns != nullptr;

  DEFORMKIT_DEVICE Channels channels_of(Index pixel, Index tap, Index first) const {
    return {*this, layout.start(grad_columns, pixel, tap),
            writes_columns ? layout.start(columns, pixel, tap) : nullptr, first};
  }
};

}  // namespace

void sample_columns(const ConvPass& pass, Range chunk, void* columns) {
  with_kernel_form(
      pass.plan.operand, pass.plan.planar, [&]<class T, class Form>(std::type_identity<T>, Form) {
        using Index = typename Form::Index;
        const SampleTiles<Form, RealOf<T>> tiles(pass, chunk, vector_tiles(pass),
                                                 kSamplesInFlight<Form>);
        launch(pass.queue,
               SampleColumns<T, Form>{tiles, VectorLanes<Index>(pass), ColumnLayout<Index>(pass),
                                      pass.input, static_cast<T*>(columns)},
               tiles.blocks(), tiles.table_bytes());
      });
}

void backpropagate_columns(const ConvPass& pass, Range chunk, const void* grad_columns,
                           void* columns, const DataGradients& to) {
  with_kernel_form(
      pass.plan.operand, pass.plan.planar, [&]<class T, class Form>(std::type_identity<T>, Form) {
        using Index = typename Form::Index;
        const ColumnSource<T, Index> source{ColumnLayout<Index>(pass),
                                            static_cast<const RealOf<T>*>(grad_columns),
                                            static_cast<T*>(columns)};
        launch_conv_backward<T, Form>(pass, chunk, source, source.writes_columns, to);
      });
}

}  // namespace deformkit::cuda
