// The direct kernels for depthwise layers whose channels share offsets. They sample as the columns
// route does, a vector of packed channels at a time, and multiply in registers.
#include "cuda/conv/backward_kernel.h"

namespace deformkit::cuda {
namespace {

using Tiles = SampleTiles<Planar, float>;
constexpr int kTapsInFlight = kSamplesInFlight<Planar>;

// A block walks through all taps, a table at a time.
template <class T>
struct DepthwiseForward {
  using Run = ForwardRun<T>;
  static constexpr const char* kName = "depthwise_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 2;

  Tiles tiles;
  VectorLanes<int> lanes;
  int segment;
  const char* input;
  const char* weight;
  Strided bias;
  Strided output;

  DEFORMKIT_DEVICE void run(int64_t index) const {
    const Division place = tiles.channel_tiles.divide(index);
    Tiles::Block block{static_cast<int>(place.quotient), static_cast<int>(place.remainder), 0};
    const auto lane = lanes.own(tiles, block.channel_tile);
    const int pixel = tiles.own_pixel(block.patch);
    const bool active = pixel >= 0 && lane.exists;
    const int64_t own = int64_t{lane.vector} * kVectorBytes;
    float sums[Run::kSize] = {};
    DEFORMKIT_NO_UNROLL
    for (; block.first_tap < tiles.sampler.taps; block.first_tap += tiles.block_taps) {
      if (block.first_tap > 0) sync_block();
      tiles.fill(block, lane.first_group);
      for_each_sample<Run>(
          tiles.table(), tiles.own_entry(lane.group), tiles.tap_entries,
          active ? tiles.taps_from(block.first_tap) : 0, input + own, lanes.pixel_bytes(),
          [&](int tap, const auto& footprint, const auto& corners) {
            const Run factors =
                Run::load(advance(weight + own, block.first_tap + tap, lanes.pixel_bytes()));
            float samples[Run::kSize] = {};
            corners.blend(footprint, samples);
            DEFORMKIT_UNROLL
            for (int i = 0; i < Run::kSize; ++i) sums[i] += factors[i] * samples[i];
          });
    }
    if (active) store(pixel, lane.vector, sums);
  }

  DEFORMKIT_DEVICE void store(int pixel, int vector, const float (&sums)[Run::kSize]) const {
    const BasicDivision<int> place = lanes.group_vectors.divide(vector);
    const int in_segment = place.remainder * Run::kSize;
    char* to = output.data + output.distance(tiles.sampler.output.position(pixel));
    DEFORMKIT_UNROLL
    for (int i = 0; i < Run::kSize; ++i) {
      if (in_segment + i >= segment) continue;
      const int channel = place.quotient * segment + in_segment + i;
      const float shift = bias.present() ? bias.load<float>(channel * bias.outer) : 0.0F;
      *reinterpret_cast<T*>(to + channel * output.channel) = narrow<T>(sums[i] + shift);
    }
  }
};

// A block takes a batch of taps and every `block_parts`-th patch. Each warp adds to its own part.
template <class T>
struct DepthwiseWeightGradient {
  using Run = ForwardRun<T>;
  static constexpr const char* kName = "depthwise_weight_gradient";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kWarps = kThreads / kWarpSize;

  Tiles tiles;
  VectorLanes<int> lanes;
  int patches;
  int block_parts;
  const char* input;
  const char* grad_output;
  float* sums;

  DEFORMKIT_DEVICE void run(int64_t index) const {
    Tiles::Block block = tiles.block(index);
    const int64_t part = block.patch * kWarps + warp_index();
    const auto lane = lanes.own(tiles, block.channel_tile);
    const int taps = tiles.taps_from(block.first_tap);
    const int64_t own = int64_t{lane.vector} * kVectorBytes;
    float products[kTapsInFlight][Run::kSize] = {};
    DEFORMKIT_NO_UNROLL
    for (; block.patch < patches; block.patch += block_parts) {
      tiles.fill(block, lane.first_group);
      const int pixel = tiles.own_pixel(block.patch);
      if (pixel >= 0 && lane.exists) {
        const Run factors = Run::load(advance(grad_output + own, pixel, lanes.pixel_bytes()));
        DEFORMKIT_UNROLL
        for (int tap = 0; tap < kTapsInFlight; ++tap) {
          // Taps past the end repeat the first, so that no branch holds the loads back.
          const auto footprint = tiles.table().get(tiles.own_entry(lane.group) +
                                                   (tap < taps ? tap : 0) * tiles.tap_entries);
          Corners<Planar, Run> corners;
          corners.load(footprint, input + own, lanes.pixel_bytes());
          float samples[Run::kSize] = {};
          corners.blend(footprint, samples);
          DEFORMKIT_UNROLL
          for (int i = 0; i < Run::kSize; ++i) products[tap][i] += factors[i] * samples[i];
        }
      }
      sync_block();
    }
    const int pixel_lanes = 1 << tiles.lane_bits;
    DEFORMKIT_UNROLL
    for (int tap = 0; tap < kTapsInFlight; ++tap) {
      const int64_t row = part * tiles.sampler.taps + block.first_tap + tap;
      DEFORMKIT_UNROLL
      for (int i = 0; i < Run::kSize; ++i) {
        const float sum = sum_over_lanes(products[tap][i], pixel_lanes, kWarpSize);
        if (tap >= taps || !lane.exists || lane_index() >= pixel_lanes) continue;
        sums[(row * lanes.vectors + lane.vector) * Run::kSize + i] += sum;
      }
    }
  }
};

// A sample's gradient is its output's times its weight.
template <class T>
struct DepthwiseSource {
  using Run = BackwardRun<T>;
  static constexpr const char* kName = "depthwise_data_gradient";

  struct Channels {
    const T* grad_output;
    const T* weight;

    DEFORMKIT_DEVICE void load_gradients(int channel, float (&to)[Run::kSize]) const {
      const Run gradients = Run::load(grad_output + channel);
      const Run factors = Run::load(weight + channel);
      DEFORMKIT_UNROLL
      for (int i = 0; i < Run::kSize; ++i) to[i] = gradients[i] * factors[i];
    }

    DEFORMKIT_DEVICE float load_gradient(int channel) const {
      return widen(load_constant(grad_output + channel)) * widen(load_constant(weight + channel));
    }

    DEFORMKIT_DEVICE void use(int /*channel*/, const Footprint<Planar, float>& /*footprint*/,
                              const Corners<Planar, Run>& /*corners*/) const {}
  };

  const T* grad_output;
  const T* weight;
  int channels;

  DEFORMKIT_DEVICE Channels channels_of(int pixel, int tap, int first) const {
    return {advance(grad_output + first, pixel, channels), advance(weight + first, tap, channels)};
  }
};

// The planner gives these kernels only planar calls, which are never float64.
template <class Visit>
void with_planar_type(const ConvPass& pass, Visit visit) {
  with_element_type(pass.plan.operand, [&]<class T>(std::type_identity<T> type) {
    if constexpr (!std::is_same_v<T, double>) visit(type);
  });
}

}  // namespace

void depthwise_forward(const ConvPass& pass) {
  Tiles tiles(pass, {0, pass.pixels()}, vector_tiles(pass), kTapsInFlight);
  tiles.set_block_taps(Tiles::kMaxEntries / tiles.tap_entries);
  with_planar_type(pass, [&]<class T>(std::type_identity<T>) {
    launch(pass.queue,
           DepthwiseForward<T>{tiles, VectorLanes<int>(pass), static_cast<int>(pass.plan.segment),
                               pass.input, pass.weight, strided(pass.call.inputs().bias),
                               pass.own(pass.call.output())},
           tiles.patches.size() * tiles.channel_tiles.value(), tiles.table_bytes());
  });
}

void depthwise_weight_gradient(const ConvPass& pass, void* sums) {
  Tiles tiles(pass, {0, pass.pixels()}, vector_tiles(pass), kTapsInFlight);
  tiles.set_block_taps(kTapsInFlight);
  with_planar_type(pass, [&]<class T>(std::type_identity<T>) {
    using Kernel = DepthwiseWeightGradient<T>;
    const int64_t block_parts = pass.plan.weight_parts / Kernel::kWarps;
    launch(pass.queue,
           Kernel{tiles, VectorLanes<int>(pass), static_cast<int>(tiles.patches.size()),
                  static_cast<int>(block_parts), pass.input, pass.grad_output,
                  static_cast<float*>(sums)},
           block_parts * tiles.channel_tiles.value() * tiles.tap_ranges.value(),
           tiles.table_bytes());
  });
}

void depthwise_data_gradient(const ConvPass& pass, const DataGradients& to) {
  with_planar_type(pass, [&]<class T>(std::type_identity<T>) {
    const DepthwiseSource<T> source{reinterpret_cast<const T*>(pass.grad_output),
                                    reinterpret_cast<const T*>(pass.weight),
                                    static_cast<int>(pass.plan.padded_inputs)};
    launch_conv_backward<T, Planar>(pass, {0, pass.pixels()}, source, false, to);
  });
}

}  // namespace deformkit::cuda
