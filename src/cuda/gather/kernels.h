// The forward and the backward kernel of a gather.
#pragma once

#include "cuda/gather/tiles.h"

namespace deformkit::cuda {

// The value as the kernels read it: a group's channels are adjacent, whole vectors. In bytes.
struct ValueLayout {
  const char* data;
  int64_t image;
  int64_t pixel;
  int64_t group;

  template <class Index>
  DEFORMKIT_DEVICE const char* start(const Record<Index>& record) const {
    return data + record.image * image + record.group * group;
  }
};

// A lane takes a vector of its record's channels. Those beyond a team's go to other blocks.
template <class T, class Form>
struct GatherForward {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Run = ForwardRun<T>;
  static constexpr const char* kName = "gather_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> && sizeof(T) == 4 ? 3 : 2;

  GatherTiles<Form, Real> tiles;
  Divisor channel_tiles;
  Index channels;
  ValueLayout value;
  RecordTensor output;
  bool stores_vectors;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Division tile = channel_tiles.divide(block);
    const Record<Index> record = tiles.open(tile.quotient);
    const Index channel =
        ((static_cast<Index>(tile.remainder) << tiles.team_bits) + tiles.team().member) *
        Run::kSize;
    const bool active = record.exists() && channel < channels;
    const char* pixels = advance(value.start(record), channel, Index{sizeof(T)});
    T* to = active ? reinterpret_cast<T*>(output.address(record)) + channel * output.strides[1]
                   : nullptr;
    Real sums[Run::kSize] = {};
    DEFORMKIT_NO_UNROLL
    for (Index first = 0; first < tiles.points; first += tiles.table_points) {
      tiles.fill(first);
      for_each_sample<Run>(
          tiles.table(), tiles.own_entry(), 1, active ? tiles.points_from(first) : 0, pixels,
          static_cast<Index>(value.pixel),
          [&](int, const auto& footprint, const auto& corners) { corners.blend(footprint, sums); });
    }
    if (!active) return;
    if (stores_vectors) return Run::rounded(sums).store(to);
    DEFORMKIT_UNROLL
    for (int i = 0; i < Run::kSize; ++i) {
      if (channel + i < channels) to[i * output.strides[1]] = narrow<T>(sums[i]);
    }
  }
};

// A team walks through all its record's channels for each point. A gradient that is not wanted has
// no data.
template <class T, class Form>
struct GatherBackward {
  using Real = RealOf<T>;
  using Index = typename Form::Index;
  using Run = BackwardRun<T>;
  static constexpr const char* kName = "gather_backward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = std::is_same_v<Form, Planar> ? 2 : 1;

  struct alignas(16) GradientPlace {
    char* coordinates;
    char* weights;
  };

  // Every sample of a record has the record's output gradient.
  struct Channels {
    const GatherBackward& kernel;
    const T* gradients;

    DEFORMKIT_DEVICE void load_gradients(Index channel, Real (&to)[Run::kSize]) const {
      if (kernel.loads_vectors) {
        const Run run = Run::load(gradients + channel);
        DEFORMKIT_UNROLL
        for (int i = 0; i < Run::kSize; ++i) to[i] = run[i];
        return;
      }
      DEFORMKIT_UNROLL
      for (int i = 0; i < Run::kSize; ++i) {
        to[i] =
            channel + i < kernel.backpropagation.channels ? load_gradient(channel + i) : Real(0);
      }
    }

    DEFORMKIT_DEVICE Real load_gradient(Index channel) const {
      return widen(load_constant(gradients + channel * kernel.grad_output.strides[1]));
    }

    DEFORMKIT_DEVICE void use(Index /*channel*/, const Footprint<Form, Real>& /*footprint*/,
                              const Corners<Form, Run>& /*corners*/) const {}
  };

  GatherTiles<Form, Real> tiles;
  Backpropagation<T, Form> backpropagation;
  ValueLayout value;
  int64_t image_sums;
  RecordTensor grad_output;
  bool loads_vectors;
  RecordTensor grad_coordinates;
  RecordTensor grad_weights;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    const Record<Index> record = tiles.open(block);
    auto* dots = static_cast<Dots<Form, Real>*>(tiles.table().end());
    auto* places = reinterpret_cast<GradientPlace*>(dots + tiles.entries);
    const bool active = record.exists();
    if (active && tiles.team().member == 0) {
      places[tiles.own_slot()] = {grad_coordinates.address(record), grad_weights.address(record)};
    }
    const Channels channels{
        *this, active ? reinterpret_cast<const T*>(grad_output.address(record)) : nullptr};
    const char* pixels = value.start(record);
    const int64_t first_sum = record.image * image_sums + record.group * backpropagation.channels;
    Adder<Real> adder(backpropagation.sums, record.image);
    DEFORMKIT_NO_UNROLL
    for (Index first = 0; first < tiles.points; first += tiles.table_points) {
      tiles.fill(first);
      const int end = tiles.own_entry() + tiles.points_from(first);
      DEFORMKIT_NO_UNROLL
      for (int entry = tiles.own_entry(); entry < end; ++entry) {
        Dots<Form, Real> own{};
        if (active) {
          own = backpropagation.run(tiles.table().get(entry), tiles.team(), pixels, first_sum,
                                    adder, channels);
        }
        if (!backpropagation.reads_pixels) continue;
        store_team_sums(own.corners, tiles.team(), active, dots[entry].corners);
      }
      if (!backpropagation.reads_pixels) continue;
      sync_block();
      tiles.for_each_own_entry(
          first, [&](int entry, int slot, Index point, const auto& anchor, const auto& sample) {
            const Dots<Form, Real> own = dots[entry];
            store(places[slot], point, anchor.scale, sample.gradient(own.corners));
          });
    }
  }

  DEFORMKIT_DEVICE void store(GradientPlace to, Index point, const Real (&scale)[2],
                              const SampleGradient<2, Real>& gradient) const {
    if (grad_weights.data != nullptr) {
      grad_weights.type.store(grad_weights.point_address<Form, 1>(to.weights, point),
                              gradient.mask);
    }
    if (grad_coordinates.data == nullptr) return;
    const ElementType type = grad_coordinates.type;
    char* x = grad_coordinates.point_address<Form, 2>(to.coordinates, point);
    type.store(x, gradient.offset[1] * scale[1]);
    type.store(grad_coordinates.y_address<Form>(x), gradient.offset[0] * scale[0]);
  }
};

}  // namespace deformkit::cuda
