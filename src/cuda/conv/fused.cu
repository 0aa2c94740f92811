// The fused forward pass. A block multiplies 128 pixels by all outputs on the tensor cores, a step
// of 64 channels of one tap at a time. While it multiplies one step, it samples the next into the
// other stage of shared memory, and locates the samples of the one after that.
#include "cuda/conv/sampler.h"
#include "cuda/device/launch.h"
#include "cuda/device/patches.h"

namespace deformkit::cuda {
namespace {

// A row of either operand is one step deep: a cache line.
constexpr int kRowVectors = kFusedChannels * 2 / kVectorBytes;
constexpr int kRowsAtOnce = kBlockThreads / kRowVectors;
constexpr int kSlices = kFusedChannels / 16;  // One product is 16 channels deep.
static_assert(kFusedPixels / kRowsAtOnce == kSlices, "each slice samples a share of the pixels");

constexpr int kRowBytes = kRowVectors * kVectorBytes;

// A vector's place in an operand, in bytes. The XOR puts a matrix's eight rows in different banks.
DEFORMKIT_DEVICE int swizzled(int row, int vector) {
  return row * kRowBytes + (vector ^ row % kRowVectors) * kVectorBytes;
}

// Steps run through all taps before the next channels, because the taps share cache lines.
struct Step {
  int tap;
  int channel_tile;
  int stage;  // Its place in shared memory, in bytes.
};

// In a float16 layer, a footprint's weights are pairs of halves and the corners blend in float16:
// widening them would take as many instructions as all the rest of a step.
template <class T>
struct Blend {
  using Run = ForwardRun<T>;

  static DEFORMKIT_DEVICE float stored(float weight) {
    if constexpr (std::is_same_v<T, Half>) return same_bits<float>(half_pair(weight));
    return weight;
  }

  static DEFORMKIT_DEVICE Run of(const Footprint<Planar, float>& footprint,
                                 const Corners<Planar, Run>& corners) {
    if constexpr (std::is_same_v<T, Half>) {
      Run sum{};
      DEFORMKIT_UNROLL
      for (int corner = 0; corner < Planar::kCorners; ++corner) {
        const auto weight = same_bits<std::uint32_t>(footprint.weights[corner]);
        DEFORMKIT_UNROLL
        for (int i = 0; i < Run::kWords; ++i) {
          sum.words[i] = multiply_add_halves(corners.runs[corner].words[i], weight, sum.words[i]);
        }
      }
      return sum;
    } else {
      return corners.blended(footprint);
    }
  }
};

// The 8 warps take 32 pixels by half of the `Outputs` each, so a thread has at most 64 sums.
template <class T, int Outputs>
struct FusedForward {
  using Run = ForwardRun<T>;
  using Sampler = ConvSampler<Planar, float>;
  using Table = SharedTable<Footprint<Planar, float>>;
  using Sums = float[2][Outputs / 16][4];  // By 16 pixels, by 8 outputs.
  static constexpr const char* kName = "fused_forward";
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kResidentBlocks = 2;

  // A stage is the samples, then the weights, then the table of the step that will fill it next.
  static constexpr int kWeightStart = kFusedPixels * kRowBytes;
  static constexpr int kTableStart = kWeightStart + Outputs * kRowBytes;
  static constexpr int kStageBytes = kTableStart + kFusedPixels * sizeof(Footprint<Planar, float>);
  // Behind the stages lies what the locating threads know of their pixels, to save registers.
  static constexpr int kSharedBytes = 2 * kStageBytes + kFusedPixels * sizeof(Sampler::Pixel);

  Sampler sampler;
  Patches<int> patches;
  BasicDivisor<int> group_tiles;  // The channel tiles of an offset group.
  int channel_tiles;
  int pixel_bytes;
  int filter_bytes;
  int outputs;
  const char* input;
  const char* weight;
  Strided bias;
  Strided output;

  DEFORMKIT_DEVICE void run(int64_t block) const {
    if constexpr (kHasTensorCores) {
      const auto patch = static_cast<int>(block);
      Step step{};
      // A place without a pixel repeats pixel 0, and its sums are dropped.
      if (locates()) {
        const int pixel = patches.pixel(patch, thread_index());
        own_pixel() = sampler.pixel(pixel >= 0 ? pixel : 0);
        locate(step);
      }
      sync_block();
      Sums sums = {};
      fill<false>(step, sums);
      DEFORMKIT_NO_UNROLL
      while (step.channel_tile < channel_tiles) fill<true>(step, sums);
      DEFORMKIT_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) multiply(kStageBytes - step.stage, slice, sums);
      store(patch, sums);
    } else {
      trap();
    }
  }

  static DEFORMKIT_DEVICE Table table(const Step& step) {
    return {shared_memory() + step.stage + kTableStart, kFusedPixels};
  }
  static DEFORMKIT_DEVICE bool locates() { return thread_index() < kFusedPixels; }
  static DEFORMKIT_DEVICE Sampler::Pixel& own_pixel() {
    return reinterpret_cast<Sampler::Pixel*>(shared_memory() + 2 * kStageBytes)[thread_index()];
  }

  DEFORMKIT_DEVICE void locate(const Step& step) const {
    const Sampler::Pixel pixel = own_pixel();
    auto footprint = sampler.footprint(
        pixel, sampler.sample(pixel, step.tap, group_tiles.divide(step.channel_tile).quotient));
    DEFORMKIT_UNROLL
    for (float& share : footprint.weights) share = Blend<T>::stored(share);
    table(step).put(thread_index(), footprint);
  }

  // Fills the stage of `step`, and moves on to the next. If it `Multiplies` the other stage too,
  // the two alternate in slices, so that the corners load while the tensor cores work.
  template <bool Multiplies>
  DEFORMKIT_DEVICE void fill(Step& step, Sums& sums) const {
    const int row = thread_index() / kRowVectors;
    const int vector = thread_index() % kRowVectors;
    const int own_vector = step.channel_tile * kRowVectors + vector;
    unsigned char* own = shared_memory() + step.stage + swizzled(row, vector);
    const char* filters = advance(advance(weight, step.tap, pixel_bytes), own_vector, kVectorBytes);
    DEFORMKIT_UNROLL
    for (int first = 0; first < Outputs; first += kRowsAtOnce) {
      // Rows past the last output hold anything, and their sums are dropped.
      if (row >= outputs - first) continue;
      copy_async(own + kWeightStart + first * kRowBytes,
                 advance(filters, first + row, filter_bytes));
    }
    const char* pixels = advance(input, own_vector, kVectorBytes);
    DEFORMKIT_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const Footprint<Planar, float> footprint = table(step).get(slice * kRowsAtOnce + row);
      Corners<Planar, Run> corners;
      corners.load(footprint, pixels, pixel_bytes);
      if constexpr (Multiplies) multiply(kStageBytes - step.stage, slice, sums);
      *reinterpret_cast<Vector*>(own + slice * kRowsAtOnce * kRowBytes) =
          same_bits<Vector>(Blend<T>::of(footprint, corners));
    }
    const bool wraps = step.tap + 1 == sampler.taps;
    step = {wraps ? 0 : step.tap + 1, step.channel_tile + (wraps ? 1 : 0),
            kStageBytes - step.stage};
    if (locates() && step.channel_tile < channel_tiles) locate(step);
    wait_for_copies();
    sync_block();
  }

  static DEFORMKIT_DEVICE int first_row() { return warp_index() % 4 * 32; }
  static DEFORMKIT_DEVICE int first_output() { return warp_index() / 4 * (Outputs / 2); }

  static DEFORMKIT_DEVICE void multiply(int stage, int slice, Sums& sums) {
    const int lane = lane_index();
    // A slice is two vectors on, which under the swizzle is an XOR. Rows 16 apart swizzle alike.
    const auto row_address = [&](int row, int vector) {
      return shared_memory() + ((stage + swizzled(row, vector)) ^ slice * 2 * kVectorBytes);
    };
    const unsigned char* samples = row_address(first_row() + lane % 16, lane / 16);
    const unsigned char* filters =
        kWeightStart + row_address(first_output() + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    std::uint32_t left[2][4];
    DEFORMKIT_UNROLL
    for (int i = 0; i < 2; ++i) load_matrices(left[i], samples + i * 16 * kRowBytes);
    DEFORMKIT_UNROLL
    for (int j = 0; j < Outputs / 32; ++j) {
      std::uint32_t right[4];
      load_matrices(right, filters + j * 16 * kRowBytes);
      DEFORMKIT_UNROLL
      for (int i = 0; i < 2; ++i) {
        multiply_matrices<T>(sums[i][2 * j], left[i], right[0], right[1]);
        multiply_matrices<T>(sums[i][2 * j + 1], left[i], right[2], right[3]);
      }
    }
  }

  DEFORMKIT_DEVICE void store(int patch, const Sums& sums) const {
    char* rows[4];
    DEFORMKIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int pixel = patches.pixel(patch, first_row() + i * 8 + lane_index() / 4);
      rows[i] =
          pixel >= 0 ? output.data + output.distance(sampler.output.position(pixel)) : nullptr;
    }
    DEFORMKIT_UNROLL
    for (int j = 0; j < Outputs / 8; ++j) {
      const int channel = first_output() + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
      if (channel >= outputs) continue;
      const float shift =
          bias.present()
              ? widen(load_constant(reinterpret_cast<const T*>(bias.data + channel * bias.outer)))
              : 0.0F;
      DEFORMKIT_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (rows[i] == nullptr) continue;
        *reinterpret_cast<T*>(rows[i] + channel * output.channel) =
            narrow<T>(sums[i / 2][j / 2][i % 2 * 2 + j % 2] + shift);
      }
    }
  }
};

template <class T, int Outputs>
void launch_fused(const ConvPass& pass) {
  using Kernel = FusedForward<T, Outputs>;
  const ConvShape& shape = pass.shape();
  const Patches<int> patches(pass.pixels(), shape.axes[1].output, kFusedPixels);
  launch(pass.queue,
         Kernel{typename Kernel::Sampler(pass), patches,
                BasicDivisor<int>(shape.offset_group_channels() / kFusedChannels),
                static_cast<int>(shape.in_channels / kFusedChannels),
                static_cast<int>(shape.in_channels * sizeof(T)),
                static_cast<int>(shape.in_channels * shape.taps() * sizeof(T)),
                static_cast<int>(shape.out_channels), pass.input, pass.weight,
                strided(pass.call.inputs().bias), pass.own(pass.call.output())},
         patches.size(), Kernel::kSharedBytes);
}

template <class T>
void launch_fused(const ConvPass& pass) {
  constexpr int kNarrow = kFusedOutputs / 2;
  if (pass.shape().out_channels <= kNarrow) return launch_fused<T, kNarrow>(pass);
  launch_fused<T, kFusedOutputs>(pass);
}

}  // namespace

void fused_forward(const ConvPass& pass) {
  if (pass.plan.operand == DType::kFloat16) return launch_fused<Half>(pass);
  launch_fused<BFloat16>(pass);
}

}  // namespace deformkit::cuda
